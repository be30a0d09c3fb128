"""Multiplies a normalized schema's logic, such as `allOf` and `oneOf`, out into branches.

The branches may leave out values that fit, but never add one that does not. So to avoid a schema,
as for `not` and for the other options of a `oneOf`, a branch takes a sure way to violate it.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxllama.structured import json_numbers
from jaxllama.structured.json_branches import CONSTANTS, COUNTED, Branch, by_kind
from jaxllama.structured.json_schema import KINDS, Schema
from jaxllama.structured.lark_writer import LarkWriter

_OF_KIND = {kind: {"type": kind} for kind in KINDS}
_MAX_COMPARED_LEVELS = 4  # of properties and items, in which two schemas are seen to differ
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: bound for bound, opposite in _OPPOSITES.items()}
# The order of the work. The more is known of a branch, the fewer alternatives each step adds.
_RANKS = {"not": 1, "anyOf": 2, "oneOf": 2, "unevaluated": 3, "rival": 4}
_LOGIC = {"$ref", "allOf", "anyOf", "oneOf", "not", "conditions", "assumed", "at"}
_ASSUMED, _LAST = 2**30, 2**31  # positions after every keyword


class Expansion(NamedTuple):
    branches: list[Branch]
    # What has narrowed them, and so is the likely cause where no value is left.
    nots: list[str]  # the place of each
    options: list[str]  # the place of each option of a `oneOf` that had to avoid another


class _Step(NamedTuple):
    """A keyword of a schema that is still to be applied, or the whole schema if it is None."""

    rank: int
    position: tuple[int, ...]  # which orders the parts, and so the properties, as they are written
    keyword: str | None
    schema: Any
    above: tuple[Schema, ...]  # the schemas that led here, to notice a cycle


_Parts = list[tuple[tuple[int, ...], dict[str, Any]]]  # each with its position


class Expander:
    """Schemas are told apart by identity, so that one which holds itself has finitely many."""

    def __init__(self, root: dict[str, Any], writer: LarkWriter) -> None:
        self._definitions, self._writer = root.get("$defs", []), writer
        self._cache: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._negations: set[int] = set()
        self._serial, self._level = itertools.count(), 0

    def distinct(self, schemas: Iterable[Schema]) -> list[Schema]:
        """Without repeats or those that allow anything, and with a bare `$ref` followed."""
        followed = (
            self._definitions[s["$ref"]] if isinstance(s, dict) and s.keys() == {"$ref"} else s
            for s in schemas
        )
        return list({id(s): s for s in followed if s not in (True, {})}.values())

    def negated(self, *schemas: Schema) -> Schema:
        """For a value that violates one of them."""
        found = self._cached("not", schemas, lambda: {"not": {"allOf": list(schemas)}})
        self._negations.add(id(found))
        return found

    def expanded(self, schemas: Sequence[Schema]) -> Expansion:
        """A value fits all the schemas if it fits one of the branches."""
        distinct = self.distinct(schemas)

        def expand() -> Expansion:
            found = Expansion([], [], [])
            for parts in self._parts(distinct, found):
                found.branches.extend(by_kind(parts))
            is_authors = self._negations.isdisjoint(map(id, distinct))
            return found if is_authors else Expansion(found.branches, [], [])

        return self._cached("branches", distinct, expand)

    def _cached(self, what: Any, schemas: Sequence[Schema], make: Callable[[], Any]) -> Any:
        if (key := (what, *map(id, schemas))) not in self._cache:
            self._cache[key] = schemas, make()  # which keeps their ids from being used again
        return self._cache[key][1]

    def _parts(
        self, schemas: Sequence[Schema], found: Expansion | None
    ) -> Iterator[list[dict[str, Any]]]:
        """Each branch's parts. It notes in `found` what narrows them. Without that they are
        instead wide, and lose no value."""
        first = [_Step(0, (i,), None, schema, ()) for i, schema in enumerate(schemas)]
        begun: list[tuple[list[_Step], _Parts]] = [(first, [])]
        while begun:
            steps, parts = begun.pop()
            branches = None  # of the parts so far, once a step needs them
            while steps:
                self._writer.spend()
                step = heapq.heappop(steps)
                if step.keyword is None:
                    if step.schema is False or id(step.schema) in map(id, step.above):
                        break
                    if step.schema is not True:
                        if not _LOGIC.issuperset(step.schema):
                            parts.append((step.position, step.schema))
                        for inner in self._opened(step, is_wide=found is None):
                            heapq.heappush(steps, inner)
                    continue
                if found is not None and branches is None:
                    branches = [b for b in by_kind(_in_order(parts)) if self._may_fit(b)]
                    if not branches:
                        break
                if (choices := self._choices(step, parts, branches)) is None:
                    continue
                if found is not None and step.keyword == "rival":
                    found.options.append(step.schema["option"])
                elif found is not None and step.keyword == "not" and "at" in step.schema:
                    found.nots.append(step.schema["at"])
                self._writer.spend(len(choices) * (len(steps) + len(parts)))
                begun += [(sorted([*steps, *own]), [*parts]) for own in reversed(choices)]
                break
            else:
                yield _in_order(parts)

    def _opened(self, step: _Step, is_wide: bool) -> Iterator[_Step]:
        """The steps for the keywords that apply other schemas to the same value."""
        schema, above = step.schema, (*step.above, step.schema)
        self._writer.spend(len(schema.get("enum", ())) + len(above) // 4)
        for i, (key, value) in enumerate(schema.items()):
            position = (*step.position, i)
            if is_wide and key not in ("$ref", "allOf", "anyOf", "oneOf"):
                continue
            if key == "$ref":
                yield _Step(0, position, None, self._definitions[value], above)
            elif key == "assumed":
                yield _Step(0, (*step.position, _ASSUMED), None, value, above)
            elif key in ("allOf", "conditions"):
                yield from (_Step(0, (*position, j), None, s, above) for j, s in enumerate(value))
            elif key in _RANKS:
                yield _Step(_RANKS[key], position, key, schema, above)
        if not is_wide and schema.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            position = (*step.position, _LAST)
            yield _Step(_RANKS["unevaluated"], position, "unevaluated", schema, above)

    def _choices(
        self, step: _Step, parts: _Parts, branches: list[Branch] | None
    ) -> list[list[_Step]] | None:
        """The steps that replace this one in each alternative, or None if it changes nothing."""
        _, position, key, schema, above = step
        if key == "unevaluated":
            # What a validator may ignore evaluates nothing.
            n = len(position) - 1
            inside = [own for at, own in parts if at[:n] == position[:n] and _ASSUMED not in at[n:]]
            return [[_Step(0, position, None, _unevaluated(schema, inside), above)]]
        if key in ("anyOf", "oneOf"):
            options = schema[key]
            choices = [[_Step(0, position, None, option, above)] for option in options]
            if key == "oneOf" and branches and not self._are_told_apart(options):
                for i, steps in enumerate(choices):
                    self._writer.spend(len(options))
                    mark = {"option": f"{schema['at']}/oneOf/{i}"}
                    steps.append(_Step(0, (*position, _LAST), None, mark, above))
                    steps += [
                        _Step(_RANKS["rival"], (*position, j), "rival", mark | {"not": o}, above)
                        for j, o in enumerate(options)
                        if j != i
                    ]
            return choices
        avoided, branches = schema["not"], branches or []
        overlapping = [branch for branch in branches if self._may_overlap(branch, avoided)]
        if not overlapping:
            return None
        ways: list[Schema] = [_OF_KIND[b.kind] for b in branches if b not in overlapping]
        for branch in overlapping:
            own = self._violations(branch, avoided)
            ways += [{"allOf": [_OF_KIND[branch.kind], way]} for way in own]
        # These come last, and are no part of what `unevaluatedProperties` sees.
        return [[_Step(0, (_LAST, next(self._serial)), None, way, above)] for way in ways]

    def _wide(self, schemas: Sequence[Schema]) -> list[list[dict[str, Any]]]:
        return self._cached("wide", schemas, lambda: list(self._parts(schemas, None)))

    def _are_told_apart(self, options: list[Schema]) -> bool:
        """By their constants, or by those of a tag. Such a union may be too long for pairs."""

        def branches(schemas: list[Schema]) -> list[Branch]:
            return [b for parts in self._wide(self.distinct(schemas)) for b in by_kind(parts)]

        def of_tag(own: list[Branch], tag: str) -> list[Branch]:
            return [b for each in own for b in branches(each.of_property(tag, surely=True))]

        each = [branches([option]) for option in options]
        every = list(itertools.chain(*each))
        self._writer.spend(10 * len(every))
        if not every or any(branch.kind != "object" for branch in every):
            return _have_own_values(each)
        tags = set.intersection(*(set(branch.names("required")) for branch in every))
        return any(_have_own_values([of_tag(own, tag) for own in each]) for tag in sorted(tags))

    def _may_overlap(self, branch: Branch, schema: Schema) -> bool:
        own = [*branch.parts, _OF_KIND[branch.kind]]
        both = (b for parts in self._wide([schema]) for b in by_kind([*own, *parts]))
        return any(map(self._may_fit, both))

    def _may_fit(self, branch: Branch, level: int = 0) -> bool:
        """False only where surely no value fits."""
        self._writer.spend(20 + len(branch.parts))
        if branch.values() == []:
            return False
        if branch.kind in ("integer", "number"):
            return json_numbers.may_fit(branch.every)
        if branch.kind not in COUNTED:
            return True
        least, most = branch.counts()
        if most is not None and least > most:
            return False
        if branch.kind == "string" or level == _MAX_COMPARED_LEVELS:
            return True
        if branch.kind == "array":
            listed = max(map(len, branch.every("prefixItems")), default=0)
            needed = (branch.of_item(i) for i in range(min(least, listed + 1)))
        else:
            needed = (branch.of_property(name, surely=True) for name in branch.names("required"))
        for schemas in needed:
            self._writer.spend(3 * len(branch.parts))
            if not self._may_all_fit(self.distinct(schemas), level + 1):
                return False
        return True

    def _may_all_fit(self, schemas: Sequence[Schema], level: int) -> bool:
        def compare() -> bool:
            for each in itertools.product(*(self._wide([schema]) for schema in schemas)):
                self._writer.spend()
                if any(self._may_fit(b, level) for b in by_kind([*itertools.chain(*each)])):
                    return True
            return False

        return bool(self._cached(level, schemas, compare))

    def _violations(self, branch: Branch, schema: Schema) -> list[Schema]:
        """Schemas, each of which makes a value of the branch violate this one."""
        if isinstance(schema, bool) or any(schema is part for part in branch.parts):
            return []
        ways: list[Schema] = []
        inner = [self._definitions[schema["$ref"]]] if "$ref" in schema else []
        inner += [*schema.get("allOf", ()), *schema.get("conditions", ())]
        for options in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
            ways.append({"allOf": [self._negation(option) for option in options]})
        ways += [self._negation(own) for own in inner]
        ways += [schema["not"]] if "not" in schema else []
        if word := COUNTED.get(branch.kind):
            ways += [{f"max{word}": schema[f"min{word}"] - 1}] if schema.get(f"min{word}") else []
            ways += [{f"min{word}": schema[f"max{word}"] + 1}] if f"max{word}" in schema else []
        if branch.kind == "object":
            return self._object_violations(branch, schema, ways)
        if branch.kind == "array":
            return ways + self._array_violations(branch, schema)
        return ways + _scalar_violations(branch.kind, schema)

    def _negation(self, schema: Schema) -> Schema:
        return self._cached("own not", [schema], lambda: {"not": schema})

    def _array_violations(self, branch: Branch, schema: dict[str, Any]) -> list[Schema]:
        ways: list[Schema] = []
        for i, item in enumerate([*schema.get("prefixItems", ()), schema.get("items", True)]):
            if violating := self._violating(branch.of_item(i), [item]):
                ways.append({"prefixItems": [*[True] * i, violating], "minItems": i + 1})
        if "contains" in schema and schema.get("minContains") != 0:
            ways.append({"items": self.negated(schema["contains"])})
        return ways

    def _object_violations(
        self, branch: Branch, schema: dict[str, Any], ways: list[Schema]
    ) -> list[Schema]:
        """Adds to `ways`. A branch that names its keys is never made to have another, since nobody
        means an object to need a stray key with a wrong value."""
        required, avoided = branch.names("required"), Branch([schema], "object")
        named = list(dict.fromkeys(branch.names("properties") + required))
        absent = [name for name in schema.get("required", ()) if name not in required]
        if named and (unnamed := [name for name in absent if name not in named]):
            return [{"properties": {unnamed[0]: False}}]

        def with_wrong_values(names: Iterable[str]) -> Iterator[Schema]:
            for name in names:
                own, other = branch.of_property(name), avoided.of_property(name, surely=True)
                if violating := self._violating(own, other):
                    yield {"properties": {name: violating}, "required": [name]}

        ways = [*ways, *({"properties": {n: False}} for n in absent), *with_wrong_values(named)]
        if named:
            return ways
        ways += with_wrong_values(schema.get("properties", ()))
        if violating := self._violating([], [schema.get("additionalProperties", True)]):
            keys = {
                k: dict.fromkeys(schema.get(k, ()), False)
                for k in ("properties", "patternProperties")
            }
            ways.append({**keys, "additionalProperties": violating, "minProperties": 1})
        return ways

    def _violating(self, own: list[Schema], avoided: list[Schema]) -> Schema:
        """For a value that fits `own` and violates one of `avoided`. False if none is found."""
        own = self.distinct(own)
        if not (avoided := [schema for schema in self.distinct(avoided) if schema not in own]):
            return False
        negated = self.negated(*avoided)
        if self._level == _MAX_COMPARED_LEVELS:
            return negated
        self._level += 1
        branches = self.expanded([*own, negated]).branches
        self._level -= 1
        return any(map(self._may_fit, branches)) and negated


def _in_order(parts: _Parts) -> list[dict[str, Any]]:
    """A schema's own properties come where it lists them, among those of its `allOf` or `$ref`."""

    def place(part: tuple[tuple[int, ...], dict[str, Any]]) -> tuple[int, ...]:
        position, schema = part
        return (*position, [*schema, "properties"].index("properties"))

    return list({id(schema): schema for _, schema in sorted(parts, key=place)}.values())


