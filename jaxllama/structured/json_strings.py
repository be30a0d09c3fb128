"""Terminals for the JSON strings that fit a schema's lengths, `pattern` and `format`.

JSON can write one character in several ways, such as `é` and `\\u00e9`, and a schema speaks of the
character. So each literal and each pattern is rewritten to accept all of its escapes.
"""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.structured.backend import MAX_REPEATS, check_level, check_size
from jaxllama.structured.lark_writer import LarkWriter, repeated
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief

Ranges = tuple[tuple[int, int], ...]  # of code points, each from its first to its last

_EVERY_CHARACTER: Ranges = ((0, 0x10FFFF),)
# A surrogate is only half of a character, and text with a lone one cannot be saved as UTF-8.
_ONE_ESCAPE = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_ESCAPES = ((0x10000, 0x10FFFF),)
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ('"', r"\\", r"\/", *"bfnrt"), strict=True))

# The syntax of a pattern.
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


def string(
    writer: LarkWriter,
    patterns: Sequence[str],
    least: int,
    most: int | None,
    values: list[str] | None,
) -> str | None:
    """A terminal for the strings that fit, among `values` if given. None if none does."""
    terminals = [containing(writer, pattern) for pattern in dict.fromkeys(patterns)]
    if most is not None and least > most:
        return None
    if values is not None:
        kept = [v for v in values if least <= len(v) <= (len(v) if most is None else most)]
        for terminal in terminals:
            kept = writer.matching(terminal, kept)
        return one_of(writer, kept) if kept else None
    if least or most is not None or not patterns:
        inside = repeated(_character(writer), least, most)
        terminals.append(_quoted(writer, inside))
    terminal = writer.terminal(" & ".join(terminals))
    return terminal if not patterns or writer.can_match(terminal) else None


def one_of(writer: LarkWriter, texts: list[str]) -> str:
    """A terminal for these strings."""
    each = (" ".join(_character(writer, ((ord(c), ord(c)),)) for c in text) for text in texts)
    return _quoted(writer, writer.terminal(" | ".join(option or '""' for option in each)))


def any_string(writer: LarkWriter) -> str:
    return _quoted(writer, _character(writer) + "*")


def containing(writer: LarkWriter, pattern: str) -> str:
    """A terminal for the strings in which the pattern is found."""
    from llguidance import regex_to_lark

    try:
        # As in JavaScript, \d and \w are ASCII.
        parser = _PatternParser(writer, regex_to_lark(pattern, "dw") + ")")
        group = parser.group("", 0)
        if not parser.is_done:
            raise ValueError("unopened group")
        return _quoted(writer, _write_group(writer, group, before=True, after=True))
    except SettingError:
        raise
    except ValueError as e:
        message = f"The pattern {brief(pattern)} cannot be enforced ({e}). Mend or simplify it."
        raise SettingError(message) from None


class _PatternParser:
    """Parses a regex, and replaces each character or class with a terminal that has its escapes."""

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
                flags = _changed_flags(flags, match["flags"])
            elif token == "(?":
                raise ValueError("it has a look-ahead, a look-behind or an unknown flag")
            elif token.startswith("("):
                items.append(self.group(_changed_flags(flags, match["flags"] or ""), level + 1))
            elif match["repeat"] and items:
                items[-1] = repeated(_write_group(self._writer, [items[-1:]]), *_counts(match))
            elif match["repeat"] or token == "{":
                raise ValueError(f"{token} repeats nothing, or its count is not a number")
            elif token in _ANCHORS:
                items.append(_ANCHORS[token])
            elif "x" in flags and token == "#":
                self._at = (self._text + r"\n").index(r"\n", self._at) + 2
                self._at = min(self._at, len(self._text) - 1)
            elif not ("x" in flags and (token.isspace() or token == r"\n")):
                atom = self._class(token) if token.startswith("[") else _checked_escape(token)
                items.append(_character(self._writer, _matched_ranges(atom, flags)))
        return options

    def _class(self, opening: str) -> str:
        parts, level = [opening], 1
        while level:
            token = self._next(_IN_CLASS, "class")[0]
            level += (token[0] == "[" and token[1:2] != ":") - (token == "]")
            check_level(level)
            parts.append(r"\|" if token == "|" else _checked_escape(token))
        return "".join(parts)

    def _next(self, tokens: re.Pattern[str], inside: str) -> re.Match[str]:
        if (match := tokens.match(self._text, self._at)) is None:
            raise ValueError(f"unclosed {inside}")
        self._at = match.end()
        return match


