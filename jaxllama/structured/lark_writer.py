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
        self._names: dict[tuple[str, str], str] = {}
        self._spent = 0

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def lazy_rule(self, body: str) -> str:
        """A rule that ends at its first match, even where another rule could match more."""
        return self._named("lazy", body)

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
        lazy = {name: "[lazy]" for name in lines if name.startswith("lazy")}
        return "".join(f"{name}{lazy.get(name, '')}: {body}\n" for name, body in lines.items())

    def can_match(self, terminal: str) -> bool:
        self.spend(len(lark := self.grammar(terminal)) // 8)
        return not is_dead_end(lark)

    def matching(self, terminal: str, strings: Iterable[str]) -> list[str]:
        """Those of the strings whose JSON the terminal matches."""
        start, found = compiled_for_bytes(self.grammar(terminal)), []
        for string in strings:
            self.spend()
            if accepts(start, json.dumps(string)):
                found.append(string)
        return found

    def in_order(
        self,
        members: Sequence[Member],
        separator: str,
        needs_optional: bool = False,
        only_one: bool = False,
    ) -> list[str]:
        """Alternatives for the members in order, with any, at least one or at most one optional."""

        def required(part: Sequence[Member]) -> str:
            return separator.join(member.lark for member in part if member.is_required)

        def with_optional(part: Sequence[Member]) -> str | None:  # halving keeps the rules shallow
            if all(member.is_required for member in part):
                return None
            if len(part) == 1:
                return part[0].lark
            left, right = part[: len(part) // 2], part[len(part) // 2 :]
            first, second = with_optional(left), with_optional(right)
            options = [(first, required(right))] if first else []
            options += [(required(left), second)] if second else []
            options += [(first, second)] if first and second and not only_one else []
            return self.rule(" | ".join(separator.join(filter(None, own)) for own in options))

        ways = [] if needs_optional else [required(members)]
        return [*ways, *filter(None, [with_optional(members)])]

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

    def _named(self, kind: str, body: str) -> str:
        self.spend()
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}{len(self._bodies)}"
            self.define(name, body)
        return self._names[kind, body]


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
