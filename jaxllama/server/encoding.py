"""A reply as bytes. With log-probabilities it can have gigabytes, so it comes in pieces.

`json.dumps` holds Python's lock until it returns, and every other request would wait for it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxllama.server.replies import Json, Reply
from jaxllama.utils import strict_json

DONE = b"data: [DONE]\n\n"
PIECE_BYTES = 2**16  # only the last piece is shorter
_ITEMS_AT_ONCE = 256


def events(small: Iterable[Json]) -> bytes:
    return "".join(f"data: {strict_json.dumps(event)}\n\n" for event in small).encode()


def whole_in_pieces(reply: Reply) -> Iterator[bytes]:
    yield from _gathered(_parts(reply.whole()))


def opening_in_pieces(reply: Reply) -> Iterator[bytes]:
    """A stream's first events, which may echo every prompt."""
    each = (("data: ", *_parts(event), "\n\n") for event in reply.first_events())
    yield from _gathered(part for parts in each for part in parts)


def _gathered(parts: Iterable[str]) -> Iterator[bytes]:
    piece = bytearray()
    for part in parts:
        piece += part.encode()
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _parts(value: Any, key: str = "") -> Iterator[str]:
    """Apart from the choices, a long list has a small item for each token."""
    if isinstance(value, dict):
        yield "{"
        for i, (name, item) in enumerate(value.items()):
            yield f"{', ' if i else ''}{strict_json.dumps(name)}: "
            yield from _parts(item, name)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for i in range(0, len(value), 1 if key == "choices" else _ITEMS_AT_ONCE):
            yield ", " if i else ""
            if key == "choices":
                yield from _parts(value[i])
            else:
                yield strict_json.dumps(value[i : i + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield strict_json.dumps(value)