def _changed_flags(flags: str, change: str) -> str:
    on, _, off = change.partition("-")
    if "m" in on or "u" in off:
        raise ValueError(f"the flags {change} are not supported")
    return "".join(sorted({*flags, *on} - {*off}))


def _counts(match: re.Match[str]) -> tuple[int, int | None]:
    if match["least"] is None:
        return _REPEATS[match["repeat"]]
    least = int(match["least"])
    most = None if match["most"] == "" else int(match["most"] or least)
    check_size(max(least, most or 0), MAX_REPEATS, "repeats")
    if most is not None and most < least:
        raise ValueError(f"the counts of {match['repeat']} are in the wrong order")
    return least, most


def _checked_escape(token: str) -> str:
    """The token as the `regex` package writes it."""
    if re.fullmatch(r"\\[xuU]\{[0-9a-fA-F]+\}", token):
        return rf"\U{int(token[3:-1], 16):08x}"
    if re.match(r"\\(?![aftnrvsSpPxuU])[0-9a-zA-Z]", token):
        raise ValueError(f"{token} is not supported")
    return token


@functools.lru_cache(maxsize=1024)
def _matched_ranges(atom: str, flags: str) -> Ranges:
    """The code points that one character of a pattern, or a class, matches."""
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


def _write_group(
    writer: LarkWriter, group: Group, before: bool | None = None, after: bool | None = None
) -> str:
    """A terminal for the group, with its anchors resolved.

    `before` and `after` say whether any text may precede and follow it, as at the ends of a pattern
    without anchors. They are None in the middle of the pattern, where an anchor is refused.
    """
    options = []
    for items in map(list, group):
        left, right = before, after
        while left is not None and items[:1] == [_START]:
            left, items = False, items[1:]
        while right is not None and items[-1:] == [_END]:
            right, items = False, items[:-1]
        if _START in items or _END in items:
            raise ValueError("^ or $ stands inside it")
        items, anything = items or ['""'], [_character(writer) + "*"]
        parts = anything * bool(left and isinstance(items[0], str))
        for i, item in enumerate(items):
            ends = left if i == 0 else None, right if i == len(items) - 1 else None
            parts.append(item if isinstance(item, str) else _write_group(writer, item, *ends))
        options.append(" ".join(parts + anything * bool(right and isinstance(items[-1], str))))
    return writer.terminal(" | ".join(options))


def _character(writer: LarkWriter, ranges: Ranges = _EVERY_CHARACTER) -> str:
    return writer.terminal(_with_escapes(ranges))


def _quoted(writer: LarkWriter, inside: str) -> str:
    return writer.terminal(rf'"\"" {inside} "\""')


@functools.lru_cache(maxsize=4096)
def _with_escapes(ranges: Ranges) -> str:
    """A regex for one of these characters, plain or escaped."""
    options = []
    if plain := _within(ranges, _UNESCAPED):
        options.append("[" + "".join(rf"\x{{{a:X}}}-\x{{{b:X}}}" for a, b in plain) + "]")
    if short := [s for c, s in _SHORT_ESCAPES.items() if _within(ranges, ((ord(c), ord(c)),))]:
        options.append(rf"\\[{''.join(short)}]")
    if single := _within(ranges, _ONE_ESCAPE):
        options.append(rf"\\u{_hex(single, 4)}")
    for firsts, seconds in _surrogate_pairs(_within(ranges, _TWO_ESCAPES)):
        options.append(rf"\\u{_hex((firsts,), 4)}\\u{_hex(seconds, 4)}")
    return f"/{'|'.join(options) or '[a&&b]'}/"


