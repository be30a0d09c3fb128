"""Terminals for the JSON numbers that fit a schema's bounds, with or without an exponent.

llguidance's `%json` forbids exponents under any bound, so that a model's `1e-5` would become `1`.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jaxllama.structured.backend import validate
from jaxllama.structured.lark_writer import LarkWriter

EXACT = 2**53  # most readers of JSON hold numbers as doubles
_LARGEST = Decimal("1e308")  # Much more would be read as infinity.
_SMALLEST_PLAIN = Decimal("1e-25")  # Each zero after the point nests the regex a level deeper.
# With no bound to compare, an exponent may follow any number that it cannot make infinite.
_ANY_MANTISSA = r"-?(?:0|[1-9][0-9]{0,199})(?:\.[0-9]+)?[eE](?:-[0-9]+|\+?0*[0-9]{1,2})"
_WITH_FRACTION = r"-?[0-9]{1,9}\.[0-9]{0,5}[1-9]"  # too short to be rounded to an integer


def bounds(every: Callable[[str], list[Any]], is_integer: bool) -> tuple[Decimal, Decimal]:
    """The least and the greatest number that may be written. `every` gives a keyword's values."""

    def given(keyword: str, inward: int, is_exclusive: bool) -> Iterator[Decimal]:
        for bound in every(keyword):
            # What lies in less of a range is valid, so one that could be rounded is narrowed.
            widest = 2**64 if is_integer else 1e308
            if every("multipleOf") or isinstance(bound, int) != is_integer:
                widest = EXACT
            bound = (
                math.inf * inward if bound * inward > widest else max(-widest, min(bound, widest))
            )
            if is_exclusive and is_integer and isinstance(bound, int):
                bound += inward
            elif is_exclusive:  # a text just inside an exclusive bound would be read as the bound
                bound = math.nextafter(bound, inward * math.inf)
            yield _decimal(bound)

    lows = [*given("minimum", 1, False), *given("exclusiveMinimum", 1, True)]
    highs = [*given("maximum", -1, False), *given("exclusiveMaximum", -1, True)]
    return max(lows, default=-_LARGEST), min(highs, default=_LARGEST)


@functools.lru_cache(maxsize=256)
def check_step(step: float) -> None:
    """Refuses a `multipleOf` with more digits than llguidance can divide by."""
    validate(f"start: %json {json.dumps({'multipleOf': step})}")


def may_fit(every: Callable[[str], list[Any]]) -> bool:
    """False only if the bounds leave no number at all."""
    lows = [(n, False) for n in every("minimum")] + [(n, True) for n in every("exclusiveMinimum")]
    highs = [(n, True) for n in every("maximum")] + [(n, False) for n in every("exclusiveMaximum")]
    return not lows or not highs or max(lows) < min(highs)


def number(
    writer: LarkWriter,
    every: Callable[[str], list[Any]],
    values: list[float] | None,
    is_integer: bool,
) -> str | None:
    """A terminal or a `%json`, or None if no number fits."""
    low, high = bounds(every, is_integer)
    needs_fraction = {"type": "integer"} in every("excluded")
    if low > high or (needs_fraction and is_integer):
        return None
    step = _step(every, is_integer)
    if values is not None:
        kept = [v for v in values if low <= _decimal(v) <= high]
        kept = [v for v in kept if not (step and Fraction(_decimal(v)) % step)]
        kept = [v for v in kept if v % 1 or not needs_fraction]
        options = [_exactly(int(value) if is_integer else value) for value in kept]
        return writer.terminal(" | ".join(options)) if options else None
    if needs_fraction:
        terminal = writer.terminal(f"/{_between(low, high, False)}/ & /{_WITH_FRACTION}/")
        return terminal if not step and writer.can_match(terminal) else None
    if not every("multipleOf"):
        if is_integer:
            low, high = Decimal(math.ceil(low)), Decimal(math.floor(high))
        return writer.terminal(f"/{_between(low, high, is_integer)}/") if low <= high else None
    # Only llguidance can write an automaton that divides.
    first, last = math.ceil(Fraction(low) / step), math.floor(Fraction(high) / step)
    schema: dict[str, Any] = {"type": "integer" if is_integer else "number"}
    as_json = int if step.denominator == 1 else float
    schema["multipleOf"] = as_json(step)
    if low > -_LARGEST:
        schema["minimum"] = as_json(first * step)
    if high < _LARGEST:
        schema["maximum"] = as_json(last * step)
    return f"%json {json.dumps(schema)}" if first <= last else None


def listed(every: Callable[[str], list[Any]], is_integer: bool, most: int) -> list[float] | None:
    """The numbers that fit the bounds and `multipleOf`, or None if there are more than `most`."""
    low, high = map(Fraction, bounds(every, is_integer))
    if not (step := _step(every, is_integer)):
        return [float(low)] if low == high else None
    first, last = math.ceil(low / step), math.floor(high / step)
    return [float(i * step) for i in range(first, last + 1)] if last - first < most else None


def _step(every: Callable[[str], list[Any]], is_integer: bool) -> Fraction:
    """What each number is a multiple of, or 0 if there is no such rule."""
    steps = [Fraction(_decimal(step)) for step in [*every("multipleOf"), *[1] * is_integer]]
    if not steps:
        return Fraction(0)
    numerators, denominators = zip(*(step.as_integer_ratio() for step in steps), strict=True)
    return Fraction(math.lcm(*numerators), math.gcd(*denominators))


def _exactly(value: float) -> str:
    if isinstance(value, int):
        return f'"{value}"'
    return f"/{_between(_decimal(value), _decimal(value), False)}/"


def _decimal(value: float) -> Decimal:
    return Decimal(repr(value))


@functools.lru_cache(maxsize=256)
def _between(low: Decimal, high: Decimal, is_integer: bool) -> str:
    """A regex, with both bounds included. An integer has only digits, so that it parses as one."""
    options = [_ANY_MANTISSA] if not is_integer and (low, high) == (-_LARGEST, _LARGEST) else []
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
