"""Finds the calls of tools in a reply, whole or as it is generated."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllama.tokenizer.keyword_arguments import DECODER, python_arguments, xml_arguments
from jaxllama.tokenizer.notations import NAME, Notation, Notations, ToolCall, marks_in
from jaxllama.tokenizer.tools import Toolset
from jaxllama.tokenizer.vocabulary import any_of, begun_length

# A special token has no text. So a lone surrogate stands for it, which no decoded text has.
_FIRST_SIGN = 0xDB00
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[;,]?\s*")
_LIST_END = re.compile(r"\s*,?\s*\]")
_NAME = re.compile(NAME)
_ID = re.compile(r"\w*")


class CallParser:
    """Passes a reply's text on, except what is, or may yet become, a call.

    From where a call may begin, all is held until `finish`. A malformed call stays text. One of a
    tool that was not offered is a call, which the caller can answer with an error. With no call,
    the pieces join to the whole text.
    """

    def __init__(self, notations: Notations, toolset: Toolset, specials: Mapping[str, int]) -> None:
        self.calls: list[ToolCall] = []
        self._notations, self._toolset = notations, toolset
        marks = marks_in(notations, specials)
        self._signs = {mark: chr(_FIRST_SIGN + i) for i, mark in enumerate(marks)}
        self._signs_by_id = {specials[mark]: sign for mark, sign in self._signs.items()}
        self._without_signs = dict.fromkeys(map(ord, self._signs.values()))
        self._marks = any_of(marks)
        self._openings = {self._signed(each.opening) for each in notations if each.opening}
        self._any_opening = any_of(self._openings)
        self._bare_starts = tuple("[" if n.is_listed else "{" for n in notations if n.is_bare)
        self._held = ""
        self._at_start, self._in_calls = True, False

    def sign(self, token: int) -> str:
        """What must be pushed after the token's own text."""
        return self._signs_by_id.get(token, "")

    def push(self, text: str) -> str:
        """Gives the content that is now certain."""
        self._held += text
        if self._in_calls:
            return ""
        start = self._next_start(0)
        self._in_calls = start >= 0
        if not self._in_calls:
            start = len(self._held) - begun_length(self._held, self._openings)
        # White space before a call is not content.
        certain = self._held[:start].rstrip()
        self._held = self._held[len(certain) :]
        self._at_start &= not certain
        return certain.translate(self._without_signs)

    def finish(self) -> str:
        """The rest of the content. After it, `calls` is complete."""
        texts, taken, at = [], 0, 0
        while (start := self._next_start(at)) >= 0:
            calls, at = self._calls_at(start)
            if calls:
                self.calls += calls
                texts.append(self._held[taken:start].rstrip())
                taken = at
        rest, self._held = self._held[taken:], ""
        text = "".join([*texts, rest]).translate(self._without_signs)
        if not texts:
            return text
        return text.strip() if self._at_start else text.rstrip()

    def _signed(self, text: str) -> str:
        return self._marks.sub(lambda mark: self._signs[mark[0]], text)

    def _next_start(self, at: int) -> int:
        if (
            self._at_start
            and at == 0
            and self._held.lstrip(" \t\r\n").startswith(self._bare_starts)
        ):
            return self._past(_SPACE, 0)
        found = self._any_opening.search(self._held, at)
        return found.start() if found else -1

    def _calls_at(self, start: int) -> tuple[list[ToolCall], int]:
        """The calls and their end, or none and where to go on looking."""
        for notation in self._notations:
            opening = self._signed(notation.opening)
            try:
                if opening and self._held.startswith(opening, start):
                    return self._group(notation, start + len(opening))
                if not self._any_opening.match(self._held, start) and self._is_bare(notation):
                    return self._group(notation, start)
            except (ValueError, RecursionError):
                continue
        return [], start + 1

    def _is_bare(self, notation: Notation) -> bool:
        if self._toolset.has_strict:  # whose grammar knows a call only by this beginning
            return notation.is_bare and bool(re.match(NAME.join(notation.bare_start()), self._held))
        return notation.is_bare and self._held.lstrip().startswith("[") == notation.is_listed

    def _group(self, notation: Notation, at: int) -> tuple[list[ToolCall], int]:
        """What follows one opening. Like the methods below, it raises ValueError for no call."""
        at = self._past(_SPACE, at)
        is_listed = self._held.startswith("[", at)
        call, end = self._call(notation, self._past(_SPACE, at + is_listed))
        calls = [call]
        while is_listed or notation.separator or notation.closing:
            try:
                call, end = self._call(notation, self._past(_SEPARATOR, end))
            except ValueError:
                break
            calls.append(call)
        if is_listed:
            end = self._past(_LIST_END, end)
        # Some models end their turn in place of the last closing.
        if notation.closing and self._past(_SPACE, end) < len(self._held):
            end = self._past_text(notation.closing, end)
        return calls, end

    def _call(self, notation: Notation, at: int) -> tuple[ToolCall, int]:
        if notation.is_object:
            value, end = DECODER.raw_decode(self._held, at)
            call = _from_object(value)
        else:
            call, end = self._named_call(notation, at)
        if self._toolset.mode == "named" and call.name not in self._toolset.allowed:
            raise ValueError("not the chosen tool")
        json.dumps(call.arguments, ensure_ascii=False).encode()  # fails on a sign inside a string
        return call, end

    def _named_call(self, notation: Notation, at: int) -> tuple[ToolCall, int]:
        at = self._past(_SPACE, self._past_text(notation.before, at))
        name = self._held[at : (at := self._past(_NAME, at))]
        if notation.before_id and self._held.startswith(self._signed(notation.before_id), at):
            at = self._past(_ID, self._past_text(notation.before_id, at))
        at = self._past_text(notation.between, at)
        if notation.arguments == "python":
            arguments, at = python_arguments(self._held, at)
        elif notation.arguments == "xml":
            schema = self._toolset.allowed.get(name, {}).get("parameters", {})
            arguments, at = xml_arguments(self._held, at, schema)
        else:
            arguments, at = DECODER.raw_decode(self._held, self._past(_SPACE, at))
        return ToolCall(name, parse_arguments(arguments)), self._past_text(notation.after, at)

    def _past_text(self, text: str, at: int) -> int:
        """Any white space may stand before it, or in place of its own."""
        words = self._signed(text).split()
        return self._past(re.compile("".join(rf"\s*{re.escape(word)}" for word in words)), at)

    def _past(self, pattern: re.Pattern[str], at: int) -> int:
        if not (found := pattern.match(self._held, at)):
            raise ValueError(f"expected {pattern.pattern}")
        return found.end()


def _from_object(value: Any) -> ToolCall:
    match value:
        case {"name": str(name), "arguments": arguments, **rest}:
            pass
        case {"name": str(name), "parameters": arguments, **rest}:
            pass
        case _:
            raise ValueError("not a call")
    if not _NAME.fullmatch(name) or rest.keys() - {"type", "id"}:
        raise ValueError("not a call")
    return ToolCall(name, parse_arguments(arguments))


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """From a dict or its JSON. Raises ValueError for anything else."""
    try:
        value = DECODER.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value
