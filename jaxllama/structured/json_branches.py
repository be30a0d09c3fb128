"""A branch: one plain alternative of a schema, for values of one kind, with no logic left in it."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxllama.structured.json_schema import KINDS, Schema
from jaxllama.structured.json_strings import is_found

CONSTANTS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_OF_VALUES = {"properties", "patternProperties", "additionalProperties"}


class Branch:
    """Schemas whose own keywords a value of one kind must all fit.

    Besides the standard's keywords, a part may have `excluded`: a `pattern` or an `enum` that a
    string must not fit, or the type "integer". One with `option` only says which
    option of a `oneOf` the branch has taken.
    """

    def __init__(self, parts: Sequence[dict[str, Any]], kind: str) -> None:
        self.parts, self.kind = parts, kind

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.every(keyword))))

    def place(self, keyword: str) -> str | None:
        """Where the author wrote the keyword, or None if it only serves to violate a schema."""
        return next((part["at"] for part in self.parts if {keyword, "at"} <= part.keys()), None)

    def counts(self) -> tuple[int, int | None]:
        """The least and the most characters, items or properties."""
        least, most = (self.every(end + COUNTED[self.kind]) for end in ("min", "max"))
        return max(least, default=0), min(most, default=None)

    def values(self) -> list[Any] | None:
        """Those that every `enum` has, or None if they are not listed."""
        lists = [[v for v in own if _is_a(v, self.kind)] for own in self.every("enum")]
        if not lists:
            return CONSTANTS.get(self.kind)
        shared = set(lists[0]).intersection(*lists[1:])
        return [value for value in dict.fromkeys(lists[0]) if value in shared]

    def of_item(self, index: int) -> list[Schema]:
        lists = [(part.get("prefixItems", []), part.get("items", True)) for part in self.parts]
        return [own[index] if index < len(own) else rest for own, rest in lists]

    def of_property(self, name: str, surely: bool = False) -> list[Schema]:
        """The schemas that may apply to its value, or only those that do for every validator."""
        schemas = []
        for part in (part for part in self.parts if not _OF_VALUES.isdisjoint(part)):
            by_name, by_pattern = part.get("properties", {}), part.get("patternProperties", {})
            schemas += [by_name[name]] if name in by_name else []
            schemas += [s for p, s in by_pattern.items() if is_found(p, name, not surely)]
            if name not in by_name and not any(is_found(p, name, surely) for p in by_pattern):
                schemas.append(part.get("additionalProperties", True))
        return schemas


def by_kind(parts: Sequence[dict[str, Any]]) -> list[Branch]:
    """A branch for each JSON type that every part allows. "number" stands for "integer" too."""
    kinds = set(KINDS)
    for given in (part["type"] for part in parts if "type" in part):
        own = {given} if isinstance(given, str) else set(given)
        kinds &= own | ({"integer"} if "number" in own else set())
    kinds -= {"integer"} if "number" in kinds else set()
    return [Branch(parts, kind) for kind in KINDS if kind in kinds]


def _is_a(value: Any, kind: str) -> bool:
    if isinstance(value, bool | str) or value is None:
        return kind == {bool: "boolean", str: "string"}.get(type(value), "null")
    return kind == "number" or (kind == "integer" and value % 1 == 0)
