"""Narrows the schemas for which llguidance would allow a value that is not valid."""

import json
import math
import re
from typing import Any

_ESCAPE_OR_NEGATION = re.compile(r"\\.|\[\^([\]-]?)", re.DOTALL)


def narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """One schema, whose parts are narrowed already. All that it then allows was valid before."""
    schema = _without_whole_exclusive_bound(schema, "exclusiveMinimum", "minimum", 1)
    schema = _without_whole_exclusive_bound(schema, "exclusiveMaximum", "maximum", -1)
    if isinstance(pattern := schema.get("pattern"), str):
        return schema | {"pattern": _ESCAPE_OR_NEGATION.sub(_excluding_a_control, pattern)}
    return schema


def escapes_for(schema: dict[str, Any]) -> dict[str, str]:
    """Spelled with \\u, a key could come again, with any value. Only control characters need it."""
    has_control = re.search(r"\\u00[01]|\\u007f", json.dumps(schema))
    return {} if has_control else {"json_allowed_escapes": 'nrbtf\\"'}


def _without_whole_exclusive_bound(
    schema: dict[str, Any], exclusive: str, inclusive: str, inward: int
) -> dict[str, Any]:
    """llguidance allows such a bound itself where the opposite one has the same whole part."""
    edge = schema.get(exclusive)
    if not isinstance(edge, int | float) or edge % 1 or inward * edge < 0:
        return schema
    opposite = ("maximum", "exclusiveMaximum") if inward > 0 else ("minimum", "exclusiveMinimum")
    bounds = [bound for key in opposite if isinstance(bound := schema.get(key), int | float)]
    gap = min((inward * (bound - edge) for bound in bounds), default=1)
    if not 0 < gap < 1:
        return schema
    digits = 6 - math.floor(math.log10(gap))
    inside = round(edge + inward * 10.0**-digits, digits)
    if isinstance(given := schema.get(inclusive), int | float):
        inside = max(inside, given) if inward > 0 else min(inside, given)
    return {key: value for key, value in schema.items() if key != exclusive} | {inclusive: inside}


def _excluding_a_control(match: re.Match[str]) -> str:
    """To a class that has every control character, llguidance adds the quote and the backslash."""
    if match[1] is None:
        return match[0]
    return r"[^\x01" + (match[1] and f"\\{match[1]}")