def _within(ranges: Ranges, bounds: Ranges) -> Ranges:
    cut = ((max(a, first), min(b, last)) for first, last in bounds for a, b in ranges)
    return tuple((a, b) for a, b in cut if a <= b)


def _surrogate_pairs(ranges: Ranges) -> Iterator[tuple[tuple[int, int], Ranges]]:
    """Each run of first surrogates, with the second ones that may follow."""
    seconds: dict[tuple[int, int], list[tuple[int, int]]] = collections.defaultdict(list)
    for a, b in ranges:
        (first, low), (last, high) = divmod(a - 0x10000, 0x400), divmod(b - 0x10000, 0x400)
        first, last, low, high = 0xD800 + first, 0xD800 + last, 0xDC00 + low, 0xDC00 + high
        seconds[first, first].append((low, high if first == last else 0xDFFF))
        if last - first > 1:
            seconds[first + 1, last - 1].append((0xDC00, 0xDFFF))
        if last > first:
            seconds[last, last].append((0xDC00, high))
    return ((firsts, tuple(own)) for firsts, own in seconds.items())


def _hex(ranges: Ranges, digits: int) -> str:
    """A regex for these numbers, in either case."""
    size = 16 ** (digits - 1)
    if ranges == ((0, 16 * size - 1),):
        return f"[0-9a-fA-F]{{{digits}}}"
    firsts: dict[str, str] = collections.defaultdict(str)  # by what may follow them
    for digit in range(ranges[0][0] // size, ranges[-1][1] // size + 1):
        start = digit * size
        if own := tuple(
            (a - start, b - start) for a, b in _within(ranges, ((start, start + size - 1),))
        ):
            firsts[_hex(own, digits - 1) if digits > 1 else ""] += f"{digit:x}{digit:X}"
    options = [f"[{''.join(dict.fromkeys(own))}]{rest}" for rest, own in firsts.items()]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


# The pattern for each `format` that a schema may name.
_HEX = "[0-9a-fA-F]"

# RFC 3339. Python has neither a year 0 nor a leap second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+\-]{_CLOCK})"

_BYTE = "(?:[1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9\-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~\-]+"


def _units(letters: str) -> str:
    """A duration's numbers, for units that follow each other with no gap."""
    runs = (letters[i:j] for i in range(3) for j in range(i + 1, 4))
    return "(?:" + "|".join("".join(f"[0-9]+{unit}" for unit in run) for run in runs) + ")"


def _ipv6() -> str:
    """Eight groups, of which :: stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for before in range(8):
        room, endings = 7 - before, [""]
        endings += [f"(?:{group}:){{0,{room - 1}}}{group}"] if room >= 1 else []
        endings += [f"(?:{group}:){{0,{room - 2}}}{_IPV4}"] if room >= 2 else []
        options.append(f"{':'.join([group] * before)}::(?:{'|'.join(endings)})")
    return f"(?:{'|'.join(options)})"


def _uri() -> str:
    """RFC 3986."""

    def one(more: str) -> str:
        return rf"(?:[a-zA-Z0-9._~!$&'()*+,;=\-{more}]|%{_HEX}{{2}})"

    host = rf"(?:\[{_ipv6()}\]|{one('')}*)"
    with_host = f"//(?:{one(':')}*@)?{host}(?::[0-9]*)?(?:/{one(':@/')}*)?"
    path, query = f"/?(?:{one(':@')}{one(':@/')}*)?", f"{one(':@/?')}*"
    return rf"[a-zA-Z][a-zA-Z0-9+.\-]*:(?:{with_host}|{path})(?:\?{query})?(?:#{query})?"


FORMATS = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": f"P(?:{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
        "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(),
        "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    }.items()
}
