"""Matmuls of a few tokens with int4 matrices, on tensor cores.

A program unpacks a tile of one matrix's rows, once for all of its tokens. Matrices that take the
same input share a launch.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxllama.ops.gpu import pallas
from jaxllama.ops.gpu.pallas import SMALLEST_TILE, Grid, Ref, Tiles, divide
from jaxllama.ops.quantized import GROUP, ZERO_STEPS, Int4Weight
from jaxllama.utils.arithmetic import ceil_div

MOST_TOKENS = 64  # with more, unpacking a whole matrix for XLA's matmul repays its cost
_TOKEN_TILE = 32  # at most
_MOST_SPLITS = 8
_BYTES = GROUP // 2  # in a group
# Under these bits, a code in bits 16 to 19 makes the float 128 + code. A GPU's instruction for
# converting an integer is several times slower.
_FLOAT_128 = 0x43000000


def matmul(
    x: Float[Array, "tokens in"], weights: Sequence[Int4Weight], tiles: Tiles
) -> list[Float[Array, "tokens out"]]:
    """`matmul_arranged` of each weight, in x's dtype."""
    row_tiles = sum(ceil_div(w.rows, tiles.rows) for w in weights)
    token_tiles = ceil_div(len(x), _TOKEN_TILE)
    splits = tiles.splits(row_tiles * token_tiles, x.shape[1], _MOST_SPLITS)
    edges = list(itertools.accumulate(w.rows for w in weights))
    result = jax.ShapeDtypeStruct((splits, len(x), edges[-1]), jnp.float32)
    grid = Grid((row_tiles, token_tiles, splits), [result])
    matrices = [(jax.lax.collapse(w.codes, 1, 3), w.scales, w.zeros) for w in weights]
    (parts,) = pallas.launch(functools.partial(_int4_matmul, tiles=tiles), grid, tiles)(x, matrices)
    # Unlike a reduction, this sum fuses with whatever follows.
    return jnp.split(functools.reduce(operator.add, list(parts)), edges[:-1], axis=1)


def _int4_matmul(x: Ref, matrices: Sequence[Sequence[Ref]], out: Ref, tiles: Tiles) -> None:
    number, token_tile, split = (pl.program_id(axis) for axis in range(3))
    token = token_tile * _TOKEN_TILE + pallas.lanes(min(x.shape[0], _TOKEN_TILE), SMALLEST_TILE)[0]

    def multiply(matrix: Sequence[Ref], first_tile: int, first_column: int) -> None:
        row = (number - first_tile) * tiles.rows + jnp.arange(tiles.rows, dtype=jnp.int32)
        turns = pallas.share(0, ceil_div(x.shape[1], tiles.depth), split, out.shape[0])
        add_block = functools.partial(_add_block, x, matrix, token[:, None], row[:, None], tiles)
        sums = jax.lax.fori_loop(*turns, add_block, jnp.zeros((len(row), len(token)), jnp.float32))
        wanted = (row[:, None] < matrix[0].shape[0]) & (token[None] < out.shape[1])
        pallas.store(out, (split, token[None], first_column + row[:, None]), sums, wanted)

    tile = column = 0
    for matrix in matrices:
        height = matrix[0].shape[0]
        end = tile + ceil_div(height, tiles.rows)
        own = functools.partial(multiply, matrix, tile, column)
        pl.when((number >= tile) & (number < end))(own)
        tile, column = end, column + height


def _add_block(
    x: Ref, matrix: Sequence[Ref], token: Array, row: Array, tiles: Tiles, block: Array, sums: Array
) -> Array:
    codes, scales, zeros = matrix
    (n_rows, n_groups), groups = scales.shape, tiles.depth // GROUP
    group = block * groups + jnp.arange(groups, dtype=jnp.int32)[None]
    is_group = (row < n_rows) & (group < n_groups)
    scale = pallas.load(scales, (row, group), is_group).astype(jnp.float32)
    zero = pallas.load(zeros, (row, group), is_group).astype(jnp.float32) / ZERO_STEPS
    # These have so few bits that every step is exact, and the weights are the reference's.
    scale, shift = (_for_each_byte(a) for a in (scale, -(zero + 128) * scale))

    byte = block * groups * _BYTES + jnp.arange(groups * _BYTES, dtype=jnp.int32)[None]
    is_byte, (owner, in_group) = byte < codes.shape[1], divide(byte, _BYTES)
    pairs = pallas.load(codes, (row, byte), (row < n_rows) & is_byte).astype(jnp.int32)
    for skip, code in ((0, pairs & 15), (_BYTES, pairs >> 4)):
        weights = jax.lax.bitcast_convert_type(code << 16 | _FLOAT_128, jnp.float32) * scale + shift
        column = owner * GROUP + in_group + skip
        inputs = pallas.load(x, (token, column), (token < x.shape[0]) & is_byte)
        sums += pallas.dot(weights.astype(x.dtype), inputs, 1)
    return sums


def _for_each_byte(by_group: Array) -> Array:
    rows, groups = by_group.shape
    return jnp.broadcast_to(by_group[:, :, None], (rows, groups, _BYTES)).reshape(rows, -1)
