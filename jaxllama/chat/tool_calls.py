"""Finds the calls of tools in a reply, whole or as it is generated."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllama.chat.keyword_arguments import DECODER, python_arguments, xml_arguments
from jaxllama.chat.notations import NAME, Notation, Notations, ToolCall, marks_in
from jaxllama.chat.reasoning import ReasoningMarks
from jaxllama.chat.tools import Toolset
from jaxllama.utils.text import Placeholders, any_of, partial_match_length, without_placeholders

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[;,]?\s*")
_LIST_END = re.compile(r"\s*,?\s*\]")
_NAME = re.compile(NAME)
_ID = re.compile(r"\w*")


class ToolParser:
    """Passes a reply's text on, except what is, or may yet become, a call.

    From where a call may begin, all is held until `finish`. A malformed call stays text. One of a
    tool that was not offered is a call, which the caller can answer with an error. With no call,
    the pieces join to the whole text.
    """

    def __init__(
        self,
        notations: Notations,
        toolset: Toolset,
        specials: Mapping[str, int],
        reasoning: ReasoningMarks | None,
    ) -> None:
        self.calls: list[ToolCall] = []
        self._notations, self._toolset, self._reasoning = notations, toolset, reasoning
        self.placeholders = Placeholders(specials, marks_in(notations, specials))
        self._openings = {
            self.placeholders.substitute(each.opening) for each in notations if each.opening
        }
        self._any_opening = any_of(self._openings)
        self._bare_starts = tuple("[" if n.is_listed else "{" for n in notations if n.is_bare)
        self._passed = self._held = ""
        self._in_calls = False

    def push(self, text: str) -> str:
        """Gives the content that is now certain."""
        self._held += text
        if self._in_calls:
            return ""
        start = self._next_start(0)
        self._in_calls = start >= 0
        if not self._in_calls:
            start = len(self._held) - partial_match_length(self._held, self._openings)
        # White space before a call is not content.
        certain = self._held[:start].rstrip()
        self._held = self._held[len(certain) :]
        self._passed += certain
        return without_placeholders(certain)

    def finish(self) -> str:
        """The rest of the content. After it, `calls` is complete."""
        texts, taken, at = [], 0, 0
        while (start := self._next_start(at)) >= 0:
            calls, at = self._calls_at(start)
            if calls and not self._is_thought(start, at):
                self.calls += calls
                texts.append(self._held[taken:start].rstrip())
                taken = at
        rest, self._held = self._held[taken:], ""
        text = without_placeholders("".join([*texts, rest]))
        if not texts:
            return text
        return text.rstrip() if self._passed else text.strip()

    def _is_thought(self, start: int, end: int) -> bool:
        """A model may think again once its answer has begun, where the marks stay text."""
        if (marks := self._reasoning) is None:
            return False
        before = self._passed + self._held[:start]
        is_open = before.rfind(marks.opening) > before.rfind(marks.closing)
        return is_open and marks.closing in self._held[end:]

    def _next_start(self, at: int) -> int:
        is_first = at == 0 and not self._passed
        if is_first and self._held.lstrip(" \t\r\n").startswith(self._bare_starts):
            return self._past(_SPACE, 0)
        found = self._any_opening.search(self._held, at)
        return found.start() if found else -1

    def _calls_at(self, start: int) -> tuple[list[ToolCall], int]:
        """The calls and their end, or none and where to go on looking."""
        for notation in self._notations:
            opening = self.placeholders.substitute(notation.opening)
            try:
                if opening and self._held.startswith(opening, start):
                    return self._group(notation, start + len(opening))
                if notation.is_bare and not self._any_opening.match(self._held, start):
                    return self._bare_group(notation, start)
            except (ValueError, RecursionError):
                continue
        return [], start + 1

    def _bare_group(self, notation: Notation, at: int) -> tuple[list[ToolCall], int]:
        if self._held.startswith("[", at) != notation.is_listed:
            raise ValueError("another notation")
        calls, end = self._group(notation, at)
        offered = self._toolset.allowed
        # The grammar for strict tools knows these calls only by this beginning.
        is_held = calls[0].name in offered and re.match(
            NAME.join(notation.bare_start()), self._held
        )
        if not is_held and any(offered.get(call.name, {}).get("strict") for call in calls):
            raise ValueError("its arguments were never checked")
        return calls, end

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
            # Only a tag tells a call without arguments from any other object that has a name.
            is_tagged = isinstance(value, dict) and not notation.is_bare
            call = _from_object(
                {"arguments": {}} | value if is_tagged and len(value) == 1 else value
            )
        else:
            call, end = self._named_call(notation, at)
        if self._toolset.mode == "named" and call.name not in self._toolset.allowed:
            raise ValueError("not the chosen tool")
        json.dumps(call.arguments, ensure_ascii=False).encode()  # fails on a sign inside a string
        return call, end

    def _named_call(self, notation: Notation, at: int) -> tuple[ToolCall, int]:
        at = self._past(_SPACE, self._past_text(notation.before, at))
        name = self._held[at : (at := self._past(_NAME, at))]
        if notation.before_id and self._held.startswith(
            self.placeholders.substitute(notation.before_id), at
        ):
            at = self._past(_ID, self._past_text(notation.before_id, at))
        at = self._past_text(notation.between, at)
        value = self._past(_SPACE, at)
        # A constraint gives JSON to a tool whose schema keywords cannot express.
        if notation.arguments == "json" or self._held.startswith("{", value):
            arguments, at = DECODER.raw_decode(self._held, value)
        elif notation.arguments == "python":
            arguments, at = python_arguments(self._held, at)
        else:
            schema = self._toolset.allowed.get(name, {}).get("parameters", {})
            arguments, at = xml_arguments(self._held, at, schema)
        return ToolCall(name, parse_arguments(arguments)), self._past_text(notation.after, at)

    def _past_text(self, text: str, at: int) -> int:
        """Any white space may stand before it, or in place of its own."""
        words = self.placeholders.substitute(text).split()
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
