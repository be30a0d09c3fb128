"""Turns generated tokens into a reply, one token at a time.

`Detokenizer` gives each token's text. `ReplyParser` passes that text through the reasoning parser
and then the tool parser, and looks for stop strings in the text outside calls.
"""

import bisect
import codecs
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllama.chat.messages import ToolCall, ToolCallDelta
from jaxllama.chat.reasoning import ReasoningParser, ReasoningStart
from jaxllama.chat.tool_parser import ToolParser
from jaxllama.errors import PromptError
from jaxllama.tokenizer.vocabulary import MID_TEXT, Vocabulary
from jaxllama.utils.text import Placeholders, without_placeholders

NO_TOKEN = -1

_Piece = tuple[int, str]  # a token or NO_TOKEN, and text

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")
_BEGINS_LETTER = re.compile(rb"[A-Za-z0-9\xc2-\xf4]")  # or a digit, or a character past ASCII


class Detokenizer:
    """Decodes the tokens that follow a prompt. `decode` is built on it, so the two agree.

    The results join to what the tokens add to the prompt's text. If they complete a character
    that the prompt began, they start with that whole character.

    Attributes:
        before: what the next token's bytes depend on, as `Vocabulary.token_bytes` takes it.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Iterable[int] = ()) -> None:
        self.before: int | None = None
        self._vocabulary = vocabulary
        errors = "surrogateescape" if vocabulary.replaces_each_byte else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._shown_by_prompt = ""
        self._is_between_characters = False  # and past the text's start, with nothing held back
        for token in checked_sequence(prompt):
            self.push(token)
        # If the prompt's last character stays broken, its U+FFFD is the prompt's, not new text.
        unfinished, _ = self._utf8.getstate()
        self._shown_by_prompt = unfinished.decode("utf-8", errors).translate(_ESCAPED_BYTES)

    def push(self, token: int) -> str:
        """The text that is now certain: never part of a character."""
        was_between, known = self._is_between_characters, self._vocabulary.known_texts
        if was_between and type(token) is int and token in known:
            return known[token]
        token = self._checked(token)
        data = self._vocabulary.token_bytes(token, self.before)
        if data is None:
            # SentencePiece does not join the bytes on either side of a control token.
            return self.flush() if self._vocabulary.replaces_each_byte else ""
        if self.before != MID_TEXT:
            self.before = MID_TEXT if data else token
        text = self._release(self._utf8.decode(data))
        is_held = self._utf8.getstate()[0] or self._shown_by_prompt
        self._is_between_characters = self.before == MID_TEXT and not is_held
        if was_between and self._is_between_characters:
            known[token] = text
        return text

    def flush(self) -> str:
        """Whatever was held back: U+FFFD for a character that was never finished."""
        return self._release(self._utf8.decode(b"", final=True))

    def _release(self, text: str) -> str:
        if text:
            text = text.translate(_ESCAPED_BYTES).removeprefix(self._shown_by_prompt)
            self._shown_by_prompt = ""
        return text

    def _checked(self, token: Any) -> int:
        try:
            index = -1 if isinstance(token, bool) else operator.index(token)
        except TypeError:
            index = -1
        if not 0 <= index < self._vocabulary.size:
            raise PromptError(
                f"{token!r} is not a token id. This tokenizer's ids are the whole numbers "
                f"from 0 to {self._vocabulary.size - 1}."
            )
        return index


def deciding_end(vocabulary: Vocabulary, prompt: Sequence[int]) -> list[int]:
    """An end of the prompt that leaves a `Detokenizer` as all of it would, and takes less time.

    It starts at the last token in which a letter begins, because that ends any earlier character
    and is never dropped as a leading space. Ids beyond the vocabulary are left out.
    """
    end: list[int] = []
    for token in reversed(prompt):
        if token < vocabulary.size:
            end.append(token)
            if _BEGINS_LETTER.search(vocabulary.token_bytes(token, None) or b""):
                break
    return end[::-1]


def checked_sequence(ids: Any) -> Iterable[int]:
    if hasattr(ids, "tolist"):
        # One transfer for a device array, not one per token.
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise PromptError(f"Expected a list of token ids, got {type(ids).__name__}.")
    return ids


class ReplyParser:
    """Splits a streamed reply into reasoning, content and tool calls, and ends it at a stop string.

    Stop strings and tool calls count only after the reasoning, and no stop string counts inside a
    call. Where a constraint allows either calls or an answer that could look like one, `may_call`
    says which the reply is, or None while it could be either.
    """

    def __init__(
        self,
        special_ids: Mapping[str, int],
        reasoning: ReasoningStart | None = None,
        tool_parser: ToolParser | None = None,
        stop: tuple[str, ...] = (),
        may_call: Callable[[], bool | None] = lambda: True,
    ) -> None:
        self._may_call = may_call
        self._waiting: list[_Piece] = []  # for `may_call`
        # What no stop string has been sought in, while it may begin a call without an opening.
        self._start: list[_Piece] | None = []
        self._reasoning = reasoning and ReasoningParser(reasoning, special_ids)
        self._stops, self._tools = StopFilter(stop, special_ids), tool_parser
        self.is_plain = not (reasoning or tool_parser or stop)  # so it passes all text on

    @property
    def stopped(self) -> bool:
        """Whether a stop string was found."""
        return self._stops.stopped

    @property
    def stop_reason(self) -> str | None:
        return self._stops.found

    @property
    def reasoning(self) -> str:
        """So far. It only grows."""
        return self._reasoning.reasoning if self._reasoning else ""

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.n_tokens if self._reasoning else 0

    @property
    def calls(self) -> list[ToolCall]:
        return self._tools.stream.calls if self._tools else []

    @property
    def call_deltas(self) -> list[ToolCallDelta]:
        """So far. The list only grows."""
        return self._tools.stream.deltas if self._tools else []

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added. Returns the content that is now certain."""
        if self._reasoning:
            text = self._reasoning.push(token, text, last)
            token = token if self._reasoning.in_answer else NO_TOKEN
        if self._tools is None:
            return self._stops.push(token, text, last)
        self._waiting.append((token, text))
        if (may_call := self._may_call()) is None and not last:
            return ""
        waiting, self._waiting, content = self._waiting, [], ""
        for count, (token, text) in enumerate(waiting, 1):
            is_last = last and count == len(waiting)
            if may_call is False:
                content += self._stops.push(token, text, is_last)
            else:
                content += self._through_tools(self._tools, token, text, is_last)
            if self.stopped:
                break
        return content

    def _through_tools(self, tools: ToolParser, token: int, text: str, last: bool) -> str:
        placeholder, stops = tools.placeholders.of(token), self._stops
        if not stops.has_stops:
            return tools.push(text + placeholder)
        # A call may begin or end in the middle of a token.
        pieces = [*((NO_TOKEN, character) for character in text), (token, placeholder)]
        if self._start is not None:
            pieces = self._past_start(tools, self._start, pieces, last)
        content = ""
        for count, (own, piece) in enumerate(pieces, 1):
            if stops.stopped:
                break
            if tools.is_in_call:
                content += tools.push(stops.push(NO_TOKEN, "", last=True) + piece)
            else:
                content += tools.push(stops.push(own, piece, last and count == len(pieces)))
        return content

    def _past_start(
        self, tools: ToolParser, start: list[_Piece], pieces: list[_Piece], last: bool
    ) -> list[_Piece]:
        """The pieces that are left once a call without an opening has named its tool. If none
        does, all the pieces so far."""
        while pieces and tools.may_be_bare_call:
            start.append(pieces.pop(0))
            tools.push(start[-1][1])
        if tools.may_be_bare_call and not last:
            return []
        self._start = None
        if tools.stream.deltas:
            return pieces
        tools.restart()
        return start + pieces

    def end_calls(self) -> str:
        """After the last token or a stop string: parses the tool calls, and returns the content
        that the tool parser held back."""
        return self._tools.finish() if self._tools else ""

    def end_turn(self) -> str:
        """After the model's end token: any answer that it left in unclosed reasoning. No tool
        call is parsed from that."""
        text = self._reasoning.unclosed_answer if self._reasoning else ""
        return self._stops.push(NO_TOKEN, text, last=True)

    def finish(self) -> str:
        """The rest of the content. After it, `reasoning` and `calls` are complete."""
        return self.push(NO_TOKEN, "", last=True) + self.end_calls()


