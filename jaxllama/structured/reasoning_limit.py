"""`max_reasoning_len`: closes a model's reasoning, by masking all but its closing marker."""

import codecs
import copy
import sys
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from jaxllama.chat.reasoning import Phase, ReasoningParser, ReasoningStart
from jaxllama.errors import SettingError
from jaxllama.structured.bitmask import allow, ban, is_allowed
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of a character in UTF-8


class ReasoningLimit:
    """Follows a reply with a reasoning parser of its own, so it counts as `reasoning_tokens` does.

    It masks nothing before the limit is reached. The marker gets the line end that a model writes
    before it, unless that token is `unwanted`. Without it, SmolLM3 goes on reasoning in its answer.
    """

    def __init__(
        self,
        limit: int,
        start: ReasoningStart,
        tokenizer: Tokenizer,
        n_tokens: int,
        unwanted: Collection[int],
    ) -> None:
        self._limit, self._vocabulary = limit, tokenizer.vocabulary
        self._parser = ReasoningParser(start, tokenizer.special_ids)
        self._tokens = _marker_tokens(tokenizer, start, min(n_tokens, tokenizer.vocab_size))
        self._unfinished = b""  # of a character
        self._padding = [token for token in self._tokens.padding if token not in unwanted]
        self._is_padded = False

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens need no mask, whichever they turn out to be."""
        if not self._parser.may_reason:
            return sys.maxsize
        return max(self._limit - self._parser.most_tokens, 0)

    def accept_token(self, token: int) -> None:
        if self._parser.may_reason:
            is_known = token < self._vocabulary.size
            new = self._vocabulary.token_bytes(token, MID_TEXT) if is_known else None
            data = self._unfinished + (new or b"")
            text, used = codecs.utf_8_decode(data, "replace")
            self._unfinished, self._is_padded = data[used:], data.endswith(b"\n")
            self._parser.push(token, text)

    def restrict(self, bitmasks: np.ndarray, draft: Sequence[int]) -> None:
        """Clears bits in row i, which is for the token after the first i draft tokens."""
        ahead = copy.copy(self)
        ahead._parser = copy.copy(self._parser)
        for i, bits in enumerate(bitmasks.view(np.uint32)):
            if not ahead.free_tokens:
                ahead._restrict(bits)
            if i == len(draft) or not is_allowed(bits, draft[i]):
                return
            ahead.accept_token(draft[i])

    def _restrict(self, bits: np.ndarray) -> None:
        parser, tokens = self._parser, self._tokens
        if parser.is_thinking:
            wanted = tokens.closing(parser.closing_written, bool(self._unfinished))
            if self._padding and not (
                self._is_padded or self._unfinished or parser.closing_written
            ):
                wanted = self._padding
            allowed = [token for token in wanted if is_allowed(bits, token)]
            if not allowed:
                raise SettingError(
                    "max_reasoning_len: No token may close the reasoning. Take its closing marker "
                    "out of stop_token_ids.",
                    field="max_reasoning_len",
                )
            bits[:] = 0
            allow(bits, allowed)
        elif parser.phase is not Phase.BEFORE and tokens.opening is not None:
            # A model that was interrupted may try to begin again, for ever.
            ban(bits, [tokens.opening])


class _MarkerTokens:
    """The tokens with which one vocabulary writes the markers."""

    def __init__(self, tokenizer: Tokenizer, start: ReasoningStart, size: int) -> None:
        vocabulary, markers = tokenizer.vocabulary, start.markers
        whole = {token.content: i for i, token in vocabulary.added.by_id.items()}
        whole |= tokenizer.special_ids
        self.opening, self._closing = whole.get(markers.opening), whole.get(markers.closing)
        texts = {t: data for t in range(size) if (data := vocabulary.token_bytes(t, MID_TEXT))}
        self.padding = [t for t, data in texts.items() if data == markers.padding.encode()]
        self._continuing = [t for t, data in texts.items() if not data.strip(_CONTINUATION_BYTES)]
        self._spelling: list[list[int]] = []  # by the number of characters that are written
        for written in range(len(markers.closing) if self._closing is None else 0):
            rest = markers.closing[written:].encode()
            parts = [t for t, data in texts.items() if rest.startswith(data)]
            # The last token may run on into the answer, as Granite's "><" does.
            longer = [t for t, data in texts.items() if data.startswith(rest)]
            self._spelling.append(sorted(parts, key=lambda t: len(texts[t]))[-1:] + longer)

    def closing(self, written: int, is_mid_character: bool) -> Collection[int]:
        """Those that may come next, once `written` characters of the closing marker are there."""
        if is_mid_character and self._continuing:
            return self._continuing
        return self._spelling[written] if self._closing is None else [self._closing]


_found: weakref.WeakKeyDictionary[Tokenizer, dict[int, _MarkerTokens]] = weakref.WeakKeyDictionary()


def _marker_tokens(tokenizer: Tokenizer, start: ReasoningStart, size: int) -> _MarkerTokens:
    by_size = _found.setdefault(tokenizer, {})
    if size not in by_size:
        by_size[size] = _MarkerTokens(tokenizer, start, size)
    return by_size[size]
