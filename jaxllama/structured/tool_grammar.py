"""The grammar that makes a reply call a tool, or holds its tool calls to their schemas."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxllama.chat.messages import TOOL_NAME, Tool, ToolChoice, Toolset, checked_tools
from jaxllama.chat.tool_arguments import json_types
from jaxllama.chat.tool_formats import (
    LLAMA_JSON,
    PARAMETER,
    PARAMETER_END,
    ToolFormat,
    ToolFormats,
    as_json,
)
from jaxllama.errors import error_context
from jaxllama.structured import json_schema
from jaxllama.structured.backend import MAX_CHARACTERS, check_size
from jaxllama.structured.constraints import Constraint, from_lark
from jaxllama.structured.lark_writer import MAX_UNORDERED_OBJECTS, LarkWriter, Member, literal
from jaxllama.tokenizer import Tokenizer

# With any of these, a schema may need keys that its own `properties` does not list.
_OPEN = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "enum", "const")
# With these it may need the keys that a condition lists, but no others.
_CONDITIONS = {"if", "dependencies", "dependentSchemas", "extends"}
_ANY_ARGUMENTS = {"type": "object"}
_WITH_TYPE = '{"type": "function", "name": "'  # as Llama 3.1 and 4 often begin a call
_SPACE = r"/[ \n]{1,20}/?"  # where a model indents its JSON
_KEY = r"[A-Za-z0-9_.-]+"
_DEFINITIONS = ("$defs", "definitions")
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_WORDS = {"True": "boolean", "False": "boolean", "None": "null"}


class _Callee(NamedTuple):
    """A function that the reply may call, or several whose arguments are free."""

    name: str  # in Lark
    schema: Mapping[str, Any] | None  # None for one that takes any arguments
    as_json: str  # the rule for its arguments
    is_offered: bool = True


def tool_constraint(
    tokenizer: Tokenizer,
    tools: Sequence[Tool] | None,
    tool_choice: ToolChoice,
    parallel: bool = True,
    only_calls: bool = False,
) -> Constraint | None:
    """The grammar of calls alone, if they are forced or with `only_calls`. Otherwise that of free
    text with calls in it, which is None unless a callable tool is strict."""
    toolset = checked_tools(tools, tool_choice)
    if toolset is None or not toolset.allowed:
        return None
    only_calls = only_calls or toolset.is_forced
    if not (only_calls or any(function.get("strict") for function in toolset.allowed.values())):
        return None
    writer, formats = LarkWriter(tokenizer.special_ids), tokenizer.chat_format.reply_formats
    with error_context("tools", field="tools"):
        grammar = _CallGrammar(writer, toolset, only_calls, parallel and toolset.mode != "named")
        start = grammar.forced(formats) if only_calls else grammar.optional(formats)
        return from_lark("tools", writer.grammar(start))


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but its own, unless its schema says so."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    schema.pop("nullable", None)  # the arguments are always an object
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list):
        return schema
    is_open = any(key in schema for key in _OPEN) or any(str(k) not in named for k in required)
    others = "unevaluatedProperties" if schema.keys() & _CONDITIONS else "additionalProperties"
    return schema if is_open else {others: False, **schema}


class _CallGrammar:
    def __init__(
        self, writer: LarkWriter, toolset: Toolset, only_calls: bool, several: bool
    ) -> None:
        self._writer, self._only_calls, self._several = writer, only_calls, several
        self._callees: list[_Callee] = []
        self._tails: dict[tuple[ToolFormat, str], str] = {}
        size = 0
        for name, function in toolset.allowed.items():
            if not (toolset.is_forced or function.get("strict")):
                continue
            with error_context(f"the parameters of {name}"):
                schema = _arguments_schema(function)
                lark = json_schema.as_lark(schema)
                from_lark("tools", f"start: {lark}")  # alone, so that an error has the tool's name
            check_size(size := size + len(lark))
            self._callees.append(_Callee(literal(name), schema, writer.rule(lark)))
        if toolset.is_forced:
            return
        # Every other tool is as free as it is without a constraint.
        free = writer.rule(json_schema.as_lark(_ANY_ARGUMENTS))
        names = [literal(name) for name in toolset.allowed]
        if others := [name for name in names if all(name != c.name for c in self._callees)]:
            self._callees.append(_Callee(writer.terminal(" | ".join(others)), None, free))
        if not only_calls:
            unknown = writer.terminal(f"/{TOOL_NAME}/ & ~({' | '.join(names)})")
            self._callees.append(_Callee(unknown, None, free, is_offered=False))

    def forced(self, formats: ToolFormats) -> str:
        """Only calls: in the model's first format, or another that has the same opening."""
        first = formats[0]
        opening = self._writer.text(first.opening)
        # A model whose calls need no opening makes one in a turn, unless it writes a list.
        several = self._several and (first.is_listed or not first.is_bare)
        alike = [each for each in formats if each.opening == first.opening]
        groups = [f"{self._group(each, several)} {self._closing(each)}" for each in alike]
        if first.is_bare:
            opening = f"({opening})?" if first.opening in self._writer.special_ids else ""
        one = self._writer.rule(f"{opening} ({' | '.join(groups)})")
        is_repeated = several and not first.separator
        return f"{one} ({self._writer.text(first.padding)} {one})*" if is_repeated else one

    def optional(self, formats: ToolFormats) -> str:
        """Free text, in which whatever `ToolParser` takes for a call must be a valid one."""
        writer, ways = self._writer, []
        text, rest = writer.terminal("/(?s:.+)/"), writer.new_rule()
        after = rest if self._several else ""  # what may follow a call
        for each in (each for each in formats if each.opening):
            # Text after calls that nothing closes could be read as one more.
            ending = after if each.is_listed or not each.separator else ""
            ending = self._closed(each, after) or ending
            ways.append(f"{writer.up_to(each.opening)} {self._group(each, self._several)} {ending}")
        writer.define(rest, " | ".join([f"{text}?", *ways]))
        bare = [self._bare(each, after) for each in formats if each.is_bare]
        return " | ".join([rest, *bare])

    def _closing(self, tool_format: ToolFormat) -> str:
        closing = self._writer.text(tool_format.padding + tool_format.closing)
        return f"({closing})?" if closing and tool_format.is_bare else closing

    def _closed(self, tool_format: ToolFormat, rest: str) -> str:
        """The closing, if there is one, and `rest`. The end of the turn may stand for both."""
        closing = self._writer.text(tool_format.padding + tool_format.closing)
        return f"({closing} {rest})?" if tool_format.closing else ""

    def _group(self, tool_format: ToolFormat, several: bool) -> str:
        """What stands between an opening and the padding before its closing."""
        call = self._call(tool_format)
        calls = f"{call} {self._more(tool_format)}" if several else call
        if tool_format.is_listed:
            return f'" "? "[" {calls} "]"'
        return f"{self._writer.text(tool_format.padding)} {calls}"

    def _more(self, tool_format: ToolFormat) -> str:
        separator = self._writer.text(tool_format.separator)
        return f"({separator} {self._call(tool_format)})*" if tool_format.separator else ""

    def _call(self, tool_format: ToolFormat) -> str:
        writer, before = self._writer, self._writer.text(tool_format.before)
        if tool_format.between == LLAMA_JSON.between:
            before = f"({before} | {literal(_WITH_TYPE)})"
        between = writer.text(tool_format.between)
        ways = [f"{each.name} {between} {self._tail(tool_format, each)}" for each in self._callees]
        return writer.rule(f"{before} ({' | '.join(ways)})")

    def _bare(self, tool_format: ToolFormat, rest: str) -> str:
        """Text is free until it has named one of the tools, so an answer in JSON is no call."""
        before, after = tool_format.bare_start()
        gap = '" "?' if tool_format.is_object else ""
        firsts = [
            f"{self._writer.lazy_rule(f'/{before}/ {each.name} /{after}/')} {gap} "
            + self._tail(tool_format, each)
            for each in self._callees
            if each.is_offered
        ]
        ending = self._closed(tool_format, rest)
        if tool_format.is_listed:
            ending = f'{_SPACE} "]" {ending or rest}'
        more = self._more(tool_format) if self._several else ""
        return f"({' | '.join(firsts)}) {more} {ending}"

    def _tail(self, tool_format: ToolFormat, callee: _Callee) -> str:
        """The arguments and the end of a call."""
        if (key := (tool_format, callee.name)) not in self._tails:
            arguments = None
            if tool_format.arguments != "json":
                is_few = len(self._callees) <= MAX_UNORDERED_OBJECTS
                arguments = _keyword_arguments(
                    self._writer, tool_format.arguments, callee.schema, is_few
                )
            if arguments is None:  # the model has named its tool, so it must have a way to go on
                arguments = callee.as_json
            gap = _SPACE if tool_format.is_object and not self._only_calls else ""
            self._tails[key] = f"{arguments} {gap} {self._writer.text(tool_format.after)}"
        return self._tails[key]


