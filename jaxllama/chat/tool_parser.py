"""The tool parser: finds the tool calls in a reply as it is generated, in any `ToolFormat`."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from jaxllama.chat.cursor import Cursor, Reading
from jaxllama.chat.messages import (
    STRICT_JSON,
    TOOL_NAME,
    ToolCall,
    ToolCallDelta,
    Toolset,
    parse_arguments,
)
from jaxllama.chat.reasoning import ReasoningMarkers
from jaxllama.chat.tool_arguments import (
    Send,
    json_arguments,
    json_value,
    python_arguments,
    xml_arguments,
)
from jaxllama.chat.tool_formats import ToolFormat, ToolFormats, markers_of, to_json
from jaxllama.utils.text import Placeholders, without_placeholders

_NAME = re.compile(TOOL_NAME)
_PAST_NAME = re.compile(r"[^A-Za-z0-9_.-]")
_PAST_ID = re.compile(r"\W")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_KEYS = ("name", *_ARGUMENTS_KEYS, "type", "id")
_NO_CALL = (ValueError, RecursionError)


class CallStream:
    """A reply's calls, and their pieces. One call's pieces end before the next one's begin."""

    def __init__(self, parallel: bool) -> None:
        self.calls: list[ToolCall] = []
        self.deltas: list[ToolCallDelta] = []
        self._parallel, self._index = parallel, -1
        self._open: int | None = None  # the first delta of a call that lacks its closing brace

    @property
    def is_full(self) -> bool:
        return bool(self.calls) and not self._parallel

    def begin(self, name: str) -> None:
        """With its brace, a cut call is never taken for one that has no arguments."""
        self._open, self._index = len(self.deltas), self._index + 1
        self.deltas.append(ToolCallDelta(self._index, name, "{"))

    def give_up(self) -> None:
        self._open = None

    def send(self, piece: str) -> None:
        if piece := without_placeholders(piece):
            self.deltas.append(ToolCallDelta(self._index, "", piece))

    def add(self, call: ToolCall) -> None:
        """For a call that is certain. It closes the open one, if that is the same call."""
        if self.is_full:
            return
        if not self._is_open(call):
            self.begin(call.name)
            self.send(to_json(call.arguments)[1:-1])
        self.send("}")
        self.calls.append(call)
        self._open = None

    def _is_open(self, call: ToolCall) -> bool:
        if self._open is None or self.deltas[self._open].name != call.name:
            return False
        sent = "".join(delta.arguments for delta in self.deltas[self._open :])
        try:
            return to_json(STRICT_JSON.decode(sent + "}")) == to_json(call.arguments)
        except _NO_CALL:
            return False


