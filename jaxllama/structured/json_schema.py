"""Checks a JSON schema of any draft, and rewrites it in the one form that `json_logic` reads.

That form is draft 2020-12 without whatever constrains nothing, and with these differences:

- `$ref` is an index into the list `$defs`, and `enum` holds only scalars and stands for `const`.
- `conditions` is an `allOf` that `if` and `dependencies` have become.
- `assumed` is a schema that the author meant, but that a validator may ignore: a `format`, or a
  keyword of another draft. A value must fit it, yet cannot be counted on to fail by it.
- `at` is the schema's place in the original, where a later error may need it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxllama.errors import SettingError, error_context
from jaxllama.structured.backend import MAX_DEFINITIONS, MAX_REPEATS, check_level, check_size
from jaxllama.structured.json_classes import class_schema
from jaxllama.structured.json_formats import known_format
from jaxllama.structured.json_numbers import EXACT, check_step
from jaxllama.structured.json_references import Located, References
from jaxllama.structured.json_strings import check_pattern
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief
from jaxllama.utils.text import plain_data

Schema = dict[str, Any] | bool

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The keywords that say nothing of a value of another kind.
OF_KIND = {
    "number": (*_LOWER, *_UPPER, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties", *_DEPENDENCIES),
    ),
}
_COUNTS = tuple(
    end + what for end in ("min", "max") for what in ("Properties", "Items", "Length", "Contains")
)
_ONE_SCHEMA = (
    *("additionalProperties", "unevaluatedProperties", "unevaluatedItems", "propertyNames"),
    *("contains", "not"),
)
_LIST_OF_SCHEMAS = ("anyOf", "allOf", "oneOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_DYNAMIC = ("$dynamicRef", "$recursiveRef")
_NEED_A_PLACE = {"oneOf", "not", "uniqueItems", "minProperties"}

_DRAFT_3 = ("extends", "divisibleBy", "disallow")
_LATEST = 2020
# The first draft of each keyword that draft 4 lacks.
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    "prefixItems": 2020,
}


def as_lark(schema: Any) -> str:
    """The body of a Lark rule for `constraints.from_lark`, from a mapping or a pydantic class."""
    return f"%json {json.dumps(normalized(schema), ensure_ascii=False)}"


def normalized(schema: Any) -> dict[str, Any]:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = class_schema(schema)
    if not isinstance(schema, Mapping):
        raise SettingError(
            f'Give a mapping such as {{"type": "object"}} or a pydantic class, got {brief(schema)}.'
        )
    _check_size(schema)
    schema = plain_data(schema, "#")
    check_size(len(json.dumps(schema, ensure_ascii=False)))
    return _Normalizer(Located(schema, "#")).document()


def keywords(schema: Mapping[str, Any]) -> set[str]:
    """Those of its own that may constrain its value, in any draft."""
    found = schema.keys() & KEYWORDS
    if isinstance(schema.get("required"), bool):  # which constrains the object around it
        found.remove("required")
    if "format" in found and not known_format(schema, 3):  # the draft with the most of them
        found.remove("format")
    return found


def required_names(schema: Mapping[str, Any]) -> set[str]:
    """By the schema's own `required` and `properties`, once `normalized` has checked it."""
    listed = schema.get("required")
    marked = _marked_required(schema.get("properties", {}))
    return {*(listed if isinstance(listed, list | tuple) else ()), *marked}


def _marked_required(properties: Mapping[str, Any]) -> list[str]:
    """As in draft 3."""
    return [n for n, s in properties.items() if isinstance(s, dict) and s.get("required") is True]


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


