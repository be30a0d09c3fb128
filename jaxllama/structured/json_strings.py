"""Terminals for the inside of a JSON string, in which a character may have any of its spellings."""

import collections
import functools
from collections.abc import Iterator

from jaxllama.structured.lark_writer import LarkWriter

Ranges = tuple[tuple[int, int], ...]  # of code points, each from its first to its last

EVERY_CHARACTER: Ranges = ((0, 0x10FFFF),)
# A surrogate is only half of a character, and text with a lone one cannot be saved as UTF-8.
_ONE_ESCAPE = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_ESCAPES = ((0x10000, 0x10FFFF),)
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ('"', r"\\", r"\/", *"bfnrt"), strict=True))


def character(writer: LarkWriter, ranges: Ranges = EVERY_CHARACTER) -> str:
    return writer.terminal(_spellings(ranges))


def literal(writer: LarkWriter, text: str) -> str:
    return " ".join(character(writer, ((ord(c), ord(c)),)) for c in text)


def quoted(writer: LarkWriter, inside: str) -> str:
    return writer.terminal(rf'"\"" {inside} "\""')


@functools.lru_cache(maxsize=4096)
def _spellings(ranges: Ranges) -> str:
    options = []
    if plain := _within(ranges, _UNESCAPED):
        options.append("[" + "".join(rf"\x{{{a:X}}}-\x{{{b:X}}}" for a, b in plain) + "]")
    if short := [s for c, s in _SHORT_ESCAPES.items() if _within(ranges, ((ord(c), ord(c)),))]:
        options.append(rf"\\[{''.join(short)}]")
    if single := _within(ranges, _ONE_ESCAPE):
        options.append(rf"\\u{_hex(single, 4)}")
    for firsts, seconds in _pairs(_within(ranges, _TWO_ESCAPES)):
        options.append(rf"\\u{_hex((firsts,), 4)}\\u{_hex(seconds, 4)}")
    return f"/{'|'.join(options) or '[a&&b]'}/"


def _within(ranges: Ranges, bounds: Ranges) -> Ranges:
    cut = ((max(a, first), min(b, last)) for first, last in bounds for a, b in ranges)
    return tuple((a, b) for a, b in cut if a <= b)


def _pairs(ranges: Ranges) -> Iterator[tuple[tuple[int, int], Ranges]]:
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
