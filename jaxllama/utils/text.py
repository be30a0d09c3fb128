"""Checks of the text in a request, and helpers for finding markers in a model's output."""

import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxllama.errors import Error, PromptError, SettingError, error_context

MAX_DEPTH = 100

_TRIE_LEVELS = 16  # `re` compiles nested groups by recursion
_FIRST_SURROGATE = 0xD800
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise PromptError(f"The text to encode must be a string, got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as e:
        raise PromptError(
            f"The text holds a lone surrogate, {text[e.start]!r}, which is not a character. "
            "It was probably read with the wrong encoding: give it as UTF-8."
        ) from None


def count_characters(value: Any, depth: int = 0) -> int:
    """The length of all the strings in a prompt. Refuses a depth that would overflow the stack."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, Mapping | list | tuple):
        return 0
    if depth > MAX_DEPTH:
        raise PromptError(f"Lists and mappings nest past the limit of {MAX_DEPTH}. Flatten them.")
    items = value.values() if isinstance(value, Mapping) else value
    return sum(count_characters(item, depth + 1) for item in items if type(item) is not int)


def plain_data(value: Any, place: str, error: type[Error] = SettingError) -> Any:
    """A deep copy made only of JSON's types. `place` names the value in an error."""

    def as_dict(item: Any) -> dict[Any, Any]:
        if not isinstance(item, Mapping):
            raise TypeError(f"it has a {type(item).__name__}")
        return dict(item)

    with error_context(place):
        count_characters(value)
        try:
            text = json.dumps(value, default=as_dict, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError) as e:
            raise error(f"Use only strings, finite numbers, lists and dicts ({e}).") from None
        check_text(text)
    return json.loads(text)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings. Without any, it matches nothing."""
    return _any_of(frozenset(strings))


@functools.lru_cache(maxsize=64)
def _any_of(strings: frozenset[str]) -> re.Pattern[str]:
    # In this order, a string comes before those that it begins with.
    return re.compile(_as_trie(sorted(strings, reverse=True), _TRIE_LEVELS) or "(?!)")


def _as_trie(strings: list[str], levels: int) -> str:
    """`re` tries alternatives one by one, and Llama 4 has 2,048 names that begin alike."""
    if len(strings) < 2 or not levels:
        return "|".join(map(re.escape, strings))
    shared = os.path.commonprefix(strings)  # noqa: RUF071
    groups = itertools.groupby((s[len(shared) :] for s in strings), lambda rest: rest[:1])
    branches = "|".join(_as_trie(list(group), levels - 1) for _, group in groups)
    return f"{re.escape(shared)}(?:{branches})"


def partial_match_length(text: str, markers: Collection[str]) -> int:
    """The length of the longest end of `text` that later text could complete to a marker."""
    return max((n for m in markers for n in range(len(m)) if text.endswith(m[:n])), default=0)


class Placeholders:
    """Lets a parser of streamed text see the special tokens that its markers contain.

    A special token decodes to no text, and must not be confused with its name written out in
    ordinary tokens. So it is represented by a lone surrogate, which no decoded text contains.
    """

    def __init__(self, special_ids: Mapping[str, int], markers: Iterable[str]) -> None:
        joined = "\0".join(markers)
        names = [name for name in special_ids if name in joined]
        self._by_name = {name: chr(_FIRST_SURROGATE + i) for i, name in enumerate(names)}
        self._by_id = {special_ids[name]: each for name, each in self._by_name.items()}
        self._names = any_of(names)

    def of(self, token: int) -> str:
        """The token's placeholder, or "" if no marker contains the token."""
        return self._by_id.get(token, "")

    def substitute(self, marker: str) -> str:
        return self._names.sub(lambda name: self._by_name[name[0]], marker)


def without_placeholders(text: str) -> str:
    return _SURROGATE.sub("", text)
