"""Builds the grammars that jaxllama writes itself, in llguidance's dialect of Lark."""

import collections
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllama.structured.backend import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_RULE_LEVELS,
    accepts,
    check_size,
    compiled_for_bytes,
    is_dead_end,
)
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.text import any_of

# For members in any order, a rule is needed for each set of optional ones, after each required one.
_MAX_OPTIONAL, _MAX_ORDER_RULES = 5, 128
MAX_UNORDERED_OBJECTS = 64  # in one grammar, since llguidance has room for 65,000 symbols
_NAME = re.compile(r"\b(?:r|T|lazy)\d+\b")
_STEP_CHARACTERS = 10  # what `spend` counts for a step that writes nothing

CanEnd = Callable[[str], bool]  # whether some finite text matches the rule of that name


class Member(NamedTuple):
    """An object's property, or a call's keyword argument."""

    lark: str
    is_required: bool


def literal(text: str) -> str:
    """As a Lark string, which is JSON's but for having to escape DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def repeated(item: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{item}{{{least},{'' if most is None else most}}}"


class LarkWriter:
    """Collects rules and terminals. Each method that adds one returns its name.

    Equal bodies share a name. A terminal is one automaton, and only a rule can recurse.
    """

    def __init__(self, special_ids: Mapping[str, int] | None = None) -> None:
        self.special_ids = special_ids or {}
        self._special = re.compile(f"({any_of(self.special_ids).pattern})")
        self._bodies: dict[str, str] = {}
        self._attributes: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}
        self._spent = 0

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def lazy_rule(self, body: str) -> str:
        """A rule that ends at its first match, even where another rule could match more."""
        return self._named("lazy", body, "[lazy]")

    def captured(self, body: str, name: str) -> str:
        """A rule whose every match llguidance reports under that name."""
        return self._named("r", body, f"[capture={literal(name)}]")

    def up_to(self, marker: str) -> str:
        """Any text, up to and including the marker's first occurrence."""
        if marker in self.special_ids:
            return f"{self.terminal('/(?s:.+)/')}? {self.text(marker)}"
        return self.lazy_rule(f"/(?s:.*)/ {literal(marker)}")

    def text(self, text: str) -> str:
        """Matches that text, with the name of a special token as that token."""
        ids, parts = self.special_ids, filter(None, self._special.split(text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def new_rule(self) -> str:
        """An empty rule, which `define` fills in later, so that its body can name it."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self.spend(len(body))
        self._bodies[name] = body

    def spend(self, characters: int = _STEP_CHARACTERS) -> None:
        """Counts work against the size limit, since nested `anyOf`s grow exponentially."""
        check_cancelled()
        self._spent += characters
        check_size(self._spent, MAX_GRAMMAR_CHARACTERS, "characters as a grammar")

    def grammar(self, start: str) -> str:
        """The whole grammar: what `start` needs, in the order in which llguidance reads it."""
        lines, path = {"start": start}, [iter(_NAME.findall(start))]
        while path:
            if (name := next(path[-1], None)) is None:
                path.pop()
            elif name not in lines and name in self._bodies:  # a tool may be called r2 too
                lines[name] = self._bodies[name]
                path.append(iter(_NAME.findall(lines[name])))
            check_size(len(path), MAX_RULE_LEVELS, "levels of rules as a grammar")
        return "".join(f"{n}{self._attributes.get(n, '')}: {body}\n" for n, body in lines.items())

    def can_match(self, terminal: str) -> bool:
        self.spend(len(lark := self.grammar(terminal)) // 8)
        return not is_dead_end(lark)

    def matching(self, terminal: str, values: Iterable[Any]) -> list[Any]:
        """Those of the values whose JSON the terminal matches."""
        start, found = compiled_for_bytes(self.grammar(terminal)), []
        for value in values:
            self.spend()
            if accepts(start, json.dumps(value)):
                found.append(value)
        return found

    def in_order(
        self, members: Sequence[Member], separator: str, least: int = 0, most: int | None = None
    ) -> list[str]:
        """Alternatives for the members in order, with `least` to `most` of the optional ones."""

        @functools.cache
        def size(part: range) -> int:
            return sum(not members[i].is_required for i in part)

        @functools.cache
        def with_optional(part: range, low: int, high: int) -> str:
            """With `low` to `high` optional members. `low` is at least 1, unless both are 0."""
            if high == 0 or len(part) == 1:
                return separator.join(
                    members[i].lark for i in part if high or members[i].is_required
                )
            left, right = (
                part[: len(part) // 2],
                part[len(part) // 2 :],
            )  # so that rules are shallow
            n_left, n_right, options = size(left), size(right), []
            for count in range(max(0, low - n_right), min(high, n_left) + 1):
                # If no further member on the left could be too many, one option has them all.
                is_last = count >= low and n_left + n_right <= high
                first = with_optional(left, count, n_left if is_last else count)
                for second in ways(right, low - count, high - count):
                    options.append(separator.join(filter(None, (first, second))))
                if is_last:
                    break
            return self.rule(" | ".join(options))

        def ways(part: range, low: int, high: int) -> list[str]:
            spans = [(0, 0)] * (low <= 0) + [(max(low, 1), min(high, size(part)))]
            return [with_optional(part, a, b) for a, b in spans if a <= b]

        return ways(range(len(members)), least, len(members) if most is None else most)

    def in_any_order(
        self, members: Sequence[Member], separator: str, extra: str = ""
    ) -> str | None:
        """Lets a model come back to an optional member that it has passed, or None for too many.

        Each comes once, after the required ones before it. `extra` may come any number of times,
        after all the required members.
        """
        optional = sum(not member.is_required for member in members)
        n_rules = 2**optional * (len(members) - optional + 1)
        if optional > _MAX_OPTIONAL or n_rules > _MAX_ORDER_RULES:
            return None

        def next_members(written: frozenset[int]) -> tuple[list[str], bool]:
            """What may come next, and whether the object may end here."""
            ways = []
            for i, member in enumerate(members):
                if i not in written:
                    ways.append(f"{member.lark} {after(written | {i})}")
                    if member.is_required:
                        return ways, False
            return ways, True

        @functools.cache
        def after(written: frozenset[int]) -> str:
            ways, may_end = next_members(written)
            extras = f"({separator} {extra})*" if may_end and extra else ""
            more = f"({separator} ({' | '.join(ways)})){'?' if may_end else ''}" if ways else ""
            return self.rule(f"{extras} {more}") if extras or more else ""

        ways, may_end = next_members(frozenset())
        if may_end and extra:
            ways.append(f"{extra} {after(frozenset())}")
        return f"({' | '.join(ways)}){'?' if may_end else ''}" if ways else ""

    def _named(self, kind: str, body: str, attributes: str = "") -> str:
        self.spend(_STEP_CHARACTERS + len(attributes))
        if (key := (kind, body, attributes)) not in self._names:
            self._names[key] = name = f"{kind}{len(self._bodies)}"
            self._attributes[name] = attributes
            self.define(name, body)
        return self._names[key]


def never_ending(definitions: Mapping[str, Any], ends: Callable[[Any, CanEnd], bool]) -> list[str]:
    """The definitions that no finite text matches. `ends` says whether one can end, given which
    of the names in it can."""
    endless, todo = dict(definitions), list(definitions)
    waiting: dict[str, set[str]] = collections.defaultdict(set)

    def can_end(asker: str, name: str) -> bool:
        waiting[name].add(asker)
        return name not in endless

    while todo:
        name = todo.pop()
        if name in endless and ends(endless[name], functools.partial(can_end, name)):
            del endless[name]
            todo += waiting.pop(name, ())
    return list(endless)