class _Normalizer:
    """Reads only what the root leads to, so a definition that is not used cannot be at fault."""

    def __init__(self, root: Located) -> None:
        declared = re.search(r"draft[-/]0?(\d{1,4})", str(root.schema.get("$schema")))
        self._draft = int(declared[1]) if declared else _LATEST
        ids = ["id"] if self._draft <= 4 else ["$id"] if declared else ["$id", "id"]
        self._references = References(root, ids)
        self._targets, self._indices = [root], {root.place: 0}

    def document(self) -> dict[str, Any]:
        # The list of targets grows while it is read.
        return {"$ref": 0, "$defs": [self._schema(target, 0) for target in self._targets]}

    def _index(self, target: Located) -> int:
        if target.place not in self._indices:
            self._indices[target.place] = len(self._targets)
            self._targets.append(target)
            check_size(len(self._targets), MAX_DEFINITIONS, "definitions")
        return self._indices[target.place]

    def _schema(self, at: Located, level: int) -> Schema:
        check_cancelled()
        check_level(level)
        if isinstance(at.schema, bool):
            return at.schema
        if not isinstance(at.schema, dict):
            raise SettingError(
                f"{at.place:.120} is {brief(at.schema)}. Make it a schema: a mapping."
            )
        given = self._constraining(at)
        if "format" in given:
            given["format"] = known_format(given, self._draft)
        own = {key: value for key, value in given.items() if self._is_certain(key, given)}
        others = {key: value for key, value in given.items() if key not in own}
        schema = self._rewritten(Located(own, at.place), level + 1)
        if assumed := self._rewritten(Located(others, at.place), level + 1):
            schema["assumed"] = assumed
        if given.get("nullable") is True:  # OpenAPI's
            return {"anyOf": [schema, {"type": "null"}]}
        return False if schema.get("not") in (True, {}) else schema

    def _constraining(self, at: Located) -> dict[str, Any]:
        """The keywords that constrain a value of the schema's types, checked."""
        given = _from_draft_3(at.schema) if self._draft == 3 else at.schema
        kinds = _listed(given.get("type", list(KINDS)))
        kinds = [*kinds, "number"] if "integer" in kinds else kinds
        idle = {key for kind, keys in OF_KIND.items() if kind not in kinds for key in keys}
        for key in given.keys() & _DYNAMIC:
            raise SettingError(f"{key} at {at.place:.120} cannot be enforced. Use $ref.")
        given = {key: value for key, value in given.items() if key in _VALUES and key not in idle}
        for key, value in given.items():
            is_right, wanted = _VALUES[key]
            if not is_right(value):
                shown = f"{value:.60}" if _is_text(value) else brief(value)
                raise SettingError(
                    f"{key}: {shown} at {at.place:.120} will not do. Make it {wanted}."
                )
        return given

    def _is_certain(self, key: str, given: dict[str, Any]) -> bool:
        """Whether every validator of the schema's draft applies the keyword."""
        if "$ref" in given and self._draft <= 7:
            return key == "$ref"
        if key == "dependencies":
            return self._draft <= 7
        return key not in ("format", "discriminator") and _SINCE.get(key, 0) <= self._draft

    def _rewritten(self, at: Located, level: int) -> dict[str, Any]:
        """The keywords keep their order, which gives that of the properties."""
        schema: dict[str, Any] = {}
        for given in at.schema:
            for key, value in self._keyword(at, given, level):
                if key in ("allOf", "conditions", "required"):
                    schema[key] = [*schema.get(key, ()), *value]
                elif key in schema:
                    schema["allOf"] = [*schema.get("allOf", ()), {key: value}]
                else:
                    schema[key] = value
        return schema | {"at": f"{at.place:.120}"} if _NEED_A_PLACE & schema.keys() else schema

    def _keyword(self, owner: Located, key: str, level: int) -> Iterator[tuple[str, Any]]:
        """What one keyword becomes. Those that only qualify another become nothing."""
        given, at = owner.schema, owner.child(key)
        value = at.schema

        def each() -> list[Schema]:
            return [self._schema(child, level) for child in at.children()]

        def beside(name: str) -> Schema:
            return self._schema(owner.child(name), level) if name in given else True

        if key == "$ref":
            yield key, self._index(self._references.target(owner))
        elif key in ("const", "enum"):
            _check_exact(value, at.place, level)
            yield from _among(value if key == "enum" else [value]).items()
        elif key == "items" and isinstance(value, list):
            yield "prefixItems", each()
            if "additionalItems" in given:
                yield "items", beside("additionalItems")
        elif key in (*_ONE_SCHEMA, "items"):
            yield key, self._schema(at, level)
        elif key in _LIST_OF_SCHEMAS:
            yield key, each()
        elif key in _SCHEMAS_BY_NAME:
            for pattern in value if key == "patternProperties" else ():
                _check_at(at.place, check_pattern, pattern)
            yield key, dict(zip(value, each(), strict=True))
            if key == "properties" and (marked := _marked_required(value)):
                yield "required", marked
        elif key == "if" and given.keys() & {"then", "else"}:
            test = {"$ref": self._index(at)}
            cases = [[test, beside("then")], [{"not": test}, beside("else")]]
            yield "conditions", [{"anyOf": [{"allOf": case} for case in cases]}]
        elif key in _DEPENDENCIES:
            yield "conditions", [self._dependency(name, at.child(name), level) for name in value]
        elif key == "discriminator" and isinstance(value, dict):
            # pydantic needs the tag to choose a class, even if each has a default for it.
            if _is_text(name := value.get("propertyName")):
                yield "required", [name]
        elif key == "pattern":
            _check_at(at.place, check_pattern, value)
            yield key, value
        elif key in _COUNTS:
            if key.startswith("min"):
                check_size(value, MAX_REPEATS, f"for {key}")
            yield key, min(int(value), MAX_REPEATS)
        elif key in OF_KIND["number"] and _is_number(value):
            # Schemas often give the range of a 64-bit integer, which leaves all that is exact.
            if not ((key in _LOWER and value < 0) or (key in _UPPER and value > 0)):
                _check_exact(value, at.place, level)
            if key == "multipleOf":
                _check_at(at.place, check_step, value)
            exclusive = f"exclusive{key.title()}"  # a flag, up to draft 4
            yield exclusive if given.get(exclusive) is True else key, value
        elif (
            key == "type"
            or (key in ("uniqueItems", "format") and value)
            or (key == "required" and isinstance(value, list))
        ):
            yield key, value

    def _dependency(self, name: str, at: Located, level: int) -> Schema:
        is_names = isinstance(at.schema, str | list)
        if is_names and not _are_names(_listed(at.schema)):
            raise SettingError(f"{at.place:.120} is {brief(at.schema)}. Make it a list of names.")
        needed = {"required": _listed(at.schema)} if is_names else self._schema(at, level)
        present = {"type": "object", "required": [name], "allOf": [needed]}
        return {"anyOf": [{"properties": {name: False}}, present]}


