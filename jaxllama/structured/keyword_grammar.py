"""Holds arguments that are no JSON object to a schema: `a=1`, or `<parameter=a>`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxllama.chat.tool_formats import PARAMETER, PARAMETER_END, as_json
from jaxllama.chat.tool_parser import json_types
from jaxllama.structured import json_schema
from jaxllama.structured.constraints import literal
from jaxllama.structured.grammar_limits import MOST_CHARACTERS
from jaxllama.structured.member_order import Member, in_any_order
from jaxllama.structured.rules import Rules

_KEY = r"[A-Za-z0-9_.-]+"
_DEFINITIONS = ("$defs", "definitions")
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_WORDS = {"True": "boolean", "False": "boolean", "None": "null"}


def keyword_arguments(
    rules: Rules, kind: str, schema: Mapping[str, Any] | None, any_order: bool
) -> str | None:
    """In Lark. Without a schema, any. None if only JSON can say what the schema demands."""
    if schema is None:
        if kind == "xml":
            return f'({literal(PARAMETER)} /[^>\\n]+/ ">" {_any_text(rules)} "\\n")*'
        value = f"({' | '.join(map(literal, _WORDS))} | {rules.add(json_schema.as_lark({}))})"
        return f'(/{_KEY}=/ {value} (", " /{_KEY}=/ {value})*)?'

    properties = schema.get("properties", {})
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    if (
        schema.get("additionalProperties") is not False
        or _keywords(schema) - _OF_OBJECTS
        or not all(re.fullmatch(_KEY, key) and isinstance(s, dict) for key, s in properties.items())
        or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', as_json(schema))
        # Each argument needs its own copy of the schema's definitions.
        or len(properties) * len(as_json(shared)) > MOST_CHARACTERS
    ):
        return None
    write = _xml_argument if kind == "xml" else _python_argument
    arguments = {key: write(rules, key, own | shared) for key, own in properties.items()}
    if None in arguments.values():
        return None

    separator = '", "' if kind == "python" else ""
    members = [
        Member(str(own), key in schema.get("required", ())) for key, own in arguments.items()
    ]
    if any_order and (free := in_any_order(members, separator, rules.add)) is not None:
        return free
    # From the last to the first: what may follow an earlier argument, and what may stand alone.
    later = alone = ""
    for argument, is_required in reversed(members):
        alone = rules.add(f"{argument} {later}" + ("" if is_required else f" | {alone}"))
        later = rules.add(f"({separator} {argument}){'' if is_required else '?'} {later}")
    return alone


def _python_argument(rules: Rules, key: str, schema: dict[str, Any]) -> str:
    return rules.add(f"{literal(f'{key}=')} {_value(rules, schema)}")


def _value(rules: Rules, schema: dict[str, Any]) -> str:
    """In JSON, or as one of Python's words."""
    types = json_types(schema, schema) if _says_only_types(schema) else set()
    words = [literal(word) for word, kind in _WORDS.items() if kind in types]
    return f"({' | '.join([rules.add(json_schema.as_lark(schema)), *words])})"


def _xml_argument(rules: Rules, key: str, schema: dict[str, Any]) -> str | None:
    """A string has no quotes here, so of its keywords only `enum` can be held."""
    types, end = json_types(schema, schema), literal(f"\n{PARAMETER_END}")
    if types and "string" not in types:
        value = f"{_value(rules, schema)} {end}"
    elif types <= {"string", "null"} and _says_only_types(schema):
        value = _any_text(rules)
    elif types == {"string"} and _keywords(schema) - {"type"} == {"enum"}:
        if not all(isinstance(s, str) and PARAMETER_END not in s for s in schema["enum"]):
            return None
        value = f"({' | '.join(map(literal, schema['enum']))}) {end}"
    else:
        return None
    opening = literal(f"{PARAMETER}{key}>\n")
    return rules.add(f'{opening} {value} "\\n"')


def _any_text(rules: Rules) -> str:
    return rules.add(f"/(?s:.*)/ {literal(PARAMETER_END)}", lazy=True)


def _keywords(schema: Mapping[str, Any]) -> set[str]:
    return schema.keys() - {*json_schema.ANNOTATIONS, *_DEFINITIONS}


def _says_only_types(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    if _keywords(schema) == {"anyOf"}:
        return all(map(_says_only_types, schema["anyOf"]))
    return _keywords(schema) <= {"type"}
