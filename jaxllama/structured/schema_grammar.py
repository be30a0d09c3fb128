"""Writes a checked JSON schema as a Lark grammar.

Its text is one line with at most a space after a comma or a colon, which leaves no room to wander.
A schema that no value fits gets no rule, so that a reply never walks into one.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxllama.errors import SettingError
from jaxllama.structured import json_patterns, json_scalars, json_strings
from jaxllama.structured.grammar_limits import MOST_PROPERTIES, CanEnd, check_size, never_ending
from jaxllama.structured.lark_writer import LarkWriter, repeated
from jaxllama.structured.member_order import MOST_OBJECTS, Member, in_any_order
from jaxllama.structured.schema_branches import Branch, Branching, Schema

_COMMA, _COLON = " /, ?/ ", " /: ?/ "


class _Option(NamedTuple):
    """One way for a value to fit. It is written once it is known which rules some value fits."""

    is_possible: Callable[[CanEnd], bool]
    write: Callable[[CanEnd], str]


def written(schema_text: str, objects: Iterator[int]) -> str:
    """The body of a rule. `objects` counts those with optional properties in the whole grammar."""
    return f"%lark {{\n{_Grammar(json.loads(schema_text), objects).text()}}}"


class _Grammar:
    def __init__(self, root: Schema, objects: Iterator[int]) -> None:
        self._writer, self._objects = LarkWriter(), objects
        self._branching = Branching(root, self._writer)
        self._rules: dict[tuple[int, ...], str] = {}
        self._todo: list[tuple[str, Sequence[Schema]]] = []
        self._start = self._rule([root])

    def text(self) -> str:
        options = {}
        while self._todo:
            name, schemas = self._todo.pop()
            options[name] = self._options(schemas)
        impossible = set(
            never_ending(options, lambda own, fits: any(o.is_possible(fits) for o in own))
        )

        def fits(name: str) -> bool:
            return name not in impossible

        if not fits(self._start):
            raise SettingError(
                "Unsatisfiable: its keywords contradict each other, or it recurses without end. "
                "Loosen them, or make the recursion optional."
            )
        for name, own in options.items():
            bodies = [option.write(fits) for option in own if option.is_possible(fits)]
            self._writer.define(name, " | ".join(dict.fromkeys(bodies)))
        return self._writer.text(self._start)

    def _rule(self, schemas: Sequence[Schema]) -> str:
        """For a value that fits them all."""
        self._writer.spend()
        distinct = {id(schema): schema for schema in schemas if schema not in (True, {})}
        if (key := tuple(distinct)) not in self._rules:
            self._rules[key] = self._writer.new_rule()
            self._todo.append((self._rules[key], list(distinct.values())))
        return self._rules[key]

    def _options(self, schemas: Sequence[Schema]) -> list[_Option]:
        options, scalars = [], []
        for branch in self._branching.branches(schemas):
            for kind in branch.kinds:
                if kind not in ("array", "object"):
                    scalars.append(json_scalars.scalar(self._writer, branch, kind))
                elif branch.values(kind) is None:
                    options.append((self._array if kind == "array" else self._object)(branch))
        found = list(dict.fromkeys(filter(None, scalars)))
        bodies = [body for body in found if body.startswith("%")]
        if terminals := [body for body in found if body not in bodies]:
            bodies.append(self._writer.terminal(" | ".join(terminals)))
        return [_Option(lambda _: True, lambda _: " | ".join(bodies))] * bool(bodies) + options

    def _array(self, branch: Branch) -> _Option:
        least, most = branch.counts("minItems", "maxItems")
        lists = [(part.get("prefixItems", []), part.get("items", True)) for part in branch.parts]
        size = max((len(own) for own, _ in lists), default=0)
        # The last of them serves for every later item too.
        rules = [
            self._rule([own[i] if i < len(own) else rest for own, rest in lists])
            for i in range(size + 1)
        ]

        def longest(fits: CanEnd) -> int | None:
            ends = [most, next((i for i, rule in enumerate(rules) if not fits(rule)), None)]
            return min((end for end in ends if end is not None), default=None)

        def write(fits: CanEnd) -> str:
            if (end := longest(fits)) == 0:
                return '"[" "]"'
            listed = max(size, 1) if end is None else min(max(size, 1), end)
            tail = _after_commas(rules[-1], least - listed, None if end is None else end - listed)
            needed = min(max(least, 1), listed)
            for rule in reversed(rules[needed:listed]):
                tail = f" {self._writer.rule(_COMMA + rule + tail)}?"
            return f'"[" ({_COMMA.join(rules[:needed])}{tail}){"" if least else "?"} "]"'

        return _Option(lambda fits: (end := longest(fits)) is None or least <= end, write)

    def _object(self, branch: Branch) -> _Option:
        required = set(branch.names("required"))
        names = list(dict.fromkeys(branch.names("properties") + branch.names("required")))
        check_size(len(names), MOST_PROPERTIES, "properties in an object")
        named, others = self._values(branch, names)
        least, most = branch.counts("minProperties", "maxProperties")
        needs_more, room = least > len(required), None if most is None else most - len(required)

        def is_possible(fits: CanEnd) -> bool:
            if (most is not None and max(least, len(required)) > most) or not all(
                fits(named[name]) for name in names if name in required
            ):
                return False
            optional = (*(named[name] for name in names if name not in required), *others.values())
            return not needs_more or any(map(fits, optional))

        def write(fits: CanEnd) -> str:
            members = [
                Member(json_scalars.one_of(self._writer, [name]) + _COLON + rule, name in required)
                for name, rule in named.items()
                if fits(rule) and (name in required or room != 0)
            ]
            extra = [
                key + _COLON + rule for key, rule in others.items() if fits(rule) and room != 0
            ]
            optional = len(members) - len(required)
            if room and room > 1 and optional and (extra or optional > room):
                raise SettingError(
                    "maxProperties cannot be enforced beside optional properties. Leave it out, or "
                    "list them under required."
                )
            one = self._writer.rule(" | ".join(extra)) if extra else ""
            is_free = optional and room is None and not needs_more
            is_free = is_free and next(self._objects) < MOST_OBJECTS
            if is_free and (free := in_any_order(members, _COMMA, self._writer.rule, one)):
                return f'"{{" {free} "}}"'
            if extra:
                members.append(Member(one + _after_commas(one, 0, room and room - 1), False))
            bodies = [] if needs_more else [_required(members)]
            bodies += filter(None, [self._with_optional(members, only_one=room == 1)])
            return " | ".join(f'"{{" {body} "}}"' for body in bodies)

        return _Option(is_possible, write)

    def _values(self, branch: Branch, names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The rule for each name's value, and for each terminal of other keys."""
        writer = self._writer
        keys = {p: json_patterns.matches(writer, p) for p in branch.names("patternProperties")}
        matched = {p: writer.matching(key, map(json.dumps, names)) for p, key in keys.items()}

        def rule(name: str | None, patterns: Sequence[str]) -> str:
            schemas = []
            for part in branch.parts:
                by_name, by_pattern = part.get("properties", {}), part.get("patternProperties", {})
                own = [by_name[name]] if name in by_name else []
                own += [by_pattern[pattern] for pattern in patterns if pattern in by_pattern]
                schemas += own or [part.get("additionalProperties", True)]
            return self._rule(schemas)

        named = {n: rule(n, [p for p in keys if json.dumps(n) in matched[p]]) for n in names}
        # However it is spelled, a name cannot come again with another value.
        unnamed = f" & ~{json_scalars.one_of(writer, names)}" if names else ""
        others: dict[str, str] = {}
        earlier: list[str] = []
        for pattern, key in keys.items():
            if earlier and writer.can_match(writer.terminal(f"{key} & ({' | '.join(earlier)})")):
                raise SettingError("The patterns of patternProperties overlap. Make them differ.")
            if writer.can_match(own := writer.terminal(key + unnamed)):
                others[own] = rule(None, [pattern])
            earlier.append(key)
        any_key = json_strings.quoted(writer, json_strings.character(writer) + "*")
        rest = writer.terminal(any_key + unnamed + "".join(f" & ~{key}" for key in earlier))
        if not keys or writer.can_match(rest):
            others[rest] = rule(None, [])
        return named, others

    def _with_optional(self, members: Sequence[Member], only_one: bool) -> str | None:
        """The members in order, with at least one that is optional. Halving keeps it shallow."""
        if all(member.is_required for member in members):
            return None
        if len(members) == 1:
            return members[0].lark
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = (self._with_optional(half, only_one) for half in (left, right))
        options = [(first, _required(right))] if first else []
        options += [(_required(left), second)] if second else []
        options += [(first, second)] if first and second and not only_one else []
        return self._writer.rule(" | ".join(_COMMA.join(filter(None, own)) for own in options))


def _required(members: Sequence[Member]) -> str:
    return _COMMA.join(member.lark for member in members if member.is_required)


def _after_commas(rule: str, least: int, most: int | None) -> str:
    return "" if most == 0 else " " + repeated(f"({_COMMA}{rule})", max(least, 0), most)