def _from_draft_3(given: dict[str, Any]) -> dict[str, Any]:
    """With the keywords that draft 4 renamed, and without schemas among the types."""

    def any_of(kinds: Any) -> dict[str, Any]:
        listed = _listed(kinds)
        return {"anyOf": [{} if k == "any" else {"type": k} if _is_text(k) else k for k in listed]}

    schema = {key: value for key, value in given.items() if key not in _DRAFT_3}
    parts = [*_listed(given.get("extends", [])), *_listed(given.get("allOf", []))]
    if not _are_kinds(given.get("type", [])):
        parts.append(any_of(schema.pop("type")))
    if "disallow" in given:
        parts.append({"not": any_of(given["disallow"])})
    if "divisibleBy" in given:
        schema["multipleOf"] = given["divisibleBy"]
    return schema | {"allOf": parts} if parts else schema


def _among(values: list[Any]) -> dict[str, Any]:
    scalars = {"enum": [value for value in values if not isinstance(value, list | dict)]}
    exact = [_exactly(value) for value in values if isinstance(value, list | dict)]
    return {"anyOf": [scalars, *exact]} if exact else scalars


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items, size = [_among([item]) for item in value], len(value)
        return {"type": "array", "prefixItems": items, "minItems": size, "maxItems": size}
    named = {name: _among([item]) for name, item in value.items()}
    closed = {"required": list(named), "additionalProperties": False}
    return {"type": "object", "properties": named, **closed}


def _check_exact(value: Any, place: str, level: int) -> None:
    if isinstance(value, dict | list):
        check_level(level - 1)
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item, place, level + 1)
    elif isinstance(value, int | float) and abs(value) > EXACT:
        raise SettingError(
            f"{place:.120} has {brief(value)}, and numbers past 2**53 are rounded. Use a string."
        )


def _check_at(place: str, check: Callable[[Any], None], value: Any) -> None:
    with error_context(f"{place:.120}"):
        check(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_kinds(value: Any) -> bool:
    return all(kind in KINDS for kind in _listed(value))


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


# Each keyword that can be enforced: a test of its value, and what that must be.
_VALUES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(
        (
            *(*_ONE_SCHEMA, "items", "additionalItems", "if", "then", "else"),
            *("const", "format", "nullable", "discriminator"),
        ),
        (lambda value: True, "a value"),
    ),
    **dict.fromkeys((*_LIST_OF_SCHEMAS, "enum"), (lambda value: isinstance(value, list), "a list")),
    **dict.fromkeys(
        (*_SCHEMAS_BY_NAME, *_DEPENDENCIES), (lambda value: isinstance(value, dict), "a mapping")
    ),
    **dict.fromkeys(("$ref", "pattern"), (_is_text, "a string")),
    "type": (_are_kinds, f"one or more of {', '.join(KINDS)}"),
    "required": (lambda value: isinstance(value, bool) or _are_names(value), "a list of names"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    **dict.fromkeys(("minimum", "maximum"), (_is_number, "a number")),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"), (lambda n: isinstance(n, int | float), "a number")
    ),
    **dict.fromkeys(_COUNTS, (lambda n: _is_number(n) and n >= 0 and n % 1 == 0, "a count")),
}
# Any other keyword is an annotation or unknown, and so constrains nothing.
KEYWORDS = frozenset((*_VALUES, *_DYNAMIC, *_DRAFT_3))