def _have_own_values(options: list[list[Branch]]) -> bool:
    """Whether every branch lists its values, and no two options share one."""
    seen: set[Any] = set()
    for branches in options:
        lists = [branch.values() for branch in branches]
        own = {value for values in lists for value in values or ()}
        if None in lists or own & seen:
            return False
        seen |= own
    return True


def _unevaluated(owner: dict[str, Any], inside: list[dict[str, Any]]) -> dict[str, Any]:
    """What `unevaluatedProperties` and `unevaluatedItems` come to, given the owner's parts."""
    schema: dict[str, Any] = {}
    seen = Branch(inside, "object")
    if "unevaluatedProperties" in owner and not seen.every("additionalProperties"):
        schema = {
            k: dict.fromkeys(seen.names(k), True) for k in ("properties", "patternProperties")
        }
        schema["additionalProperties"] = owner["unevaluatedProperties"]
    if "unevaluatedItems" in owner and not seen.every("items"):
        schema["prefixItems"] = [True] * max(map(len, seen.every("prefixItems")), default=0)
        schema["items"] = owner["unevaluatedItems"]
    return schema


def _scalar_violations(kind: str, schema: dict[str, Any]) -> list[Schema]:
    ways: list[Schema] = []
    listed = Branch([schema], kind).values() if "enum" in schema else None
    if kind in CONSTANTS:
        return [{"enum": [v for v in CONSTANTS[kind] if v not in listed]}] if listed else []
    if kind == "string":
        ways += [{"excluded": {"enum": listed}}] if listed else []
        ways += [{"excluded": {"pattern": schema["pattern"]}}] if "pattern" in schema else []
        return ways
    ways += [{_OPPOSITES[key]: value} for key, value in schema.items() if key in _OPPOSITES]
    if kind == "number" and "number" not in schema.get("type", "number"):
        ways.append({"excluded": {"type": "integer"}})
    for low, high in itertools.pairwise([None, *sorted(listed), None]) if listed else ():
        gap = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        ways.append({key: bound for key, bound in gap.items() if bound is not None})
    return ways
