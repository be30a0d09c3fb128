"""The tool parser: finds the tool calls in a reply as it is generated, in any `ToolFormat`."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllama.chat.messages import (
    STRICT_JSON,
    TOOL_NAME,
    ToolCall,
    ToolCallDelta,
    Toolset,
    parse_arguments,
)
from jaxllama.chat.reasoning import ReasoningMarkers
from jaxllama.chat.tool_formats import PARAMETER, PARAMETER_END, ToolFormat, ToolFormats, markers_of
from jaxllama.utils.text import Placeholders, any_of, partial_match_length, without_placeholders

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[;,]?\s*")
_LIST_END = re.compile(r"\s*,?\s*\]")
_NAME = re.compile(TOOL_NAME)
_ID = re.compile(r"\w*")

# For arguments that are no JSON object: Python's `a=1`, and Qwen3-Coder's `<parameter=a>`.
_STRING = "|".join(rf"{q}(?:\\.|[^\\])*?{q}" for q in ('"""', "'" * 3, '"', "'"))
_PYTHON_TOKEN = re.compile(rf"{_STRING}|\w+|.", re.DOTALL)
_KEY = re.compile(r"\s*([\w.-]+)\s*=")
_END = re.compile(r"\s*(?=\))")
_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}
# What Python refuses in a string, or takes only with a warning.
_BAD_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\|\n""")
_PARAMETER = re.compile(rf"\s*{PARAMETER}([^>\n]+)>\n?(.*?)\n?{PARAMETER_END}", re.DOTALL)
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class ToolParser:
    """Passes a reply's text on, except what is, or may yet become, a call.

    From where a call may begin, all is held until `finish`. A malformed call stays text. One of a
    tool that was not offered is a call, which the caller can answer with an error. With no call,
    the results join to the whole text. A special token must be pushed as its placeholder.
    """

    def __init__(
        self,
        formats: ToolFormats,
        toolset: Toolset,
        special_ids: Mapping[str, int],
        reasoning: ReasoningMarkers | None,
    ) -> None:
        self.calls: list[ToolCall] = []
        self.deltas: list[ToolCallDelta] = []
        self._formats, self._toolset, self._reasoning = formats, toolset, reasoning
        self.placeholders = Placeholders(special_ids, markers_of(formats))
        self._openings = {
            self.placeholders.substitute(each.opening) for each in formats if each.opening
        }
        self._any_opening = any_of(self._openings)
        self._bare_prefixes = [re.compile(each.bare_prefix()) for each in formats if each.is_bare]
        self._passed = self._held = ""
        self._in_calls = False

    def push(self, text: str) -> str:
        """Returns the content that is now certain."""
        self._held += text
        if self._in_calls or self._may_be_bare():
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
            if calls and not self._is_in_reasoning(start, at):
                self.calls += calls
                texts.append(self._text_before(taken, start))
                taken = at
        self.deltas = [
            ToolCallDelta(i, call.name, json.dumps(call.arguments, ensure_ascii=False))
            for i, call in enumerate(self.calls)
        ]
        rest, self._held = self._held[taken:], ""
        text = without_placeholders("".join([*texts, rest]))
        if not texts:
            return text
        return text.rstrip() if self._passed else text.strip()

    def _text_before(self, start: int, end: int) -> str:
        """The content that precedes the calls at `end`."""
        text, substitute = self._held[start:end], self.placeholders.substitute
        for each in self._formats:
            if each.before_text and self._held.startswith(substitute(each.opening), end):
                text = text.replace(substitute(each.before_text), "", 1)
        return text.rstrip()

    def _is_in_reasoning(self, start: int, end: int) -> bool:
        """A model may reason again once its answer has begun, where the markers stay text."""
        if (markers := self._reasoning) is None:
            return False
        before = self._passed + self._held[:start]
        is_open = before.rfind(markers.opening) > before.rfind(markers.closing)
        return is_open and markers.closing in self._held[end:]

    def _may_be_bare(self) -> bool:
        return not self._passed and any(prefix.match(self._held) for prefix in self._bare_prefixes)

    def _next_start(self, at: int) -> int:
        if at == 0 and self._may_be_bare():
            return self._past(_SPACE, 0)
        found = self._any_opening.search(self._held, at)
        return found.start() if found else -1

    def _calls_at(self, start: int) -> tuple[list[ToolCall], int]:
        """The calls and their end, or none and where to go on looking."""
        for tool_format in self._formats:
            opening = self.placeholders.substitute(tool_format.opening)
            try:
                if opening and self._held.startswith(opening, start):
                    return self._group(tool_format, start + len(opening))
                if tool_format.is_bare and not self._any_opening.match(self._held, start):
                    return self._bare_group(tool_format, start)
            except (ValueError, RecursionError):
                continue
        return [], start + 1

    def _bare_group(self, tool_format: ToolFormat, at: int) -> tuple[list[ToolCall], int]:
        if self._held.startswith("[", at) != tool_format.is_listed:
            raise ValueError("another format")
        calls, end = self._group(tool_format, at)
        offered = self._toolset.allowed
        # The grammar for strict tools knows these calls only by this beginning.
        is_constrained = calls[0].name in offered and re.match(
            TOOL_NAME.join(tool_format.bare_start()), self._held
        )
        if not is_constrained and any(offered.get(call.name, {}).get("strict") for call in calls):
            raise ValueError("its arguments were never checked")
        return calls, end

    def _group(self, tool_format: ToolFormat, at: int) -> tuple[list[ToolCall], int]:
        """The calls after one opening, and their end. Like the methods below, it raises
        ValueError if there is no call."""
        at = self._past(_SPACE, at)
        is_listed = self._held.startswith("[", at)
        call, end = self._call(tool_format, self._past(_SPACE, at + is_listed))
        calls = [call]
        while is_listed or tool_format.separator or tool_format.closing:
            try:
                call, end = self._call(tool_format, self._past(_SEPARATOR, end))
            except ValueError:
                break
            calls.append(call)
        if is_listed:
            end = self._past(_LIST_END, end)
        # Some models end their turn in place of the last closing.
        if tool_format.closing and self._past(_SPACE, end) < len(self._held):
            end = self._past_text(tool_format.closing, end)
        return calls, end

    def _call(self, tool_format: ToolFormat, at: int) -> tuple[ToolCall, int]:
        if tool_format.is_object:
            value, end = STRICT_JSON.raw_decode(self._held, at)
            # Only a tag tells a call without arguments from any other object that has a name.
            is_tagged = isinstance(value, dict) and not tool_format.is_bare
            call = _from_object(
                {"arguments": {}} | value if is_tagged and len(value) == 1 else value
            )
        else:
            call, end = self._named_call(tool_format, at)
        if self._toolset.mode == "named" and call.name not in self._toolset.allowed:
            raise ValueError("not the chosen tool")
        # A placeholder inside a string cannot be encoded, and UnicodeError is a ValueError.
        json.dumps(call.arguments, ensure_ascii=False).encode()
        return call, end

    def _named_call(self, tool_format: ToolFormat, at: int) -> tuple[ToolCall, int]:
        at = self._past(_SPACE, self._past_text(tool_format.before, at))
        name = self._held[at : (at := self._past(_NAME, at))]
        if tool_format.before_id and self._held.startswith(
            self.placeholders.substitute(tool_format.before_id), at
        ):
            at = self._past(_ID, self._past_text(tool_format.before_id, at))
        at = self._past_text(tool_format.between, at)
        value = self._past(_SPACE, at)
        # A constraint gives JSON to a tool whose schema the format cannot express.
        if tool_format.arguments == "json" or self._held.startswith("{", value):
            arguments, at = STRICT_JSON.raw_decode(self._held, value)
        elif tool_format.arguments == "python":
            arguments, at = _python_arguments(self._held, at)
        else:
            schema = self._toolset.allowed.get(name, {}).get("parameters", {})
            arguments, at = _xml_arguments(self._held, at, schema)
        return ToolCall(name, parse_arguments(arguments)), self._past_text(tool_format.after, at)

    def _past_text(self, text: str, at: int) -> int:
        """The index after `text`. Any white space may stand before it, or in place of its own."""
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


def _python_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Up to the closing parenthesis. Raises ValueError unless every value is a plain one."""
    arguments = {}
    while not (end := _END.match(text, at)):
        if not (key := _KEY.match(text, at)):
            raise ValueError("no keyword")
        at = _value_end(text, key.end())
        arguments[key[1]] = _literal(text[key.end() : at])
        at += text[at] == ","
    return arguments, end.end()


