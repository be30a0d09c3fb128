"""Reads arguments that are no JSON object: Python's `a=1`, and Qwen3-Coder's `<parameter=a>`."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxllama.chat.notations import PARAMETER, PARAMETER_END

_STRING = "|".join(rf"{q}(?:\\.|[^\\])*?{q}" for q in ('"""', "'" * 3, '"', "'"))
_PIECE = re.compile(rf"{_STRING}|\w+|.", re.DOTALL)
_KEY = re.compile(r"\s*([\w.-]+)\s*=")
_END = re.compile(r"\s*(?=\))")
_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}
# What Python refuses in a string, or takes only with a warning.
_ODD = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\|\n""")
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
    for piece in _PIECE.finditer(text, at):
        if depth == 0 and piece[0] in (",", ")"):
            return piece.start()
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
    raise ValueError("the call does not end")


def _literal(written: str) -> Any:
    """A value in JSON, in Python or in a mix of the two. No code is run."""
    with contextlib.suppress(ValueError):
        return DECODER.decode(written)

    def in_python(piece: re.Match[str]) -> str:
        if piece[0][0] not in "'\"":
            return _IN_PYTHON.get(piece[0], piece[0])
        return _ODD.sub(lambda odd: odd[1] or repr(odd[0])[1:-1], piece[0])

    try:
        value = ast.literal_eval(_PIECE.sub(in_python, written.strip()))
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as e:
        raise ValueError("no plain value") from e


def xml_arguments(text: str, at: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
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
                    end = DECODER.raw_decode(text, found.start(2))[1]
                    at = text.index(PARAMETER_END, end) + len(PARAMETER_END)
                    written = text[found.start(2) : end]
            is_word = written.strip() in _IN_PYTHON.values()
            value = _literal(written) if is_no_string or is_word else DECODER.decode(written)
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
