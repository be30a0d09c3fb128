"""Regexes for the JSON numbers in a range, with or without an exponent."""

import functools
from collections.abc import Iterator
from decimal import Decimal

EXACT = 2**53  # most readers of JSON hold numbers as doubles
LARGEST = Decimal("1e308")  # Much more would be read as infinity.
_SMALLEST_PLAIN = Decimal("1e-25")  # Each zero after the point nests the regex a level deeper.
# With no bound to compare, an exponent may follow any number that it cannot make infinite.
_ANY_MANTISSA = r"-?(?:0|[1-9][0-9]{0,199})(?:\.[0-9]+)?[eE](?:-[0-9]+|\+?0*[0-9]{1,2})"


@functools.lru_cache(maxsize=256)
def between(low: Decimal, high: Decimal, is_integer: bool) -> str:
    """Both bounds count. An integer has only digits, so that every reader takes it for one."""
    options = [_ANY_MANTISSA] if not is_integer and (low, high) == (-LARGEST, LARGEST) else []
    for sign, least, most in _by_sign(low, high):
        options += [sign + own for own in _magnitudes(least, most, is_integer)]
    return "|".join(options)


def _by_sign(low: Decimal, high: Decimal) -> Iterator[tuple[str, Decimal, Decimal]]:
    if high >= 0:
        yield "", max(low, Decimal(0)), high
    if low < 0:
        yield "-", max(-high, Decimal(0)), -low


def _magnitudes(low: Decimal, high: Decimal, is_integer: bool) -> Iterator[str]:
    if high >= _SMALLEST_PLAIN:
        yield _plain(low and max(low, _SMALLEST_PLAIN), high, not is_integer)
    elif not low:
        yield _plain(low, low, not is_integer)
    if is_integer or not high:
        return
    # One digit before the point, as every program writes it.
    first, last = low.adjusted() if low else -999, high.adjusted()
    least, most = _digits(low.scaleb(-first), 1) or "1", _digits(high.scaleb(-last), 1)
    spans = [(first, first, least, None), (first + 1, last - 1, "1", None), (last, last, "1", most)]
    for start, end, lower, upper in [(first, last, least, most)] if first == last else spans:
        if start <= end:
            signed = _by_sign(Decimal(start), Decimal(end))
            exponents = (f"{sign or '[+]?'}0*{_plain(a, b, False)}" for sign, a, b in signed)
            yield f"{_rest(lower, upper, 1, True)}[eE](?:{'|'.join(exponents)})"


def _plain(low: Decimal, high: Decimal, has_fraction: bool) -> str:
    fewest, most = (len(str(int(bound))) for bound in (low, high))
    lower, upper = _digits(low, fewest), _digits(high, most)
    if fewest == most:
        return _rest(lower, upper, most, has_fraction)
    options = [_rest(lower, None, fewest, has_fraction), _rest("1", upper, most, has_fraction)]
    if most - fewest > 1:
        options.append(f"[1-9][0-9]{{{fewest},{most - 2}}}{_rest('', None, 0, has_fraction)}")
    return f"(?:{'|'.join(options)})"


def _digits(bound: Decimal, whole: int) -> str:
    """With `whole` of them before the point, which is left out, as are the zeros at the end."""
    before, _, after = f"{bound:f}".partition(".")
    return (before.zfill(whole) + after).rstrip("0")


def _rest(low: str, high: str | None, whole: int, has_fraction: bool) -> str:
    """The digits that remain, between those that remain of each bound. None is no upper bound.

    `whole` of them come before the point. Below zero, the point and a digit have been written.
    """
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        if whole < 0:
            return f"{digit}*"
        return f"{digit}{{{whole}}}" * bool(whole) + rf"(?:\.{digit}+)?" * has_fraction

    def then(lower: str, upper: str | None) -> str:
        return _rest(lower, upper, whole - 1, has_fraction)

    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    if first == last:
        options = [f"{first}{then(low[1:], high and high[1:])}"]
    else:
        options = [f"{first}{then(low[1:], None)}", f"{last}{then('', high and high[1:])}"]
        options += [f"[{first + 1}-{last - 1}]{then('', None)}"] if last - first > 1 else []
    point, may_end = r"\." * (whole == 0), whole <= 0 and not low
    return f"(?:{point}(?:{'|'.join(options)}))?" if may_end else f"{point}(?:{'|'.join(options)})"