def _keyword_arguments(
    writer: LarkWriter, kind: str, schema: Mapping[str, Any] | None, any_order: bool
) -> str | None:
    """Lark for arguments like `a=1` or `<parameter=a>`. Without a schema, any are allowed.

    None if only a JSON object can say what the schema demands.
    """
    if schema is None:
        if kind == "xml":
            return f'({literal(PARAMETER)} /[^>\\n]+/ ">" {writer.up_to(PARAMETER_END)} "\\n")*'
        value = f"({' | '.join(map(literal, _WORDS))} | {writer.rule(json_schema.as_lark({}))})"
        return f'(/{_KEY}=/ {value} (", " /{_KEY}=/ {value})*)?'

    properties = schema.get("properties", {})
    shared = {key: schema[key] for key in (*_DEFINITIONS, "$schema") if key in schema}
    if (
        schema.get("additionalProperties") is not False
        or json_schema.keywords(schema) - _OF_OBJECTS
        or not all(re.fullmatch(_KEY, key) and isinstance(s, dict) for key, s in properties.items())
        or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', as_json(schema))
        # Each argument needs its own copy of the schema's definitions.
        or len(properties) * len(as_json(shared)) > MAX_CHARACTERS
    ):
        return None
    write = _xml_argument if kind == "xml" else _python_argument
    arguments = {key: write(writer, key, own | shared) for key, own in properties.items()}
    if None in arguments.values():
        return None

    separator = ' ", " ' if kind == "python" else " "
    required = json_schema.required_names(schema)
    members = [Member(str(own), key in required) for key, own in arguments.items()]
    if any_order and (free := writer.in_any_order(members, separator)) is not None:
        return free
    return f"({' | '.join(writer.in_order(members, separator))})" if members else ""