class ToolParser:
    """Passes a reply's text on, except what is, or may yet become, a call.

    A malformed call stays text. One of a tool that was not offered is a call, which the caller can
    answer with an error. With no call, the results join to the whole text. From the first opening
    marker or call on, text is held until `finish`. A special token must be pushed as its
    placeholder.

    Attributes:
        stream: has the calls, and their pieces, so far.
        is_in_call: whether the next character belongs to a call, if that proves well formed.
        may_be_bare_call: whether all the text so far could begin a call that has no opening.
    """

    def __init__(
        self,
        formats: ToolFormats,
        toolset: Toolset,
        special_ids: Mapping[str, int],
        reasoning: ReasoningMarkers | None,
        parallel: bool = True,
    ) -> None:
        self.stream = CallStream(parallel)
        self._formats, self._toolset, self._reasoning = formats, toolset, reasoning
        self.placeholders = Placeholders(special_ids, markers_of(formats))
        self._openings = {
            self.placeholders.substitute(each.opening) for each in formats if each.opening
        }
        self.restart()

    def restart(self) -> None:
        """Forgets the text so far, in which no call may have begun."""
        self.is_in_call = False
        self.may_be_bare_call = any(each.is_bare for each in self._formats)
        self._cursor, self._reading = Cursor(), self._read()
        self._content: list[str] = []  # that is certain, and not yet returned
        self._taken = 0  # all before this place is content or calls
        self._streamed_from = 0  # no call before this place begins to stream (again)
        # Of the group that is being read, which is the calls after one opening, or without any.
        self._is_bare = self._may_be_thought = False
        self._uncertain: list[ToolCall] = []

    def push(self, text: str) -> str:
        """Returns the content that is now certain."""
        self._cursor.add(text)
        next(self._reading, None)
        content, self._content = self._content, []
        return "".join(content)

    def finish(self) -> str:
        """The rest of the content. After it, `stream` is complete."""
        self._cursor.has_ended = True
        return self.push("")

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        has_calls = yield from self._read_calls(is_bare=True)
        self.may_be_bare_call = False
        if has_calls:
            held, self._taken, has_passed = [""], cursor.at, False
        else:
            self.stream.give_up()  # text never comes between the pieces of a call
            yield from cursor.echoing(cursor.to_any(self._openings), lambda _: self._pass_on())
            held, has_passed = [], self._taken > 0
        while (yield from cursor.to_any(self._openings)):
            start = cursor.at
            if not (yield from self._read_calls(is_bare=False)):
                cursor.at = max(cursor.at, start + 1)
                continue
            held.append(self._text_before(start))
            self._taken = cursor.at
        text = without_placeholders("".join([*held, cursor.since(self._taken)]))
        if held:
            text = text.rstrip() if has_passed else text.strip()
        self._content.append(text)

    def _pass_on(self) -> None:
        certain = self._cursor.since(self._taken).rstrip()  # no white space before a call
        self._content.append(without_placeholders(certain))
        self._taken += len(certain)

    def _text_before(self, end: int) -> str:
        """The held content that precedes the calls at `end`."""
        cursor, substitute = self._cursor, self.placeholders.substitute
        text = cursor.text(self._taken, end)
        for each in self._formats:
            if each.before_text and cursor.since(end).startswith(substitute(each.opening)):
                text = text.replace(substitute(each.before_text), "", 1)
        return text.rstrip()

    def _read_calls(self, is_bare: bool) -> Reading[bool]:
        """Moves past a group, if there is one, and says whether its calls count."""
        cursor, start = self._cursor, self._cursor.at
        self._is_bare, self._may_be_thought = is_bare, self._is_reasoning_open()
        for tool_format in self._formats:
            self._uncertain = []
            try:
                if (yield from self._opens(tool_format)):
                    yield from self._group(tool_format)
                    break
            except _NO_CALL:
                cursor.at, self.is_in_call = start, False
        else:
            return False
        if self._may_be_thought and self._reasoning:
            end = cursor.at
            is_thought = yield from cursor.to_any([self._reasoning.closing])
            cursor.at = end
            if is_thought:
                return False
        for call in self._uncertain:
            self.stream.add(call)
        return True

    def _is_reasoning_open(self) -> bool:
        """A model may reason again once its answer has begun, where the markers stay text."""
        if (markers := self._reasoning) is None:
            return False
        before = self._cursor.since(0)
        return before.rfind(markers.opening) > before.rfind(markers.closing)

    def _opens(self, tool_format: ToolFormat) -> Reading[bool]:
        if self._is_bare:
            first = "[" if tool_format.is_listed else "{"
            return tool_format.is_bare and (yield from self._cursor.sees(first))
        opening = self.placeholders.substitute(tool_format.opening)
        self.is_in_call = bool(opening) and (yield from self._cursor.takes(opening))
        return self.is_in_call

    def _is_likely(self, tool_format: ToolFormat) -> bool:
        """Whether the group has an opening, or begins with a tool's name and its arguments. The
        grammar for strict tools knows calls without an opening only by this beginning."""
        if not self._is_bare:
            return True
        found = re.match(
            f"(?P<name>{TOOL_NAME})".join(tool_format.bare_start()), self._cursor.since(0)
        )
        return bool(found and found["name"] in self._toolset.allowed)

    def _group(self, tool_format: ToolFormat) -> Reading[None]:
        """Like the methods below, it raises ValueError if there is no call."""
        cursor = self._cursor
        yield from cursor.skip_space()
        is_listed = yield from cursor.takes("[")
        # Otherwise what follows a call decides whether it is one.
        stands_alone = not (is_listed or tool_format.closing or self._may_be_thought)
        call: ToolCall | None = yield from self._call(tool_format)
        is_likely, self.may_be_bare_call = self._is_likely(tool_format), False
        closing = self.placeholders.substitute(tool_format.closing)
        while call:
            if not is_likely and self._toolset.allowed.get(call.name, {}).get("strict"):
                raise ValueError("its arguments were never checked")
            if stands_alone and is_likely:
                self.stream.add(call)
            else:
                self._uncertain.append(call)
            call, end, self.is_in_call = None, cursor.at, is_listed and is_likely
            if is_listed or tool_format.separator or tool_format.closing:
                with contextlib.suppress(*_NO_CALL):
                    if (yield from cursor.skip_space()) in (";", ","):
                        cursor.at += 1
                    if closing and not (yield from cursor.sees(closing)):
                        self.is_in_call = is_likely  # cut in this one, all the calls would be lost
                    call = yield from self._call(tool_format)
        cursor.at = end
        if is_listed:
            yield from cursor.skip_space()
            yield from cursor.takes(",")
            yield from cursor.expect("]")
        self.is_in_call = False
        if closing:
            yield from cursor.skip_space()
            if not (yield from cursor.takes(closing)):
                # Some models end their turn in place of the last closing. A reply may be cut in it.
                if not closing.startswith(cursor.text(cursor.at, cursor.at + len(closing))):
                    raise ValueError("no closing")
                cursor.at = cursor.length

    def _call(self, tool_format: ToolFormat) -> Reading[ToolCall]:
        yield from self._cursor.skip_space()
        read = self._object if tool_format.is_object else self._named_call
        call = yield from read(tool_format)
        if self._toolset.mode == "named" and call.name not in self._toolset.allowed:
            raise ValueError("not the chosen tool")
        # A placeholder inside a string cannot be encoded, and UnicodeError is a ValueError.
        to_json(call.arguments).encode()
        return call

    def _object(self, tool_format: ToolFormat) -> Reading[ToolCall]:
        cursor, members = self._cursor, dict[str, Any]()
        while not members or (yield from cursor.skip_space()) == ",":
            yield from cursor.expect("," if members else "{")
            yield from cursor.skip_space()
            if (key := (yield from json_value(cursor))) not in _KEYS:
                raise ValueError("not a call")
            yield from cursor.expect(":")
            if (yield from cursor.skip_space()) == "{" and key in _ARGUMENTS_KEYS:
                send = self._begin(tool_format, members.get("name"))
                members[key] = yield from json_arguments(cursor, send)
            else:
                members[key] = yield from json_value(cursor)
        yield from cursor.expect("}")
        # Only a tag tells a call without arguments from any other object that has a name.
        if not tool_format.is_bare and len(members) == 1:
            members.setdefault("arguments", {})
        name, given = members.get("name"), [members[k] for k in _ARGUMENTS_KEYS if k in members]
        if not (isinstance(name, str) and _NAME.fullmatch(name) and len(given) == 1):
            raise ValueError("not a call")
        return ToolCall(name, parse_arguments(given[0]))

    def _named_call(self, tool_format: ToolFormat) -> Reading[ToolCall]:
        cursor = self._cursor
        yield from self._expect(tool_format.before)
        yield from cursor.skip_space()
        if not _NAME.fullmatch(name := (yield from cursor.up_to(_PAST_NAME))):
            raise ValueError("no name")
        before_id = self.placeholders.substitute(tool_format.before_id)
        if before_id and (yield from cursor.takes(before_id)):
            yield from cursor.to(_PAST_ID)
        yield from self._expect(tool_format.between)
        # A constraint gives JSON to a tool whose schema the format cannot express.
        if (yield from cursor.skip_space()) == "{":
            arguments = yield from json_arguments(cursor, self._begin(tool_format, name))
        elif tool_format.arguments == "json":  # in a string
            arguments = parse_arguments((yield from json_value(cursor)))
        elif tool_format.arguments == "python":
            arguments = yield from python_arguments(cursor, self._begin(tool_format, name))
        else:
            schema = self._toolset.allowed.get(name, {}).get("parameters", {})
            arguments = yield from xml_arguments(cursor, self._begin(tool_format, name), schema)
        yield from self._expect(tool_format.after)
        return ToolCall(name, arguments)

    def _begin(self, tool_format: ToolFormat, name: Any) -> Send:
        """Where a call's arguments begin. If it is not streamed from here, it is sent whole once
        it is certain."""
        cursor = self._cursor
        self.is_in_call, self.may_be_bare_call = self._is_likely(tool_format), False
        is_offered = isinstance(name, str) and name in self._toolset.allowed
        must_wait = self._uncertain or self._may_be_thought or self.stream.is_full
        is_new = cursor.at > self._streamed_from and not cursor.has_ended
        if must_wait or not (self.is_in_call and is_offered and is_new):
            return lambda piece: None
        self._streamed_from = cursor.at
        self.stream.begin(name)
        return self.stream.send

    def _expect(self, marker: str) -> Reading[None]:
        return self._cursor.expect(self.placeholders.substitute(marker))
