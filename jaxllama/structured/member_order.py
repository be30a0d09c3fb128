"""Lets a model write an optional property after one that the schema lists later.

Otherwise it could never come back to one that it has passed, and the value would be lost.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A rule is needed for each set of optional properties, after each required one.
MOST_OPTIONAL = 5
_MOST_RULES = 128
MOST_OBJECTS = 64  # in one grammar, since llguidance has room for 65,000 symbols


class Member(NamedTuple):
    lark: str
    is_required: bool


def in_any_order(
    members: Sequence[Member], separator: str, rule: Callable[[str], str], extra: str = ""
) -> str | None:
    """Each comes once, after the required ones before it. None if there are too many.

    `rule` names a body. `extra` may come any number of times, after all the required members.
    """
    optional = sum(not member.is_required for member in members)
    if optional > MOST_OPTIONAL or 2**optional * (len(members) - optional + 1) > _MOST_RULES:
        return None

    def ways_on(written: frozenset[int]) -> tuple[list[str], bool]:
        """And whether the object may end here."""
        ways = []
        for i, member in enumerate(members):
            if i not in written:
                ways.append(f"{member.lark} {after(written | {i})}")
                if member.is_required:
                    return ways, False
        return ways, True

    @functools.cache
    def after(written: frozenset[int]) -> str:
        ways, may_end = ways_on(written)
        extras = f"({separator} {extra})*" if may_end and extra else ""
        more = f"({separator} ({' | '.join(ways)})){'?' if may_end else ''}" if ways else ""
        return rule(f"{extras} {more}") if extras or more else ""

    ways, may_end = ways_on(frozenset())
    if may_end and extra:
        ways.append(f"{extra} {after(frozenset())}")
    return f"({' | '.join(ways)}){'?' if may_end else ''}" if ways else ""
