"""Follows a request's tokens through its grammar, and gives the bitmask of those allowed next."""

import functools
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxllama.errors import SettingError, error_context
from jaxllama.structured.backend import short_error
from jaxllama.structured.bitmask import allow, bitmask_words
from jaxllama.structured.constraints import Constraint
from jaxllama.structured.fixed_text import FixedText
from jaxllama.structured.json_sets import SetVocabulary
from jaxllama.structured.shared_lexer import RecoveringMatcher
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT

_NOT_TEXT = b"\xff"  # in no UTF-8, and llguidance's mark of a special token


class Matcher:
    """One request's place in its grammar. Made by `start_matcher`, for one thread at a time.

    A bitmask allows each token after which the decoded text can still come to match, and the end
    tokens exactly where it does match. An end token is never text.
    """

    def __init__(
        self,
        constraint: Constraint,
        table: "_TokenTable",
        first: "_TokenTable",
        end_ids: Collection[int],
        fixed_text: FixedText | None,
    ) -> None:
        self._option, self._table, self._end_ids = constraint.option, table, frozenset(end_ids)
        self._state, self._fixed_text = table.started(constraint), fixed_text
        # At the start of a text some tokens lose their space, so another table serves there.
        self._first = first
        self._first_state = self._state if first is table else first.started(constraint)
        self._at_start, self._ended = True, False
        ends = np.fromiter(self._end_ids, np.uint32)
        self._ends = np.zeros(ends.max(initial=0) // 32 + 1, np.uint32)  # as the start of a bitmask
        np.bitwise_or.at(self._ends, ends // 32, np.uint32(1) << ends % 32)

    @property
    def is_complete(self) -> bool:
        """Whether the text so far matches. It may still be able to go on."""
        return bool(self._state.is_accepting())

    def fill_bitmask(self, bitmask: np.ndarray) -> None:
        """Writes the bitmask for the next token. Raises `SettingError` if there is no way on."""
        table, state = self._current()
        bits = bitmask.view(np.uint32)
        words = min(len(bits), len(table.real))
        bits[:] = 0
        allowed = b"" if self._ended else state.compute_bitmask()
        if allowed:
            bits[:words] = np.frombuffer(allowed, np.uint32)[:words] & table.real[:words]
            allow(bits, table.blanks)
        start = bits[: len(self._ends)]
        start[:] = start | self._ends if self.is_complete else start & ~self._ends
        if allowed and self._fixed_text and table is self._table:
            self._fixed_text.restrict(allowed, state, bits)
        # After an error llguidance allows the end, which would pass off any text as a match.
        if state.is_error() or not bits.any():
            raise self._dead_end(state)

    def check_start(self) -> None:
        """Raises `SettingError` if no token can come first. It also does the slow part of
        starting, so that the engine's thread finds that done."""
        self.fill_bitmask(np.empty(max(len(self._table.real), len(self._ends)), np.int32))

    def accept_token(self, token: int) -> None:
        """Takes a token that the last bitmask allowed. Tokens after an end token are ignored."""
        if not self.try_token(token):
            raise self.refusal(token)

    def try_token(self, token: int) -> bool:
        """Takes the token if it fits."""
        return self._ended or self._take(token) is not None

    def refusal(self, token: int) -> SettingError:
        if self._state.is_error():
            return self._dead_end(self._state)
        return SettingError(
            f"{self._option}: Token {token} does not fit. Check that no logits_processor "
            "removes every token that does.",
            field=self._option,
        )

    def fill_draft_bitmasks(self, bitmasks: np.ndarray, draft: Sequence[int]) -> int:
        """Writes into row i the bitmask after the first i draft tokens, without advancing.

        Returns how many draft tokens fit, up to any end token. One row more than that is written.
        """
        self.fill_bitmask(bitmasks[0])
        start, taken, count = (self._at_start, self._first_state), 0, 0
        try:
            for token in () if self._ended else draft:
                if token in self._end_ids or (steps := self._take(token)) is None:
                    break
                taken += steps
                self.fill_bitmask(bitmasks[count + 1])
                count += 1
        except SettingError:  # only the draft has led there so far
            if self._state.is_error():
                raise
        if taken:
            self._state.rollback(taken)
        self._at_start, self._first_state = start
        return count

    def _dead_end(self, state: Any) -> SettingError:
        why = (
            short_error(state.get_error()) or "no token fits, or only one that would end the reply"
        )
        return SettingError(
            f"{self._option}: The reply cannot go on ({why}). Simplify it, and check that the "
            "tokenizer can spell it without stop_token_ids.",
            field=self._option,
        )

    def _current(self) -> tuple["_TokenTable", Any]:
        return (self._first, self._first_state) if self._at_start else (self._table, self._state)

    def _take(self, token: int) -> int | None:
        """How many of llguidance's tokens it became, or None if it does not fit."""
        if token in self._end_ids:
            self._ended = self.is_complete
            return 0 if self._ended else None
        table, state = self._current()
        if token in table.blanks:
            self._at_start = False
            return 0
        if not 0 <= token < table.size or not state.validate_tokens([token]):
            return None
        data, steps = table.tokens[token], [token]
        is_text = not data.startswith(_NOT_TEXT)
        if is_text and table is not self._table:
            steps = self._table.byte_tokenizer(data)
        if not self._state.consume_tokens(steps):
            return None
        if is_text:
            self._at_start = False
        elif table is not self._table:  # a special token leaves the text empty
            self._first_state = state.deep_copy()
            self._first_state.consume_token(token)
        return len(steps)


class _ByteTokenizer:
    """What llguidance reads of a tokenizer. It encodes any text byte by byte."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], first_byte: int) -> None:
        self.tokens, self.eos_token_id, self._first_byte = tokens, len(tokens) - 1, first_byte

    def __call__(self, data: bytes) -> list[int]:
        return [self._first_byte + byte for byte in data]


class _TokenTable:
    """A vocabulary as llguidance takes it: the bytes that each token adds to the decoded text.

    After the real tokens come one for each byte and an end token, which no bitmask shows. So the
    table serves any set of end ids. `blanks` add nothing at the start of a text, but use up the
    space that is dropped there.
    """

    def __init__(self, tokens: list[bytes | None], blanks: Collection[int] = ()) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.given, self.size, self.blanks = tokens, len(tokens), blanks
        # A token that adds nothing could be drawn for ever, so it counts as special.
        marked = (
            data if data and _NOT_TEXT not in data else _NOT_TEXT + b"[%d]" % token
            for token, data in enumerate(tokens)
        )
        self.tokens = [*marked, *(bytes([byte]) for byte in range(255)), _NOT_TEXT + b"end"]
        is_real = np.arange(32 * bitmask_words(self.size)) < self.size
        self.real = np.packbits(is_real, bitorder="little").view(np.uint32)
        self.byte_tokenizer = _ByteTokenizer(self.tokens, self.size)
        tokenizer = LLTokenizer(TokenizerWrapper(self.byte_tokenizer))
        self._sets = SetVocabulary(tokenizer, self.tokens, self.byte_tokenizer)
        self.fixed_text: FixedText | None = None  # made for the first request that wants it

    def started(self, constraint: Constraint) -> Any:
        if self not in constraint.compiled or constraint.compiled[self].deep_copy().is_spoilt:
            with error_context(constraint.option, field=constraint.option):
                compile_anew = functools.partial(self._sets.compiled, constraint.lark)
                constraint.compiled[self] = RecoveringMatcher(compile_anew)
        return constraint.compiled[self].deep_copy()


_tables: weakref.WeakKeyDictionary[Tokenizer, dict[tuple[int, int | None], _TokenTable]] = (
    weakref.WeakKeyDictionary()
)
_building = threading.Lock()


def start_matcher(
    constraint: Constraint,
    tokenizer: Tokenizer,
    *,
    n_tokens: int,
    end_ids: Collection[int],
    prompt: Sequence[int],
    whole_tokens: bool = False,
) -> Matcher:
    """For a reply to `prompt`. Ids from `n_tokens` on only pad the embedding. With `whole_tokens`,
    text that the grammar fixes cannot be written in shorter tokens than the tokenizer's.

    The first call for a tokenizer reads its vocabulary, which takes up to a few seconds, and the
    first for a constraint compiles it. Later ones only copy.
    """
    if not end_ids:
        raise SettingError(
            f"{constraint.option} needs a token that ends the reply. Leave ignore_eos out, or give "
            "stop_token_ids.",
            field=constraint.option,
        )
    size, stream = min(n_tokens, tokenizer.vocab_size), tokenizer.stream([])
    for token in prompt:
        if stream.before == MID_TEXT:
            break
        if token < tokenizer.vocab_size:
            stream.push(token)
    with _building:
        tables = _tables.setdefault(tokenizer, {})
        if (size, MID_TEXT) not in tables:
            tables[size, MID_TEXT] = _TokenTable(_token_bytes(tokenizer, size, MID_TEXT))
        usual = tables[size, MID_TEXT]
        if (size, stream.before) not in tables:
            tables[size, stream.before] = _first_table(tokenizer, usual, stream.before)
        if whole_tokens and usual.fixed_text is None:
            usual.fixed_text = FixedText(tokenizer.vocabulary, usual.given, usual.tokens)
    fixed_text = usual.fixed_text if whole_tokens else None
    return Matcher(constraint, usual, tables[size, stream.before], end_ids, fixed_text)


def _first_table(tokenizer: Tokenizer, usual: _TokenTable, before: int | None) -> _TokenTable:
    """For the first token of a text."""
    tokens = _token_bytes(tokenizer, usual.size, before)
    if tokens == usual.given:
        return usual
    emptied = [token for token, data in enumerate(tokens) if usual.given[token] and not data]
    blanks = [t for t in emptied if _token_bytes(tokenizer, usual.size, t) == usual.given]
    return _TokenTable(tokens, blanks)


def _token_bytes(tokenizer: Tokenizer, size: int, before: int | None) -> list[bytes | None]:
    specials, token_bytes = set(tokenizer.special_ids.values()), tokenizer.vocabulary.token_bytes
    return [None if token in specials else token_bytes(token, before) for token in range(size)]