def _value_end(text: str, at: int) -> int:
    depth = 0
    for token in _PYTHON_TOKEN.finditer(text, at):
        if depth == 0 and token[0] in (",", ")"):
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    raise ValueError("the call does not end")


def _literal(written: str) -> Any:
    """A value in JSON, in Python or in a mix of the two. No code is run."""
    with contextlib.suppress(ValueError):
        return STRICT_JSON.decode(written)

    def in_python(token: re.Match[str]) -> str:
        if token[0][0] not in "'\"":
            return _IN_PYTHON.get(token[0], token[0])
        return _BAD_ESCAPE.sub(lambda bad: bad[1] or repr(bad[0])[1:-1], token[0])

    try:
        value = ast.literal_eval(_PYTHON_TOKEN.sub(in_python, written.strip()))
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as e:
        raise ValueError("no plain value") from e


def _xml_arguments(text: str, at: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """A string has no quotes here, so only the function's schema can tell "1" from 1."""
    arguments, properties = {}, schema.get("properties")
    while found := _PARAMETER.match(text, at):
        key, written, at = found[1], found[2], found.end()
        types = json_types(properties.get(key), schema) if isinstance(properties, dict) else set()
        arguments[key] = written
        is_no_string = bool(types) and "string" not in types
        with contextlib.suppress(ValueError):
            if is_no_string and text.startswith(("[", "{"), found.start(2)):
                with contextlib.suppress(ValueError):  # whose strings may hold the closing tag
                    end = STRICT_JSON.raw_decode(text, found.start(2))[1]
                    at = text.index(PARAMETER_END, end) + len(PARAMETER_END)
                    written = text[found.start(2) : end]
            is_word = written.strip() in _IN_PYTHON.values()
            value = _literal(written) if is_no_string or is_word else STRICT_JSON.decode(written)
            fits = not isinstance(value, str) and (not types or types & _TYPES[type(value)])
            if is_no_string or fits:
                arguments[key] = value
    return arguments, at


def json_types(schema: Any, root: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The types that a schema allows, or none if it does not say."""
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"const": value}:
            return _TYPES[type(value)]
        case {"enum": list(values)}:
            return set().union(*(_TYPES[type(value)] for value in values))
        case {"anyOf": list(options)} | {"oneOf": list(options)} if depth < 3:
            each = [json_types(option, root, depth + 1) for option in options]
            return set().union(*each) if all(each) else set()
        case {"allOf": [first, *_]} if depth < 3:
            return json_types(first, root, depth + 1)
        case {"$ref": str(path)} if depth < 3:
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            return json_types(target, root, 3)
    return set()
