"""Checks a JSON schema, so that every keyword in it is one that `schema_grammar` enforces."""

import json
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.structured.backend import (
    MAX_DEFINITIONS,
    MAX_REPEATS,
    check_level,
    check_regex,
    check_size,
)
from jaxllama.structured.json_numbers import EXACT
from jaxllama.structured.json_strings import FORMATS
from jaxllama.utils.checks import brief
from jaxllama.utils.text import plain_data

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
# These say nothing of which values are valid.
ANNOTATIONS = (
    *("title", "description", "default", "examples", "example", "deprecated", "discriminator"),
    *("readOnly", "writeOnly", "$comment", "$schema"),
)
_ONE_SCHEMA = ("items", "additionalProperties")
_LIST_OF_SCHEMAS = ("anyOf", "allOf", "oneOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = ("minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength")


def as_lark(schema: Any) -> str:
    """The body of a Lark rule for `constraints.from_lark`, from a mapping or a pydantic class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as e:  # pydantic's own, for a field that JSON cannot hold
            cause = str(e).partition("\n")[0]
            raise SettingError(f"The class has no JSON schema ({cause}). Change it.") from None
    if not isinstance(schema, Mapping):
        raise SettingError(
            f'Give a mapping such as {{"type": "object"}} or a pydantic class, got {brief(schema)}.'
        )
    _check_size(schema)
    schema = plain_data(schema, "#")
    check_size(len(json.dumps(schema, ensure_ascii=False)))
    schema.pop("$id", None)
    checker = _Checker()
    checked = checker.checked(schema, "#", 0)
    for reference in sorted(checker.references - checker.places):
        raise SettingError(f"$ref {brief(reference)} leads to no schema. Define it under $defs.")
    check_size(len(checker.references | {"#"}), MAX_DEFINITIONS, "definitions")
    return f"%json {json.dumps(checked, ensure_ascii=False)}"


def _check_size(schema: Any) -> None:
    """Comes before copying, and stops at the limit even if the schema is huge or holds itself."""
    size, todo = 0, [schema]
    while todo:
        value = todo.pop()
        if isinstance(value, str | Mapping | list | tuple):
            size += len(value)
            check_size(size)
        if isinstance(value, Mapping | list | tuple):
            todo += [*value, *value.values()] if isinstance(value, Mapping) else value


class _Checker:
    def __init__(self) -> None:
        self.places: set[str] = set()  # the JSON pointer of each subschema
        self.references: set[str] = set()

    def checked(self, schema: Any, place: str, level: int) -> Any:
        """The schema without its annotations."""
        check_level(level)
        if isinstance(schema, dict):
            kept = (key for key in schema if key not in ANNOTATIONS)
            schema = {key: self._value(key, schema[key], place, level + 1) for key in kept}
            if schema.get("minProperties", 0) > len(set(schema.get("required", ()))) + 1:
                raise SettingError(
                    f"minProperties at {place:.120} cannot be enforced, because a key could be "
                    "repeated. List the keys under required."
                )
            for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
                check_regex(pattern)
        elif not isinstance(schema, bool):
            raise SettingError(f"{place:.120} is {brief(schema)}. Make it a schema: a mapping.")
        self.places.add(place)
        return schema

    def _value(self, key: str, value: Any, owner: str, level: int) -> Any:
        """The value of one keyword, of the schema at `owner`."""
        if key not in _KEYWORDS:
            raise SettingError(
                f"The keyword {brief(key)} at {owner:.120} cannot be enforced. Leave it out."
            )
        place, (is_right, wanted) = f"{owner}/{key}", _KEYWORDS[key]
        if not is_right(value):
            shown = f"{value:.60}" if _is_text(value) else brief(value)
            raise SettingError(f"{key}: {shown} at {owner:.120} will not do. Make it {wanted}.")
        if key in _ONE_SCHEMA:
            return self.checked(value, place, level)
        if key in _LIST_OF_SCHEMAS:
            return [self.checked(item, f"{place}/{i}", level) for i, item in enumerate(value)]
        if key in _SCHEMAS_BY_NAME:
            steps = {name: name.replace("~", "~0").replace("/", "~1") for name in value}
            return {k: self.checked(v, f"{place}/{steps[k]}", level) for k, v in value.items()}
        if key == "$ref":
            self.references.add(urllib.parse.unquote(value))
        if key in _COUNTS:
            if key.startswith("min"):
                check_size(value, MAX_REPEATS, f"for {key}")
            return min(int(value), MAX_REPEATS)
        # Schemas often give the range of a 64-bit integer, which leaves all that is exact.
        if not ((key in _LOWER and value < 0) or (key in _UPPER and value > 0)):
            _check_exact(value, place)
        return value


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_kinds(value: Any) -> bool:
    return all(kind in KINDS for kind in (value if isinstance(value, list) else [value]))


# Each keyword that can be enforced: a test of its value, and what that must be.
_KEYWORDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys((*_ONE_SCHEMA, "const"), (lambda value: True, "a value")),
    **dict.fromkeys((*_LIST_OF_SCHEMAS, "enum"), (lambda value: isinstance(value, list), "a list")),
    **dict.fromkeys(_SCHEMAS_BY_NAME, (lambda value: isinstance(value, dict), "a mapping")),
    "$ref": (
        lambda value: _is_text(value) and value.startswith("#"),
        "a path inside the schema, such as #/$defs/a, since nothing is fetched",
    ),
    "type": (_are_kinds, f"one or more of {', '.join(KINDS)}"),
    "required": (
        lambda value: isinstance(value, list) and all(map(_is_text, value)),
        "a list of names",
    ),
    "pattern": (_is_text, "a string"),
    "format": (lambda value: _is_text(value) and value in FORMATS, f"one of {', '.join(FORMATS)}"),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    **dict.fromkeys((*_LOWER, *_UPPER), (_is_number, "a number")),
    **dict.fromkeys(_COUNTS, (lambda n: _is_number(n) and n >= 0 and n % 1 == 0, "a count")),
}


def _check_exact(value: Any, place: str) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item, place)
    elif isinstance(value, int | float) and abs(value) > EXACT:
        raise SettingError(
            f"{place:.120} has {brief(value)}, and numbers past 2**53 are rounded. Use a string."
        )
