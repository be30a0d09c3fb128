"""JSON that every reader takes alike. Python's own allows NaN, repeated keys and any nesting."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

from jaxllama.errors import PromptError

MOST_LEVELS = 100
TOO_DEEP = f"Lists and objects are nested over the limit of {MOST_LEVELS} levels. Flatten them."


def dumps(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """Like `json.dumps`, with null for NaN and the infinities."""
    try:
        return json.dumps(value, default=default, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), default=default, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclasses.dataclass(frozen=True)
class _Repeated:
    key: str


def marking_repeats(pairs: list[tuple[str, Any]]) -> Any:
    """An `object_pairs_hook`. It leaves the refusal to `check`, whose caller knows the place."""
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            return _Repeated(key)
        value[key] = item
    return value


def check(value: Any) -> None:
    """Refuses a marked key, and nesting that would later overflow the stack."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, _Repeated):
                raise PromptError(f"{item.key!r:.60} is given twice. Remove one.")
            if isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        if not inner:
            return
        level = inner
    raise PromptError(TOO_DEEP)
