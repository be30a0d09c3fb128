"""The constraint that makes a reply call a tool, or keeps its calls to their schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxllama.errors import blaming
from jaxllama.sampling import json_schema
from jaxllama.sampling.constraints import Constraint, from_lark, literal
from jaxllama.sampling.grammar_limits import check_size
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.call_styles import CallStyle
from jaxllama.tokenizer.tools import Tool, ToolChoice, checked_tools

# With any of these, a schema may need keys that its own `properties` does not list.
_OPEN = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "enum", "const")
_ANY_ARGUMENTS = {"type": "object"}


def call_constraint(
    tokenizer: Tokenizer, tools: Sequence[Tool] | None, tool_choice: ToolChoice
) -> Constraint | None:
    """None unless `tool_choice` is "required" or names a tool, or a callable tool is strict."""
    toolset = checked_tools(tools, tool_choice)
    if toolset is None:
        return None
    if not toolset.is_forced and not any(f.get("strict") for f in toolset.allowed.values()):
        return None
    style = tokenizer.layout.call_style
    rules, calls, size = [], [], 0
    for i, (name, function) in enumerate(toolset.allowed.items()):
        is_held = toolset.is_forced or function.get("strict")
        with blaming(f"tools: the parameters of {name}"):
            schema = json_schema.as_lark(_arguments_schema(function) if is_held else _ANY_ARGUMENTS)
            from_lark("tools", f"start: {schema}")  # alone, so that a fault has the tool's name
        with blaming("tools"):
            check_size(size := size + len(schema))
        head = f'"name": "{name}", "{style.arguments_key}": '
        calls.append(f"{literal(head)} arguments_{i}")
        rules.append(f"arguments_{i}: {schema}")
    # Llama 3.1 often says what type of call it makes.
    kind = literal('"type": "function", ') + "?" if style.arguments_key == "parameters" else ""
    call = f'call: "{{" {kind} ({" | ".join(calls)}) "}}"'
    start = _forced(style, toolset.mode == "required") if toolset.is_forced else _optional(style)
    with blaming("tools"):
        return from_lark("tools", "\n".join([start, call, *rules]))


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but its own, unless its schema says so."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list):
        return schema
    is_open = any(key in schema for key in _OPEN) or any(str(k) not in named for k in required)
    return schema if is_open else {"additionalProperties": False, **schema}


def _forced(style: CallStyle, several: bool) -> str:
    if style.is_bare:  # these models make one call in a turn
        return f"start: {_tag(style, style.opening)}? call" if style.special_ids else "start: call"
    one = f"{_tag(style, style.opening)} {_after_opening(style, several)}"
    more = f"({literal(style.padding)} {one})*" if several and not style.is_listed else ""
    return f"start: {one} {more}"


def _optional(style: CallStyle) -> str:
    """Any text, in which whatever `CallReader` would take for a call's beginning leads to one."""
    if style.is_bare:
        tagged = f"({_tag(style, style.opening)} call)?" if style.special_ids else ""
        prose = r"/[\s\x1c-\x1f]*[^\s\x1c-\x1f{](?s:.*)/"
        return f"start: call | PROSE? {tagged}\nPROSE: {prose}"
    opened = f"opened[lazy]: /(?s:.*)/ {literal(style.opening)}"
    if style.opening in style.special_ids:
        opened = f"opened: TEXT? {_tag(style, style.opening)}"
    return f"start: (opened {_after_opening(style, True)})* TEXT?\n{opened}\nTEXT: /(?s:.+)/"


def _after_opening(style: CallStyle, several: bool) -> str:
    if style.is_listed:
        more = '(", " call)*' if several else ""
        return f'" "? "[" call {more} "]"'
    padding = literal(style.padding)
    return f"{padding} call {padding} {_tag(style, style.closing)}"


def _tag(style: CallStyle, spelling: str) -> str:
    token = style.special_ids.get(spelling)
    return literal(spelling) if token is None else f"<[{token}]>"
