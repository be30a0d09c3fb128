"""Terminals for the JSON strings that fit a schema's lengths, `pattern` and `format`.

JSON can write one character in several ways, such as `é` and `\\u00e9`, and a schema speaks of the
character. So each literal and each pattern is rewritten to accept all of its escapes.

JavaScript, Python and Rust disagree on a few characters, such as whether `é` is in `\\w`. A pattern
that must match allows what all of them allow. One that must not match is read `loosely`, as
allowing what any of them does.
"""

import collections
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxllama.errors import SettingError
from jaxllama.structured.backend import (
    MAX_REPEATS,
    accepts,
    check_level,
    check_regex,
    check_size,
    compiled_for_bytes,
    unenforceable,
)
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
_ONE_SPELLING = r'"(?:[^"\\\x00-\x1f]|\\["\\]|\\u00[01][0-9a-f])*"'  # of each string
_BYTE_CHARACTERS = 40  # what following one byte counts as, against the size limit

# The syntax of a pattern.
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u.{4}|U.{8}|.)"
_TOKEN = re.compile(
    rf"""
    {_ESCAPE} | \[\^?\]? | \(\?P?<\w+> |
    \(\?[=!] | \(\?(?P<flags>[imsuxU-]*)(?P<scope>[:)]) | \(\? |
    (?P<repeat> [*+?] | \{{\ *(?P<least>\d+)\ *(?:,\ *(?P<most>\d*)\ *)?\}} )\?? | .
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|\[\^?\]?|.", re.DOTALL)
# Only in Rust does a class nest. In JavaScript, a [ inside one is a character.
_NESTED = re.compile(r"(?:\\.|[^\\\]])*?(?:\[:\^?[a-z]+:\]|(?:&&|--|~~)\[)", re.DOTALL)
_SET = re.compile(r"\\[dDwWsSpP]")
_START, _END, _LAST_LINE_END = "^", "$", "$\n"  # Python's $ also matches before a last \n
_ANCHORS = {"^": _START, r"\A": _START, "$": _END, r"\z": _END, r"\Z": _END}
_JAVASCRIPT = {"d": "0-9", "w": "0-9a-zA-Z_", "s": r"\t-\r\p{Zs}\u2028\u2029\ufeff"}
# Which other characters are in \w depends on the engine, and on its version of Unicode.
_UNICODE = {"d": r"\p{Nd}", "w": r"0-9a-zA-Z_\x80-\U0010ffff", "s": r"\s\x1c-\x1f"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CHUNK = 2**14  # code points

# Alternatives, each a list of items. An item is Lark, an anchor, a look-ahead, or a group that is
# not repeated.
Group = list[list[Any]]


class _LookAhead(NamedTuple):
    group: Group
    is_negative: bool


def string(
    writer: LarkWriter,
    patterns: Sequence[str],
    least: int,
    most: int | None,
    values: list[str] | None,
    excluded: Sequence[dict[str, Any]],
) -> str | None:
    """A terminal for the strings that fit, among `values` if given. None if none does.

    Each of `excluded` has a `pattern` or an `enum` that they must not fit.
    """
    if most is not None and least > most:
        return None
    terminals = [_containing(writer, pattern, False) for pattern in dict.fromkeys(patterns)]
    if least or most is not None or not patterns:
        terminals.append(repeated(_character(writer), least, most))
    for own in excluded:
        is_listed = "enum" in own
        unwanted = (
            _one_of(writer, own["enum"]) if is_listed else _containing(writer, own["pattern"], True)
        )
        terminals.append(f"~{unwanted}")
    terminal = _quoted(writer, writer.terminal(" & ".join(terminals)))
    is_plain = not patterns and not excluded
    if values is None:
        return terminal if is_plain or writer.can_match(terminal) else None
    kept = [v for v in values if least <= len(v) <= (len(v) if most is None else most)]
    kept = kept if is_plain else writer.matching(terminal, kept)
    return one_of(writer, kept) if kept else None


def one_of(writer: LarkWriter, texts: list[str]) -> str:
    """A terminal for these strings."""
    return _quoted(writer, _one_of(writer, texts))


def _one_of(writer: LarkWriter, texts: list[str]) -> str:
    each = (" ".join(_character(writer, ((ord(c), ord(c)),)) for c in text) for text in texts)
    return writer.terminal(" | ".join(option or '""' for option in each))


def listed(writer: LarkWriter, terminal: str, most: int) -> list[str] | None:
    """The strings that the terminal matches, or None if there are more than `most`."""
    lark = writer.grammar(writer.terminal(f"{terminal} & /{_ONE_SPELLING}/"))
    writer.spend(len(lark) // 8)
    found: list[str] = []
    # Each of these leads to strings of its own. Going by breadth shows soon if there are many.
    begun = collections.deque([(compiled_for_bytes(lark), b'"')])
    while begun and len(found) + len(begun) <= most:
        writer.spend(_BYTE_CHARACTERS)
        before, text = begun.popleft()
        (state := before.deep_copy()).consume_token(text[-1])
        if state.is_accepting():
            found.append(json.loads(text))
            continue
        mask = int.from_bytes(state.compute_bitmask(), "little")
        if state.is_error():
            raise unenforceable(state.get_error())
        begun += [(state, text + bytes([byte])) for byte in range(255) if mask >> byte & 1]
    return None if begun else found


def any_string(writer: LarkWriter) -> str:
    return _quoted(writer, _any_text(writer))


@functools.lru_cache(maxsize=1024)
def check_pattern(pattern: str) -> None:
    check_regex(pattern)
    containing(LarkWriter(), pattern)


def is_found(pattern: str, text: str, loosely: bool) -> bool:
    return accepts(_compiled(pattern, loosely), json.dumps(text))


@functools.lru_cache(maxsize=128)
def _compiled(pattern: str, loosely: bool) -> Any:
    writer = LarkWriter()
    return compiled_for_bytes(writer.grammar(containing(writer, pattern, loosely)))


def containing(writer: LarkWriter, pattern: str, loosely: bool = False) -> str:
    """A terminal for the strings in which the pattern is found."""
    return _quoted(writer, _containing(writer, pattern, loosely))


def _containing(writer: LarkWriter, pattern: str, loosely: bool) -> str:
    try:
        parser = _PatternParser(writer, pattern + ")")
        group = parser.group("", 0, loosely)
        if not parser.is_done:
            raise ValueError("unopened group")
        return _write_group(writer, group, _any_text(writer), _any_text(writer))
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

    def group(self, flags: str, level: int, loosely: bool) -> Group:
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
                raise ValueError("it has a look-behind or an unknown flag")
            elif token in ("(?=", "(?!"):
                check_level(sum(isinstance(item, _LookAhead) for item in items))
                is_negative = token == "(?!"
                ahead = self.group(flags, level + 1, loosely != is_negative)
                items.append(_LookAhead(ahead, is_negative))
            elif token.startswith("("):
                own = _changed_flags(flags, match["flags"] or "")
                items.append(self.group(own, level + 1, loosely))
            elif match["repeat"] == "?" and items and isinstance(items[-1], list):
                items[-1].append([])  # so that it may still hold an anchor
            elif match["repeat"] and items:
                items[-1] = repeated(_write_group(self._writer, [items[-1:]]), *_counts(match))
            elif match["repeat"] or self._text.startswith("{,", match.start()):
                raise ValueError(f"{token} repeats nothing, or its count is not a number")
            elif token in _ANCHORS:
                items.append(_LAST_LINE_END if loosely and token == "$" else _ANCHORS[token])
            elif "x" in flags and token == "#":
                self._at = (self._text[:-1] + "\n").index("\n", self._at)
            elif not ("x" in flags and token.isspace()):
                atom = self._class(token) if token.startswith("[") else _checked_escape(token)
                items.append(_character(self._writer, _agreed_ranges(atom, flags, loosely)))
        return options

    def _class(self, opening: str) -> str:
        """As the `regex` package writes it."""
        if _NESTED.match(self._text, self._at):
            return self._nested_class(opening)
        tokens = [r"\]"] * opening.endswith("]")
        while (token := self._next(_IN_CLASS, "class")[0]) != "]":
            if token.startswith("["):
                token, self._at = "[", self._at - len(token) + 1
            tokens.append(re.escape(token) if token in "[^&|~" else token)
        parts: list[str] = []
        is_open = False  # whether a range can start at the last part
        for i, token in enumerate(tokens):
            may_end = i + 1 < len(tokens) and not _SET.match(tokens[i + 1])
            is_dash = token == "-" and is_open and may_end
            is_open = not (is_dash or parts[-1:] == ["-"] or _SET.match(token))
            parts.append("-" if is_dash else r"\-" if token == "-" else _checked_escape(token))
        return f"{opening.rstrip(']')}{''.join(parts)}]"

    def _nested_class(self, opening: str) -> str:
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
    if re.match(r"\\(?![aftnrvdDwWsSpPxuU])[0-9a-zA-Z]", token):
        raise ValueError(f"{token} is not supported")
    return token


@functools.lru_cache(maxsize=1024)
def _agreed_ranges(atom: str, flags: str, loosely: bool) -> Ranges:
    """The code points that the atom matches in every engine, or in any if `loosely`."""

    def reading(sets: dict[str, str]) -> Ranges:
        def written_out(escape: re.Match[str]) -> str:
            own = sets.get(escape[1].lower())
            return f"[{'^' * escape[1].isupper()}{own}]" if own else escape[0]

        return _matched_ranges(re.sub(r"\\(.)", written_out, atom, flags=re.DOTALL), flags)

    if atom == "." and "s" not in flags and not loosely:
        atom = r"[^\n\r\u2028\u2029]"
    first, second = reading(_JAVASCRIPT), reading(_UNICODE)
    if first == second:
        return first
    return (
        _inverse(_within(_inverse(first), _inverse(second))) if loosely else _within(first, second)
    )


def _inverse(ranges: Ranges) -> Ranges:
    gaps = itertools.pairwise([(-1, -1), *ranges, (0x110000, 0x110000)])
    return tuple((a + 1, b - 1) for (_, a), (b, _) in gaps if b - a > 1)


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
    writer: LarkWriter, group: Group, before: str | None = None, after: str | None = None
) -> str:
    """A terminal for the group, with its anchors and look-aheads resolved.

    `before` and `after` are Lark for all the text that may precede and follow it. They are None in
    the middle of the pattern, where an anchor or a look-ahead is refused.
    """
    options = []
    for items in map(list, group):
        left, right = before, after
        while left is not None and items[:1] == [_START]:
            left, items = "", items[1:]
        while right is not None and items[-1:] in ([_END], [_LAST_LINE_END]):
            is_loose = items.pop() == _LAST_LINE_END and right
            right = _character(writer, ((10, 10),)) + "?" if is_loose else ""
        for i, item in enumerate(items):
            if isinstance(item, _LookAhead):
                if right is None:
                    raise ValueError("a look-ahead is repeated, or is in a group that is not last")
                start = "" if (i, left) == (0, "") else None
                rest = _write_group(writer, [items[i + 1 :]], start, right)
                ahead = _write_group(writer, item.group, start, _any_text(writer))
                both = writer.terminal(f"{rest} & {'~' * item.is_negative}{ahead}")
                items, right = [*items[:i], both], ""
                break
        if any(anchor in items for anchor in (_START, _END, _LAST_LINE_END)):
            raise ValueError("^ or $ stands inside it")
        items = items or ['""']
        parts = [left] if left and isinstance(items[0], str) else []
        for i, item in enumerate(items):
            ends = left if i == 0 else None, right if i == len(items) - 1 else None
            parts.append(item if isinstance(item, str) else _write_group(writer, item, *ends))
        options.append(" ".join([*parts, right] if right and isinstance(items[-1], str) else parts))
    return writer.terminal(" | ".join(options))


def _any_text(writer: LarkWriter) -> str:
    return _character(writer) + "*"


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