class StopFilter:
    """Passes text on, except what is, or may yet become, a stop string.

    Its cost for each token does not grow with the number of stop strings. A special token matches
    only a stop string that contains its whole name. The tool parser's placeholders pass through,
    keep their place in the text and match nothing.
    """

    def __init__(self, stops: tuple[str, ...], special_ids: Mapping[str, int]) -> None:
        self.found: str | None = None  # the stop string, once there is one
        self._automata = _automata(stops, tuple(special_ids.items())) if stops else ()
        self._held, self._states = "", [automaton.root for automaton in self._automata]

    @property
    def has_stops(self) -> bool:
        return bool(self._automata)

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added."""
        if not self._automata:
            return text
        whole, text, found = self._held + text, without_placeholders(text), []
        for i, automaton in enumerate(self._automata):
            for end, character in enumerate(text + automaton.placeholders.of(token), 1):
                state = self._states[i] = automaton.next_state(self._states[i], character)
                if state.match is not None:
                    end = min(end, len(text))  # a placeholder adds no text
                    found.append((end, end - state.match.visible, state.match.stop))
        if found or last:
            self.found = min(found)[2] if found else self.found
            self._held, self._states = "", [automaton.root for automaton in self._automata]
            # The stop that ends first wins, so that the result is the same however the text is cut.
            return _without_last(whole, len(text) - min(found)[1]) if found else whole
        passed = _without_last(whole, max(state.visible for state in self._states))
        self._held = whole[len(passed) :]
        return passed


def _without_last(text: str, count: int) -> str:
    """Drops `count` characters from the end, not counting placeholders."""
    end = len(text)
    while count:
        end, count = end - count, count - len(without_placeholders(text[end - count : end]))
    return text[:end]


class _Match(NamedTuple):
    stop: str  # as it was given
    visible: int  # its length without placeholders


@dataclasses.dataclass(slots=True, eq=False)
class _State:
    """The longest end of the text with which a stop string begins."""

    stops: range  # those that begin so, in sorted order
    length: int = 0
    visible: int = 0  # that length without placeholders
    shorter: "_State | None" = None  # the next longest such end
    match: _Match | None = None  # the longest stop with which the text ends
    longer: dict[str, "_State"] = dataclasses.field(default_factory=dict)


class _Automaton:
    """Aho and Corasick's string search. A state is made when a text first reaches it."""

    def __init__(self, stops: Iterable[str], placeholders: Placeholders) -> None:
        self._given = {placeholders.substitute(stop): stop for stop in stops}
        self._stops, self.placeholders = sorted(self._given), placeholders
        self.root = _State(range(len(self._stops)))

    def next_state(self, start: _State, character: str) -> _State:
        state: _State | None = start
        unmade = []
        while state and character not in state.longer:
            if stops := self._continuing(state, character):
                unmade.append((state, stops))
            state = state.shorter
        reached = state.longer[character] if state else self.root
        for parent, stops in reversed(unmade):
            length = parent.length + 1
            visible = parent.visible + len(without_placeholders(character))
            first = self._stops[stops.start]
            match = _Match(self._given[first], visible) if len(first) == length else reached.match
            reached = parent.longer[character] = _State(stops, length, visible, reached, match)
        return reached

    def _continuing(self, state: _State, character: str) -> range:
        key = operator.itemgetter(slice(state.length, state.length + 1))
        among = self._stops, character, state.stops.start, state.stops.stop
        return range(bisect.bisect_left(*among, key=key), bisect.bisect_right(*among, key=key))


@functools.lru_cache(maxsize=16)
def _automata(
    stops: tuple[str, ...], special_ids: tuple[tuple[str, int], ...]
) -> tuple[_Automaton, ...]:
    """One for the text alone, and one for the stop strings that name a special token."""
    placeholders = Placeholders(dict(special_ids), stops)
    with_tokens = [stop for stop in stops if placeholders.substitute(stop) != stop]
    return _Automaton(stops, Placeholders({}, ())), _Automaton(with_tokens, placeholders)
