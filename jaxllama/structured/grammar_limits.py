"""What any constraint must keep to: a size, and a way to end."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxllama.errors import SettingError

MOST_CHARACTERS = 100_000
# llguidance recurses on the machine's stack, where an overflow would end the process.
MOST_LEVELS = 30
MOST_DEFINITIONS = 500
MOST_RULE_LEVELS = 2_000  # in the grammar that is written for a schema
MOST_REPEATS = 2**31 - 2  # llguidance counts in 32 bits, and one more means no bound
# Compiling takes a time that grows with the square of these, or faster.
MOST_REGEX_CHARACTERS = 4_000
MOST_SYMBOLS = 10_000
MOST_PROPERTIES = 1_000
MOST_GRAMMAR_CHARACTERS = 4_000_000  # written for a schema, whose options may multiply

CanEnd = Callable[[str], bool]


def check_size(count: int, most: int = MOST_CHARACTERS, unit: str = "characters") -> None:
    if count > most:
        raise SettingError(f"It is over the limit of {most:,} {unit}. Shorten it.")


def check_regex(regex: str) -> None:
    check_size(len(regex), MOST_REGEX_CHARACTERS, "characters in a regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # which llguidance would drop
        raise SettingError("The pattern ends with a lone backslash. Double it, or remove it.")


def check_level(level: int) -> None:
    if level > MOST_LEVELS:
        raise SettingError(f"It nests past the limit of {MOST_LEVELS} levels. Flatten it.")


def check_ending(definitions: Mapping[str, Any], ends: Callable[[Any, CanEnd], bool]) -> None:
    """Refuses a definition that only endless text could match, which llguidance would follow."""
    check_size(len(definitions), MOST_DEFINITIONS, "definitions")
    if endless := never_ending(definitions, ends):
        raise SettingError(
            f"Nothing can match {endless[-1]:.80}, because it recurses without end. Make the "
            "recursion optional."
        )


def never_ending(definitions: Mapping[str, Any], ends: Callable[[Any, CanEnd], bool]) -> list[str]:
    """`ends` says whether a definition can end, given which of the names in it can."""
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
