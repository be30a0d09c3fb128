"""A reply as bytes. One with log-probabilities can have gigabytes, and is made a block at a time.

`json.dumps` holds the GIL until it returns, and every other request would wait for it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxllama.server.fields import Json
from jaxllama.utils import strict_json

BLOCK_BYTES = 2**16  # only the last block is shorter
_ITEMS_AT_ONCE = 256
_OF_LARGE_ITEMS = ("choices", "data")


def encode_events(events: Iterable[Json]) -> bytes:
    return "".join(f"{_head(event)}{strict_json.dumps(event)}\n\n" for event in events).encode()


def encode_whole(whole: Callable[[], Json]) -> Iterator[bytes]:
    """`whole` is called by the thread that asks for the first block."""
    yield from _gathered(_parts(whole()))


def encode_opening(first_events: Callable[[], list[Json]]) -> Iterator[bytes]:
    """A stream's first events, which may echo every prompt."""
    each = ((_head(event), *_parts(event), "\n\n") for event in first_events())
    yield from _gathered(part for parts in each for part in parts)


def _head(event: Json) -> str:
    """The protocols whose events have a type also name them by it."""
    return f"event: {event['type']}\ndata: " if "type" in event else "data: "


def _gathered(parts: Iterable[str]) -> Iterator[bytes]:
    block = bytearray()
    for part in parts:
        block += part.encode()
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)


def _parts(value: Any, key: str = "") -> Iterator[str]:
    """Apart from `_OF_LARGE_ITEMS`, a long list has a small item for each token."""
    if isinstance(value, dict):
        yield "{"
        for i, (name, item) in enumerate(value.items()):
            yield f"{', ' if i else ''}{strict_json.dumps(name)}: "
            yield from _parts(item, name)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for i in range(0, len(value), 1 if key in _OF_LARGE_ITEMS else _ITEMS_AT_ONCE):
            yield ", " if i else ""
            if key in _OF_LARGE_ITEMS:
                yield from _parts(value[i])
            else:
                yield strict_json.dumps(value[i : i + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield strict_json.dumps(value.tolist() if isinstance(value, np.ndarray) else value)
