"""Rewrites a schema's `pattern`, which speaks of characters, for their spellings in JSON."""

import functools
import re
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.structured import json_strings
from jaxllama.structured.grammar_limits import MOST_REPEATS, check_level, check_size
from jaxllama.structured.json_strings import Ranges
from jaxllama.structured.lark_writer import LarkWriter, repeated
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief

_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u.{4}|U.{8}|.)"
_TOKEN = re.compile(
    rf"""
    {_ESCAPE} | \[\^?\]? | \(\?P?<\w+> | \(\?(?P<flags>[imsuxU-]*)(?P<scope>[:)]) | \(\? |
    (?P<repeat> [*+?] | \{{\ *(?P<least>\d+)\ *(?:,\ *(?P<most>\d*)\ *)?\}} )\?? | .
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|\[\^?\]?|.", re.DOTALL)
_START, _END = "^", "$"
_ANCHORS = {"^": _START, r"\A": _START, "$": _END, r"\z": _END}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CHUNK = 2**14  # code points

# Alternatives, each a list of items. An item is Lark, an anchor, or a group that is not repeated.
Group = list[list[Any]]


def matches(writer: LarkWriter, pattern: str) -> str:
    """A terminal for the strings in which the pattern is found."""
    from llguidance import regex_to_lark

    try:
        # As in JavaScript, \d and \w are ASCII.
        reader = _Reader(writer, regex_to_lark(pattern, "dw") + ")")
        group = reader.group("", 0)
        if not reader.is_done:
            raise ValueError("unopened group")
        return json_strings.quoted(writer, _written(writer, group, before=True, after=True))
    except SettingError:
        raise
    except ValueError as e:
        message = f"The pattern {brief(pattern)} cannot be enforced ({e}). Mend or simplify it."
        raise SettingError(message) from None


class _Reader:
    def __init__(self, writer: LarkWriter, text: str) -> None:
        self._writer, self._text, self._at = writer, text, 0

    @property
    def is_done(self) -> bool:
        return self._at == len(self._text)

    def group(self, flags: str, level: int) -> Group:
        """Reads up to its closing bracket."""
        check_level(level)
        options: Group = [[]]
        while (match := self._next(_TOKEN, "group"))[0] != ")":
            token, items = match[0], options[-1]
            if token == "|":
                options.append([])
            elif match["scope"] == ")":
                flags = _changed(flags, match["flags"])
            elif token == "(?":
                raise ValueError("it has a look-ahead, a look-behind or an unknown flag")
            elif token.startswith("("):
                items.append(self.group(_changed(flags, match["flags"] or ""), level + 1))
            elif match["repeat"] and items:
                items[-1] = repeated(_written(self._writer, [items[-1:]]), *_counts(match))
            elif match["repeat"] or token == "{":
                raise ValueError(f"{token} repeats nothing, or its count is not a number")
            elif token in _ANCHORS:
                items.append(_ANCHORS[token])
            elif "x" in flags and token == "#":
                self._at = (self._text + r"\n").index(r"\n", self._at) + 2
                self._at = min(self._at, len(self._text) - 1)
            elif not ("x" in flags and (token.isspace() or token == r"\n")):
                atom = self._class(token) if token.startswith("[") else _checked(token)
                items.append(json_strings.character(self._writer, _characters(atom, flags)))
        return options

    def _class(self, opening: str) -> str:
        parts, level = [opening], 1
        while level:
            token = self._next(_IN_CLASS, "class")[0]
            level += (token[0] == "[" and token[1:2] != ":") - (token == "]")
            check_level(level)
            parts.append(r"\|" if token == "|" else _checked(token))
        return "".join(parts)

    def _next(self, tokens: re.Pattern[str], inside: str) -> re.Match[str]:
        if (match := tokens.match(self._text, self._at)) is None:
            raise ValueError(f"unclosed {inside}")
        self._at = match.end()
        return match


def _changed(flags: str, change: str) -> str:
    on, _, off = change.partition("-")
    if "m" in on or "u" in off:
        raise ValueError(f"the flags {change} are not supported")
    return "".join(sorted({*flags, *on} - {*off}))


def _counts(match: re.Match[str]) -> tuple[int, int | None]:
    if match["least"] is None:
        return _REPEATS[match["repeat"]]
    least = int(match["least"])
    most = None if match["most"] == "" else int(match["most"] or least)
    check_size(max(least, most or 0), MOST_REPEATS, "repeats")
    if most is not None and most < least:
        raise ValueError(f"the counts of {match['repeat']} are in the wrong order")
    return least, most


def _checked(token: str) -> str:
    """As the `regex` package writes it."""
    if re.fullmatch(r"\\[xuU]\{[0-9a-fA-F]+\}", token):
        return rf"\U{int(token[3:-1], 16):08x}"
    if re.match(r"\\(?![aftnrvsSpPxuU])[0-9a-zA-Z]", token):
        raise ValueError(f"{token} is not supported")
    return token


@functools.lru_cache(maxsize=1024)
def _characters(atom: str, flags: str) -> Ranges:
    """Those that one character of a pattern, or a class, matches."""
    import regex

    if len(atom) == 1 and atom != "." and "i" not in flags:
        return ((ord(atom), ord(atom)),)
    kept = "".join(flag for flag in flags if flag in "is")
    try:
        runs = regex.compile(f"(?V1)(?{kept}-f)(?:{atom})+", cache_pattern=False)
    except regex.error as e:
        raise ValueError(f"{brief(atom)}: {e.msg}") from None
    ranges: list[tuple[int, int]] = []
    for start in range(0, 0x110000, _CHUNK):
        check_cancelled()
        for run in runs.finditer(_code_points(start), concurrent=True):
            first, last = start + run.start(), start + run.end() - 1
            ranges.append(
                (ranges.pop()[0] if ranges and ranges[-1][1] + 1 == first else first, last)
            )
    return tuple(ranges)


@functools.cache
def _code_points(start: int) -> str:
    return "".join(map(chr, range(start, start + _CHUNK)))


def _written(
    writer: LarkWriter, group: Group, before: bool | None = None, after: bool | None = None
) -> str:
    """`before` and `after`: whether any text may stand there, or None inside the pattern."""
    options = []
    for items in map(list, group):
        left, right = before, after
        while left is not None and items[:1] == [_START]:
            left, items = False, items[1:]
        while right is not None and items[-1:] == [_END]:
            right, items = False, items[:-1]
        if _START in items or _END in items:
            raise ValueError("^ or $ stands inside it")
        items, anything = items or ['""'], [json_strings.character(writer) + "*"]
        parts = anything * bool(left and isinstance(items[0], str))
        for i, item in enumerate(items):
            ends = left if i == 0 else None, right if i == len(items) - 1 else None
            parts.append(item if isinstance(item, str) else _written(writer, item, *ends))
        options.append(" ".join(parts + anything * bool(right and isinstance(items[-1], str))))
    return writer.terminal(" | ".join(options))
