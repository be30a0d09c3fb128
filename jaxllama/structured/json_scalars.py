"""Lark for the strings, numbers and constants that a branch of a schema allows."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jaxllama.structured import json_numbers, json_patterns, json_strings
from jaxllama.structured.json_formats import FORMATS
from jaxllama.structured.lark_writer import LarkWriter, repeated
from jaxllama.structured.schema_branches import Branch

_CONSTANTS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


def scalar(writer: LarkWriter, branch: Branch, kind: str) -> str | None:
    """A terminal or a `%json`, or None if no value of that kind fits."""
    values = branch.values(kind)
    if values == []:
        return None
    if kind == "string":
        return _string(writer, branch, values)
    if kind in _CONSTANTS:
        return writer.terminal(" | ".join(f'"{json.dumps(v)}"' for v in values or _CONSTANTS[kind]))
    return _number(writer, branch, values, kind == "integer")


def one_of(writer: LarkWriter, texts: list[str]) -> str:
    """A terminal for these strings."""
    options = " | ".join(json_strings.literal(writer, text) or '""' for text in texts)
    return json_strings.quoted(writer, writer.terminal(options))


def _string(writer: LarkWriter, branch: Branch, values: list[str] | None) -> str | None:
    least, most = branch.counts("minLength", "maxLength")
    patterns = [*branch.every("pattern"), *(FORMATS[name] for name in branch.every("format"))]
    terminals = [json_patterns.matches(writer, pattern) for pattern in dict.fromkeys(patterns)]
    if most is not None and least > most:
        return None
    if values is not None:
        kept = [v for v in values if least <= len(v) <= (len(v) if most is None else most)]
        for terminal in terminals:
            found = writer.matching(terminal, map(json.dumps, kept))
            kept = [value for value in kept if json.dumps(value) in found]
        return one_of(writer, kept) if kept else None
    if least or most is not None or not patterns:
        inside = repeated(json_strings.character(writer), least, most)
        terminals.append(json_strings.quoted(writer, inside))
    terminal = writer.terminal(" & ".join(terminals))
    return terminal if not patterns or writer.can_match(terminal) else None


def _number(
    writer: LarkWriter, branch: Branch, values: list[float] | None, is_integer: bool
) -> str | None:
    def bounds(keyword: str, inward: int = 0) -> Iterator[Decimal]:
        for bound in branch.every(keyword):
            # What lies in less of a range is valid, so one that could be rounded is narrowed.
            widest = 2**64 if is_integer else 1e308
            if branch.every("multipleOf") or isinstance(bound, int) != is_integer:
                widest = json_numbers.EXACT
            bound = max(-widest, min(bound, widest))
            if inward and is_integer and isinstance(bound, int):
                bound += inward
            elif inward:  # a text just inside an exclusive bound would be read as the bound
                bound = math.nextafter(bound, inward * math.inf)
            yield _decimal(bound)

    low = max([*bounds("minimum"), *bounds("exclusiveMinimum", 1)], default=-json_numbers.LARGEST)
    high = min([*bounds("maximum"), *bounds("exclusiveMaximum", -1)], default=json_numbers.LARGEST)
    steps = [Fraction(_decimal(step)) for step in [*branch.every("multipleOf"), *[1] * is_integer]]
    if values is not None:
        kept = [v for v in values if low <= _decimal(v) <= high]
        kept = [v for v in kept if not any(Fraction(_decimal(v)) % step for step in steps)]
        options = [_exactly(int(value) if is_integer else value) for value in kept]
        return writer.terminal(" | ".join(options)) if options else None
    if not branch.every("multipleOf"):
        if is_integer:
            low, high = Decimal(math.ceil(low)), Decimal(math.floor(high))
        return (
            writer.terminal(f"/{json_numbers.between(low, high, is_integer)}/")
            if low <= high
            else None
        )
    # Only llguidance can write an automaton that divides.
    step = Fraction(
        math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
    )
    first, last = math.ceil(Fraction(low) / step), math.floor(Fraction(high) / step)
    schema: dict[str, Any] = {"type": "integer" if is_integer else "number"}
    as_json = int if step.denominator == 1 else float
    schema["multipleOf"] = as_json(step)
    if low > -json_numbers.LARGEST:
        schema["minimum"] = as_json(first * step)
    if high < json_numbers.LARGEST:
        schema["maximum"] = as_json(last * step)
    return f"%json {json.dumps(schema)}" if first <= last else None


def _exactly(value: float) -> str:
    if isinstance(value, int):
        return f'"{value}"'
    return f"/{json_numbers.between(_decimal(value), _decimal(value), False)}/"


def _decimal(value: float) -> Decimal:
    return Decimal(repr(value))
