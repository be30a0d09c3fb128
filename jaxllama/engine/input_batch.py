"""Lays pieces of rows end to end, as the flat arrays that a step takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxllama.ops import Ragged

PADDING = -1  # the token that the embedding turns into zeros


class Piece(NamedTuple):
    tokens: Sequence[int] = ()
    start: int = 0  # the position of the first
    pages: Sequence[int] = ()  # of the row, at least up to the last
    decoding: bool = False
    pages_behind: int = 0  # that come before `pages`, and that none of the tokens can see


class BatchShape(NamedTuple):
    """In each replica."""

    tokens: int
    rows: int
    pages: int  # of the longest row


class Batch(NamedTuple):
    tokens: Int[Array, " tokens"]
    rows: Ragged


def pack(pieces: Sequence[Sequence[Piece]], shape: BatchShape) -> Batch:
    """From each replica's pieces, of which the i-th becomes its row i."""
    replicas = len(pieces)
    tokens = np.full((replicas, shape.tokens), PADDING, np.int32)
    offset, size, start = np.zeros((3, replicas, shape.rows), np.int32)
    table = np.zeros((replicas, shape.rows, shape.pages), np.int32)
    decoding = np.zeros((replicas, shape.rows), bool)
    for replica, own in enumerate(pieces):
        filled = 0
        for row, piece in enumerate(own):
            at = replica, row
            tokens[replica, filled : filled + len(piece.tokens)] = piece.tokens
            offset[at], size[at], start[at] = filled, len(piece.tokens), piece.start
            first, decoding[at] = piece.pages_behind, piece.decoding
            table[at][first : first + len(piece.pages)] = piece.pages
            filled += len(piece.tokens)
    fields: list[Any] = [
        x.reshape(-1, *x.shape[2:]) for x in (offset, size, start, table, decoding)
    ]
    return Batch(tokens.ravel(), Ragged(*fields))  # type: ignore[arg-type]
