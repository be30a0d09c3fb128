"""Reads a call's arguments as they are generated: JSON, Python's `a=1`, or `<parameter=a>`.

Each reader raises ValueError if there are none. Meanwhile it gives `send` the pieces of their JSON,
from after its opening brace up to, but never with, its closing one.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxllama.chat.cursor import Cursor, Reading
from jaxllama.chat.messages import STRICT_JSON
from jaxllama.chat.tool_formats import PARAMETER, PARAMETER_END, to_json

Send = Callable[[str], None]

# Outside its strings: a bracket, a quote, or what cannot be JSON.
_IN_JSON = re.compile(r"[^\s\d,:.+eEtrufalsn-]")
_IN_JSON_STRING = re.compile(r'["\\\n]')
_IN_PYTHON_VALUE = re.compile(r"""['"()\[\]{},]""")
_IN_PYTHON_STRING = re.compile(r"""['"\\]""")
_PAST_SCALAR = re.compile(r"[^\w.+-]")
_PAST_KEY = re.compile(r"[^\w.-]")
_PAST_XML_KEY = re.compile(r"[>\n]")
_ANY = re.compile(".", re.DOTALL)
_XML_ENDS = (f"\n{PARAMETER_END}", PARAMETER_END)

_STRING = "|".join(rf"{q}(?:\\.|[^\\])*?{q}" for q in ('"""', "'" * 3, '"', "'"))
_PYTHON_TOKEN = re.compile(rf"{_STRING}|\w+|.", re.DOTALL)
_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}
# What Python refuses in a string, or takes only with a warning.
_BAD_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\|\n""")
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def json_value(cursor: Cursor) -> Reading[Any]:
    start = cursor.at
    if (yield from cursor.takes("{")) or (yield from cursor.takes("[")):
        yield from _to_closing_bracket(cursor)
        cursor.at += 1
    elif (yield from cursor.takes('"')):
        yield from _past_string(cursor, '"', _IN_JSON_STRING)
    else:
        yield from cursor.to(_PAST_SCALAR)
    return STRICT_JSON.decode(cursor.since(start))


def json_arguments(cursor: Cursor, send: Send) -> Reading[dict[str, Any]]:
    start = cursor.at
    yield from cursor.expect("{")
    yield from cursor.echoing(_to_closing_bracket(cursor), send)
    cursor.at += 1
    arguments: dict[str, Any] = STRICT_JSON.decode(cursor.since(start))
    return arguments


def _to_closing_bracket(cursor: Cursor) -> Reading[None]:
    """Only finds where the JSON would end. Whether it is valid is for the decoder to say."""
    depth = 0
    while (mark := (yield from cursor.to(_IN_JSON))) not in ("}", "]") or depth:
        if mark not in ("{", "[", "}", "]", '"'):
            raise ValueError("no JSON")
        cursor.at += 1
        depth += (mark in "{[") - (mark in "}]")
        if mark == '"':
            yield from _past_string(cursor, mark, _IN_JSON_STRING)


def _past_string(cursor: Cursor, quote: str, marks: re.Pattern[str]) -> Reading[None]:
    while (mark := (yield from cursor.to(marks))) not in ("", "\n"):
        if (yield from cursor.takes(quote)):
            return
        cursor.at += 1
        if mark == "\\" and (yield from cursor.to(_ANY)):
            cursor.at += 1
    raise ValueError("the string does not end")


def python_arguments(cursor: Cursor, send: Send) -> Reading[dict[str, Any]]:
    """Up to the closing parenthesis. Every value must be a plain one."""
    arguments: dict[str, Any] = {}
    while (yield from cursor.skip_space()) != ")":
        if not (key := (yield from cursor.up_to(_PAST_KEY))):
            raise ValueError("no keyword")
        yield from cursor.expect("=")
        start = cursor.at
        yield from _past_python_value(cursor)
        value = _literal(cursor.since(start))
        send(_before_value(arguments, key) + to_json(value))
        arguments[key] = value
        yield from cursor.takes(",")
    return arguments


def _before_value(earlier: Mapping[str, Any], key: str) -> str:
    return f"{', ' if earlier else ''}{to_json(key)}: "


def _past_python_value(cursor: Cursor) -> Reading[None]:
    depth = 0
    while (mark := (yield from cursor.to(_IN_PYTHON_VALUE))) not in (",", ")") or depth:
        depth += (mark in ("(", "[", "{")) - (mark in (")", "]", "}"))
        if not mark or depth < 0:
            raise ValueError("the call does not end")
        if mark in "'\"":
            quote = mark * 3 if (yield from cursor.sees(mark * 3)) else mark
            cursor.at += len(quote)
            yield from _past_string(cursor, quote, _IN_PYTHON_STRING)
        else:
            cursor.at += 1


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


def xml_arguments(cursor: Cursor, send: Send, schema: Mapping[str, Any]) -> Reading[dict[str, Any]]:
    """A string has no quotes here, so only the function's schema can tell "1" from 1."""
    arguments: dict[str, Any] = {}
    properties = schema.get("properties")
    while (yield from cursor.skip_space()) and (yield from cursor.takes(PARAMETER)):
        key = yield from cursor.up_to(_PAST_XML_KEY)
        if not (key and (yield from cursor.takes(">"))):
            raise ValueError("no key")
        yield from cursor.takes("\n")
        types = json_types(properties.get(key), schema) if isinstance(properties, dict) else set()
        send(_before_value(arguments, key))
        if types == {"string"}:
            send('"')
            start = cursor.at
            yield from cursor.echoing(cursor.to_any(_XML_ENDS), lambda s: send(to_json(s)[1:-1]))
            arguments[key] = cursor.since(start)
            yield from cursor.expect(PARAMETER_END)
            send('"')
        else:
            arguments[key] = yield from _xml_value(cursor, types)
            send(to_json(arguments[key]))
    return arguments


def _xml_value(cursor: Cursor, types: set[str]) -> Reading[Any]:
    start, is_no_string = cursor.at, bool(types) and "string" not in types
    if is_no_string and (yield from cursor.to(_ANY)) in ("[", "{"):
        with contextlib.suppress(ValueError):  # JSON, whose strings may hold the closing tag
            value = yield from json_value(cursor)
            yield from cursor.to_any(_XML_ENDS)
            yield from cursor.expect(PARAMETER_END)
            return value
        cursor.at = start
    yield from cursor.to_any(_XML_ENDS)
    written = cursor.since(start)
    yield from cursor.expect(PARAMETER_END)
    with contextlib.suppress(ValueError):
        is_word = written.strip() in _IN_PYTHON.values()
        value = _literal(written) if is_no_string or is_word else STRICT_JSON.decode(written)
        fits = not isinstance(value, str) and (not types or types & _TYPES[type(value)])
        if is_no_string or fits:
            return value
    return written


def json_types(schema: Any, root: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The types that a schema allows, or none if it does not say."""
    match schema:
        case {"nullable": True, **rest}:
            types = json_types(rest, root, depth)
            return types and types | {"null"}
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
