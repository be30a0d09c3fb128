"""Reads arguments that are no JSON object: Python's `a=1`, and Qwen3-Coder's `<parameter=a>`."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxllama.tokenizer.notations import PARAMETER, PARAMETER_END

_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PIECE = re.compile(rf"{_STRING}|(?P<key>[\w.-]+)\s*=|[\w.-]+|.", re.DOTALL)
_WORDS = {"True": "true", "False": "false", "None": "null"}
# What a string may hold in Python but not in JSON.
_IN_JSON = {"\\'": "'", '"': '\\"', "\n": "\\n", "\t": "\\t"}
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


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _finite(text: str) -> float:
    """JSON can spell a number that no float holds, which could not be written again."""
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number


DECODER = json.JSONDecoder(parse_constant=_not_json, parse_float=_finite)


def python_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Up to the closing parenthesis. Raises ValueError unless every value is a plain one."""
    parts: list[str] = []
    for piece in _PIECE.finditer(text, at):
        if piece[0] == ")":
            return DECODER.decode(f"{{{''.join(parts).rstrip().removesuffix(',')}}}"), piece.start()
        if piece["key"]:
            parts.append(f'"{piece["key"]}":')
        elif piece[0][0] in "'\"" and len(piece[0]) > 1:
            inside = re.sub(r'\\.|["\n\t]', lambda m: _IN_JSON.get(m[0], m[0]), piece[0][1:-1])
            parts.append(f'"{inside}"')
        else:
            parts.append(_WORDS.get(piece[0], piece[0]))
    raise ValueError("the call does not end")


def xml_arguments(text: str, at: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """A string has no quotes here, so only the function's schema can tell "1" from 1."""
    arguments, properties = {}, schema.get("properties")
    while found := _PARAMETER.match(text, at):
        key, written, at = found[1], found[2], found.end()
        types = json_types(properties.get(key), schema) if isinstance(properties, dict) else set()
        try:
            value = DECODER.decode(_WORDS.get(written.strip(), written))
        except ValueError:
            value = written
        fits = not isinstance(value, str) and (not types or types & _TYPES[type(value)])
        arguments[key] = value if fits or (types and "string" not in types) else written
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
        case {"$ref": str(path)} if depth < 3:
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            return json_types(target, root, 3)
    return set()
