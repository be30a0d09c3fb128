"""Multiplies out a schema's `$ref`, `allOf`, `anyOf`, `oneOf` and `enum`."""

import itertools
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.structured.lark_writer import LarkWriter

Schema = dict[str, Any] | bool
KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
_OPENED = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const", "properties")
_MOST_COMPARED_LEVELS = 4  # of required properties, in which a oneOf's options must differ


class Branch:
    """Schemas that a value must all fit. Of an `enum` or a `const`, only "scalars" is left."""

    def __init__(self, parts: Iterable[dict[str, Any]]) -> None:
        self.parts = list({id(part): part for part in parts}.values())

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.every(keyword))))

    def counts(self, least: str, most: str) -> tuple[int, int | None]:
        return max(self.every(least), default=0), min(self.every(most), default=None)

    @property
    def kinds(self) -> list[str]:
        """It has "integer" only without "number"."""
        kinds = set(KINDS)
        for given in self.every("type"):
            own = {given} if isinstance(given, str) else set(given)
            kinds &= own | ({"integer"} if "number" in own else set())
        return [k for k in KINDS if k in kinds and not (k == "integer" and "number" in kinds)]

    def values(self, kind: str) -> list[Any] | None:
        """Those of that kind which every `enum` has, if there is one."""
        lists = [[v for v in own if _is_a(v, kind)] for own in self.every("scalars")]
        shared = set(lists[0]).intersection(*lists[1:]) if lists else ()
        return [value for value in dict.fromkeys(lists[0]) if value in shared] if lists else None


class Branching:
    def __init__(self, root: Schema, writer: LarkWriter) -> None:
        self._root, self._writer = root, writer
        # Schemas are told apart by identity, so those that are made here are made once.
        self._listed: dict[tuple[int, str], list[Schema]] = {}
        self._compared: set[int] = set()

    def branches(self, schemas: Sequence[Schema]) -> Iterator[Branch]:
        """A value fits all the schemas if it fits one of these."""
        for parts, choices in self._expanded(schemas):
            for owner in choices:
                self._check_apart(owner)
            yield Branch(parts)

    def _expanded(self, schemas: Sequence[Schema]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each branch's parts, in the order of their properties, and the oneOfs that led to it."""
        # What is still to do: a schema, its keyword if it has been opened, and the $refs above it.
        first: list[Any] = [(schema, None, ()) for schema in reversed(schemas)]
        begun: list[tuple[list[Any], list[Any], list[Any]]] = [(first, [], [])]
        while begun:
            todo, parts, choices = begun.pop()
            while todo:
                self._writer.spend()
                schema, key, above = todo.pop()
                if schema is False or (key == "$ref" and id(schema) in above):
                    break
                if schema is True:
                    continue
                if key is None:
                    keys = [*schema, *([] if "properties" in schema else ["properties"])]
                    todo += [(schema, key, above) for key in reversed(keys) if key in _OPENED]
                elif key == "properties":
                    self._writer.spend(len(schema.get("scalars", ())))
                    parts.append(schema)
                elif key == "$ref":
                    todo.append((self._target(schema[key]), None, (*above, id(schema))))
                elif key == "allOf":
                    todo += [(part, None, above) for part in reversed(schema[key])]
                else:
                    options = self._options(schema, key)
                    choices = [*choices, schema] if key == "oneOf" else choices
                    self._writer.spend(len(options) * (len(todo) + len(parts)))
                    begun += [([*todo, (o, None, above)], [*parts], choices) for o in options[::-1]]
                    break
            else:
                yield parts, choices

    def _target(self, reference: str) -> Schema:
        found: Any = self._root
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
        return found

    def _options(self, schema: dict[str, Any], key: str) -> list[Schema]:
        if key in ("anyOf", "oneOf"):
            return schema[key]
        if (id(schema), key) not in self._listed:
            values = [schema[key]] if key == "const" else schema[key]
            scalars = [value for value in values if not isinstance(value, list | dict)]
            exact = [_exactly(value) for value in values if isinstance(value, list | dict)]
            self._listed[id(schema), key] = [{"scalars": scalars}] * bool(scalars) + exact
        return self._listed[id(schema), key]

    def _check_apart(self, owner: dict[str, Any]) -> None:
        """A oneOf is then an anyOf."""
        if id(owner) in self._compared:
            return
        self._compared.add(id(owner))
        options = owner["oneOf"]
        beside = {key: x for key, x in owner.items() if key in ("type", "properties", "required")}
        constants = [o.get("const") for o in options if isinstance(o, dict)]
        if len({c for c in constants if isinstance(c, str | int | float)}) == len(options):
            return
        for pair in itertools.combinations(options, 2):
            if self._may_fit([beside, *pair], 0):
                raise SettingError(
                    "It cannot be enforced (the options of a oneOf may overlap: use anyOf). Mend "
                    "or simplify it."
                )

    def _may_fit(self, schemas: Sequence[Schema], level: int) -> bool:
        """False only where surely no value fits."""

        def may_be_object(branch: Branch) -> bool:
            named = branch.every("properties")
            return level == _MOST_COMPARED_LEVELS or all(
                self._may_fit([own[name] for own in named if name in own], level + 1)
                for name in branch.names("required")
            )

        return any(
            branch.values(kind) != [] and (kind != "object" or may_be_object(branch))
            for branch in (Branch(parts) for parts, _ in self._expanded(schemas))
            for kind in branch.kinds
        )


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    named = {name: {"const": item} for name, item in value.items()}
    closed = {"required": list(named), "additionalProperties": False}
    return {"type": "object", "properties": named, **closed}


def _is_a(value: Any, kind: str) -> bool:
    if isinstance(value, bool | str) or value is None:
        return kind == {bool: "boolean", str: "string"}.get(type(value), "null")
    return kind == "number" or (kind == "integer" and value % 1 == 0)