def _python_argument(writer: LarkWriter, key: str, schema: dict[str, Any]) -> str:
    return writer.rule(f"{literal(f'{key}=')} {_value(writer, schema)}")


def _value(writer: LarkWriter, schema: dict[str, Any]) -> str:
    """In JSON, or as one of Python's words."""
    types = json_types(schema, schema) if _says_only_types(schema) else set()
    words = [literal(word) for word, kind in _WORDS.items() if kind in types]
    return f"({' | '.join([writer.rule(json_schema.as_lark(schema)), *words])})"


def _xml_argument(writer: LarkWriter, key: str, schema: dict[str, Any]) -> str | None:
    """A string has no quotes here, so of its keywords only `enum` can be held."""
    types, end = json_types(schema, schema), literal(f"\n{PARAMETER_END}")
    if types and "string" not in types:
        value = f"{_value(writer, schema)} {end}"
    elif types <= {"string", "null"} and _says_only_types(schema):
        value = writer.up_to(PARAMETER_END)
    elif types == {"string"} and json_schema.keywords(schema) - {"type"} == {"enum"}:
        if not all(isinstance(s, str) and PARAMETER_END not in s for s in schema["enum"]):
            return None
        value = f"({' | '.join(map(literal, schema['enum']))}) {end}"
    else:
        return None
    opening = literal(f"{PARAMETER}{key}>\n")
    return writer.rule(f'{opening} {value} "\\n"')


def _says_only_types(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    if json_schema.keywords(schema) == {"anyOf"}:
        return all(map(_says_only_types, schema["anyOf"]))
    return json_schema.keywords(schema) <= {"type", "nullable"}
