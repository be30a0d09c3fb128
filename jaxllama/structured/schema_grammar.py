"""Writes a normalized JSON schema as a Lark grammar.

llguidance's own `%json` will not do. Even with `json_allow_general_unicode_escapes`, it forbids
`\\/`, and `\\u00fc` under a `pattern` or in an `enum`, and an escaped key evades its schema.

The JSON is one line, with at most a space after a comma or a colon, so a model cannot pad it.
A schema that no value fits gets no rule, so that a reply never walks into one.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxllama.errors import SettingError
from jaxllama.structured import json_numbers, json_strings
from jaxllama.structured.backend import MAX_PROPERTIES, check_size
from jaxllama.structured.json_branches import Branch
from jaxllama.structured.json_formats import FORMATS
from jaxllama.structured.json_logic import Expander, Expansion
from jaxllama.structured.json_schema import KINDS, OF_KIND, Schema
from jaxllama.structured.lark_writer import (
    MAX_UNORDERED_OBJECTS,
    CanEnd,
    LarkWriter,
    Member,
    literal,
    never_ending,
    repeated,
)

# The captures that `json_sets` follows. llguidance reports a repeated one only under this prefix.
SET_START, SET_ITEM, SET_COMMA = (f"__LIST_APPEND:set {n} " for n in ("start", "item", "comma"))

_COMMA, _COLON = " /, ?/ ", " /: ?/ "
_CONTAINERS = ("array", "object")
_STRING: Schema = {"type": "string"}
# What a set can hold. Larger numbers could be rounded to the same one.
_SCALAR: Schema = {
    "type": [kind for kind in KINDS if kind not in _CONTAINERS],
    "minimum": -json_numbers.EXACT,
    "maximum": json_numbers.EXACT,
}
_MAX_SET_ITEMS = 1_000  # since each takes longer than the one before it
_MAX_COUNTED = 1_000  # optional items under maxContains
_MAX_KEY_CLASSES = 16  # beyond which no key may match several patterns


class _Option(NamedTuple):
    """One way for a value to fit. It is written once it is known which rules some value fits."""

    branches: list[Branch]
    is_possible: Callable[[CanEnd], bool]
    write: Callable[[CanEnd], str]


def write_schema(schema_text: str, objects: Iterator[int]) -> str:
    """The body of a rule. `objects` counts those with optional properties in the whole grammar."""
    return f"%lark {{\n{_Grammar(json.loads(schema_text), objects).text()}}}"


class _Grammar:
    """Finds every rule's options first, and then writes those that some value fits."""

    def __init__(self, root: dict[str, Any], objects: Iterator[int]) -> None:
        self._writer, self._objects = LarkWriter(), objects
        self._expander = Expander(root, self._writer)
        self._rules: dict[tuple[int, ...], str] = {}
        self._todo: list[tuple[str, Sequence[Schema]]] = []
        self._strings: dict[str, str | None] = {}
        self._start = self._rule([root])

    def text(self) -> str:
        options, expansions = {}, {}
        while self._todo:
            name, schemas = self._todo.pop()
            expansions[name] = self._expander.expanded(schemas)
            options[name] = self._options(expansions[name].branches)
        impossible = set(
            never_ending(options, lambda own, fits: any(o.is_possible(fits) for o in own))
        )

        def fits(name: str) -> bool:
            return name not in impossible

        options = {n: [o for o in own if o.is_possible(fits)] for n, own in options.items()}
        _check_nothing_is_lost(expansions, options)
        if not fits(self._start):
            raise SettingError(
                "Unsatisfiable: its keywords contradict each other, or it recurses without end. "
                "Loosen them, or make the recursion optional."
            )
        for name, own in options.items():
            self._writer.define(name, " | ".join(dict.fromkeys(o.write(fits) for o in own)))
        return self._writer.grammar(self._start)

    def _rule(self, schemas: Sequence[Schema]) -> str:
        """The rule for a value that fits all the schemas. `text` writes its body later."""
        self._writer.spend()
        distinct = self._expander.distinct(schemas)
        distinct = [False] if False in distinct else distinct
        if (key := tuple(map(id, distinct))) not in self._rules:
            self._rules[key] = self._writer.new_rule()
            self._todo.append((self._rules[key], distinct))
        return self._rules[key]

    def _options(self, branches: list[Branch]) -> list[_Option]:
        options, scalars = [], {}
        for branch in branches:
            if branch.kind in _CONTAINERS:
                if branch.values() is None:
                    options.append(
                        (self._array if branch.kind == "array" else self._object)(branch)
                    )
            elif body := self._scalar(branch):
                scalars[branch] = body
        if not (found := list(dict.fromkeys(scalars.values()))):
            return options
        bodies = [body for body in found if body.startswith("%")]
        if terminals := [body for body in found if body not in bodies]:
            bodies.append(self._writer.terminal(" | ".join(terminals)))
        return [_Option(list(scalars), lambda _: True, lambda _: " | ".join(bodies)), *options]

    def _scalar(self, branch: Branch) -> str | None:
        """A terminal or a `%json`, or None if no value fits."""
        if (values := branch.values()) == []:
            return None
        if branch.kind in ("integer", "number"):
            return json_numbers.number(self._writer, branch.every, values, branch.kind == "integer")
        if branch.kind != "string":
            return self._writer.terminal(" | ".join(f'"{json.dumps(v)}"' for v in values or ()))
        patterns = [*branch.every("pattern"), *(FORMATS[name] for name in branch.every("format"))]
        given = (patterns, *branch.counts(), values, branch.every("excluded"))
        if (key := repr(given)) not in self._strings:
            self._strings[key] = json_strings.string(self._writer, *given)
        return self._strings[key]

    def _array(self, branch: Branch) -> _Option:
        items, least, most = self._items(branch)
        size, comma, opening = len(items) - 1, _COMMA, '"["'
        is_set = bool(branch.every("uniqueItems")) and (most is None or most > 1)
        if is_set:
            members = self._set_members(branch, items)
            items = [[*schemas, _SCALAR] for schemas in items]
            check_size(least, _MAX_SET_ITEMS, "items under uniqueItems")
            count = self._count(members)  # so that no comma comes once the values have run out
            most = count if most is None else min(most, count)
            # A comma's capture says what the next item may be. It is lazy so that it comes at once.
            name = SET_COMMA + json.dumps({"anyOf": list(map(_as_schema, members))})
            comma = f' {self._writer.captured(self._writer.lazy_rule(literal(",")), name)} " "? '
            opening = self._writer.captured(opening, SET_START)
        rules = list(map(self._rule, items))

        def longest(fits: CanEnd) -> int | None:
            ends = [most, next((i for i, rule in enumerate(rules) if not fits(rule)), None)]
            return min((end for end in ends if end is not None), default=None)

        def write(fits: CanEnd) -> str:
            if (end := longest(fits)) == 0:
                return '"[" "]"'
            own = [self._writer.captured(rule, SET_ITEM) if is_set else rule for rule in rules]
            listed = max(size, 1) if end is None else min(max(size, 1), end)
            tail = _more(comma + own[-1], least - listed, None if end is None else end - listed)
            needed = min(max(least, 1), listed)
            for rule in reversed(own[needed:listed]):
                tail = f" {self._writer.rule(comma + rule + tail)}?"
            return f'{opening} ({comma.join(own[:needed])}{tail}){"" if least else "?"} "]"'

        return _Option([branch], lambda fits: (end := longest(fits)) is None or least <= end, write)

    def _items(self, branch: Branch) -> tuple[list[list[Schema]], int, int | None]:
        """The schemas of each item, of which the last serve for every later one, and the counts.

        The items that `contains` asks for come first, after those of any `prefixItems`.
        """
        listed = max(map(len, branch.every("prefixItems")), default=0)
        (least, most), items = branch.counts(), [branch.of_item(i) for i in range(listed + 1)]
        rest = items.pop()
        if False in rest:
            most = listed if most is None else min(most, listed)
        for part in (part for part in branch.parts if "contains" in part):
            fewest = part.get("minContains", 1)
            count = min(part.get("maxContains", fewest), fewest + _MAX_COUNTED)
            self._writer.spend((len(items) + max(fewest, count)) * (len(rest) + 10))
            least = max(least, len(items) + fewest) if fewest else least
            wanted = [[*rest, part["contains"]] for _ in range(fewest)]
            wanted += [[*rest] for _ in range(count - fewest)]
            if "maxContains" in part:
                other = self._expander.negated(part["contains"])
                items, rest = [[*schemas, other] for schemas in items], [*rest, other]
            items += wanted
            most = 0 if count < fewest else most
        return [*items, rest], least, most

    def _set_members(self, branch: Branch, items: list[list[Schema]]) -> list[Branch]:
        """The branches of what an array with `uniqueItems` can hold."""
        meant = ("type", *OF_KIND["array"], *OF_KIND["object"])
        for own in (b for schemas in items for b in self._expander.expanded(schemas).branches):
            if own.kind in _CONTAINERS and own.values() is None and any(map(own.every, meant)):
                raise SettingError(
                    f"uniqueItems at {branch.place('uniqueItems')} cannot be enforced, because "
                    "the items may be arrays or objects. Leave it out."
                )
        scalars = (self._expander.expanded([*schemas, _SCALAR]).branches for schemas in items)
        return [own for branches in scalars for own in branches if self._scalar(own)]

    def _count(self, branches: list[Branch]) -> int:
        """How many scalars fit one of the branches, up to the most that a set may hold."""
        found = set()
        for branch in branches:
            terminal, values = str(self._scalar(branch)), branch.values()
            if values is not None:
                values = self._writer.matching(terminal, values)
            elif branch.kind == "string":
                values = json_strings.listed(self._writer, terminal, _MAX_SET_ITEMS)
            else:
                values = json_numbers.listed(branch.every, branch.kind == "integer", _MAX_SET_ITEMS)
            if values is None:
                return _MAX_SET_ITEMS
            self._writer.spend(len(values))
            found |= {(isinstance(value, bool), value) for value in values}
        return min(len(found), _MAX_SET_ITEMS)

    def _object(self, branch: Branch) -> _Option:
        required = set(branch.names("required"))
        names = list(dict.fromkeys(branch.names("properties") + branch.names("required")))
        check_size(len(names), MAX_PROPERTIES, "properties in an object")
        named, others = self._values(branch, names)
        least, most = branch.counts()
        needed, room = least - len(required), None if most is None else most - len(required)
        # However many other keys there are, they count as one, since they could all be the same.
        is_too_many = others and needed > len(names) - len(required) + 1
        if is_too_many and (place := branch.place("minProperties")):
            raise SettingError(
                f"minProperties at {place} cannot be enforced, because a key could be repeated. "
                "List the keys under properties."
            )

        def is_possible(fits: CanEnd) -> bool:
            if (room is not None and max(needed, 0) > room) or not all(
                fits(named[name]) for name in names if name in required
            ):
                return False
            optional = (fits(named[name]) for name in names if name not in required)
            return needed <= 0 or needed <= sum(optional) + any(map(fits, others.values()))

        def write(fits: CanEnd) -> str:
            members = [
                Member(json_strings.one_of(self._writer, [name]) + _COLON + rule, name in required)
                for name, rule in named.items()
                if fits(rule)
            ]
            extra = [key + _COLON + rule for key, rule in others.items() if fits(rule)]
            optional = len(members) - len(required)
            one = self._writer.rule(" | ".join(extra)) if extra else ""
            is_free = optional and room is None and needed <= 0
            is_free = is_free and next(self._objects) < MAX_UNORDERED_OBJECTS
            if is_free and (free := self._writer.in_any_order(members, _COMMA, one)):
                return f'"{{" {free} "}}"'
            if extra:  # as many as surely fit beside the optional ones, or else one
                further = None if room is None else max(room - optional - 1, 0)
                members.append(Member(one + _more(_COMMA + one, 0, further), False))
            bodies = self._writer.in_order(members, _COMMA, needed, room)
            return " | ".join(f'"{{" {body} "}}"' for body in bodies)

        return _Option([branch], is_possible, write)

    def _values(self, branch: Branch, names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The rule for each name's value, and for each terminal of other keys."""
        writer, allowed, keys = self._writer, set(names), json_strings.any_string(self._writer)
        if schemas := branch.every("propertyNames"):
            branches = self._expander.expanded([*schemas, _STRING]).branches
            terminals = list(filter(None, map(self._scalar, branches)))
            keys = writer.terminal(" | ".join(terminals)) if terminals else ""
            allowed = set(writer.matching(keys, names) if keys and names else ())
        named = {n: self._rule(branch.of_property(n) if n in allowed else [False]) for n in names}

        # However it is escaped, a name cannot come again with another value.
        unnamed = f" & ~{json_strings.one_of(writer, names)}" if names else ""
        patterns, others = branch.names("patternProperties"), {}
        for key, matched in self._key_classes(keys + unnamed, patterns) if keys else ():
            schemas = []
            for part in branch.parts:
                by_pattern = part.get("patternProperties", {})
                # Patterns alone are meant to list the keys, as for pydantic's constrained ones.
                unlisted = part.get("additionalProperties", not by_pattern or bool(names))
                schemas += [by_pattern[p] for p in matched if p in by_pattern] or [unlisted]
            is_sure = not patterns and not branch.every("propertyNames")
            if False not in schemas and (is_sure or writer.can_match(key)):
                others[key] = self._rule(schemas)
        return named, others

    def _key_classes(self, keys: str, patterns: list[str]) -> list[tuple[str, list[str]]]:
        """Divides the keys by which patterns they match. Gives a terminal for each class."""
        writer = self._writer
        writer.spend(100 * len(patterns) ** 2)  # for each that is compared with each
        classes: list[tuple[str, list[str]]] = [(writer.terminal(keys), [])]
        for pattern in patterns:
            inside = json_strings.containing(writer, pattern)
            outside = json_strings.containing(writer, pattern, loosely=True)
            divided = classes if len(classes) < _MAX_KEY_CLASSES else classes[:1]
            within = [
                (writer.terminal(f"{key} & {inside}"), [*own, pattern]) for key, own in divided
            ]
            classes = [(writer.terminal(f"{key} & ~{outside}"), own) for key, own in classes]
            classes += [(key, own) for key, own in within if writer.can_match(key)]
        return classes


def _check_nothing_is_lost(
    expansions: dict[str, Expansion], possible: dict[str, list[_Option]]
) -> None:
    """Both are by rule. A model could not give what is lost, and nobody would learn why."""
    branches = (b for own in possible.values() for option in own for b in option.branches)
    kept = {place for branch in branches for place in branch.every("option")}
    for name, expansion in expansions.items():
        for place in expansion.nots if not possible[name] else ():
            raise SettingError(
                f"not at {place} cannot be enforced: no value was found that surely violates it. "
                "Leave it out."
            )
        for place in (place for place in expansion.options if place not in kept):
            owner, _, index = place.rpartition("/oneOf/")
            raise SettingError(
                f"oneOf at {owner} cannot be enforced: its options overlap, and no value was found "
                f"that fits only the one at index {index}. Use anyOf."
            )


def _more(lark: str, least: int, most: int | None) -> str:
    return "" if most == 0 else " " + repeated(f"({lark})", max(least, 0), most)


def _as_schema(branch: Branch) -> dict[str, Any]:
    """A scalar branch in the standard's keywords."""
    keywords = ("enum", *OF_KIND["string" if branch.kind == "string" else "number"])
    parts = [{key: value} for key in keywords for value in branch.every(key)]
    parts += [{"not": own} for own in branch.every("excluded")]
    return {"type": branch.kind, "allOf": parts}
