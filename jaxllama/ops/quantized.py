"""Packed int8 and int4 weights, and their products.

An int8 matrix has a scale for each row, which a GPU applies after a product that reads the bytes
directly. An int4 matrix has a scale and a zero point for each `GROUP` columns of a row.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.ops import cpu
from jaxllama.ops.backend import Backend
from jaxllama.ops.product import product
from jaxllama.ops.twin import with_twin

GROUP = 32
ZERO_STEPS = 8  # zero points are stored in eighths
_PANEL = 16  # rows that the CPU's kernels read together
_FUSED_ROWS = 64  # up to here, a GPU multiplies int4 as it unpacks it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """One device's shard of a matrix. Across devices, each array is joined on its first two axes.

    `codes` is (rows, groups, bytes). Byte j of an int4 group holds columns j and 16 + j, low bits
    first. When `tiled` for the CPU's kernels, an int8 group alternates its two halves likewise,
    and 16 rows are interleaved by 4-byte words: (panels, groups, words, 16, 4). An int4 matrix's
    scales and zeros are then (panels, groups, 16).
    """

    codes: Array
    scales: Array  # int8: (rows, 1) float32; int4: (rows, groups) float16
    zeros: Array | None
    columns: Array | None  # (1, groups * GROUP): the input that each column reads, or -1
    rows: int = dataclasses.field(metadata={"static": True})
    tiled: bool = dataclasses.field(metadata={"static": True})
    gains: Array | None = None  # (1, in): a factor for each column

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4

    def __len__(self) -> int:
        return self.rows


def pack(codes: Any, scales: Any, zeros: Any, columns: Any, tiled: bool) -> Quantized:
    """From NumPy or JAX arrays with a code for each weight, in whole groups."""
    xp, rows = np if isinstance(codes, np.ndarray) else jnp, len(codes)
    halves = codes.reshape(rows, -1, 2, GROUP // 2)
    if zeros is not None:
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    else:
        codes = (halves.swapaxes(2, 3) if tiled else halves).reshape(rows, -1, GROUP)

    def tile(x: Any) -> Any:
        x = xp.pad(x, [(0, -rows % _PANEL)] + [(0, 0)] * (x.ndim - 1))
        return xp.moveaxis(x.reshape(-1, _PANEL, *x.shape[1:]), 1, min(x.ndim, 3))

    if tiled:
        words = xp.ascontiguousarray(codes).view(np.uint32) if xp is np else None
        codes = (
            tile(codes.reshape(*codes.shape[:2], -1, 4))
            if words is None  # NumPy moves whole words several times faster than bytes
            else np.ascontiguousarray(tile(words))[..., None].view(codes.dtype)
        )
        if zeros is not None:
            scales, zeros = tile(scales), tile(zeros)
    return Quantized(codes, scales, zeros, columns, rows, tiled)


def matmul(backend: Backend, x: Array, weights: Sequence[Quantized]) -> list[Array]:
    def plain(x: Array, weights: Sequence[Quantized]) -> list[Array]:
        return [_plain(backend, x, _untiled(w)) for w in weights]

    def fast(x: Array, weights: Sequence[Quantized]) -> list[Array]:
        results = [
            jax.ShapeDtypeStruct((*x.shape[:-1], len(w.codes) * _PANEL), jnp.float32)
            for w in weights
        ]
        bits = weights[0].bits
        parts = [part for w in weights for part in _kernel_parts(w)]
        products = cpu.kernel("quantized_matmul", results)(
            x, *parts, variant=backend.cpu_kernels, dtype=backend.dtype.name, bits=np.int32(bits)
        )
        return [y[..., : w.rows] for y, w in zip(products, weights, strict=True)]

    # Neighbours that take the same input share a call.
    products = []
    for _, alike in itertools.groupby(weights, _input_kind):
        group = list(alike)
        multiply = with_twin(fast, plain) if group[0].tiled else plain
        products += multiply(_arranged(x, group[0]), group)
    return products


def take_rows(table: Quantized, ids: Array, width: int) -> Array:
    """Rows of an int8 matrix."""
    ids = jnp.clip(ids, 0, table.rows - 1)
    if table.tiled:
        codes = _separate_halves(
            table.codes[ids // _PANEL, :, :, ids % _PANEL].reshape(*ids.shape, -1, GROUP)
        )
    else:
        codes = table.codes[ids]
    rows = codes.reshape(*ids.shape, -1)[..., :width] * table.scales[ids]
    return rows if table.gains is None else rows * table.gains[0]


def _input_kind(w: Quantized) -> int:
    return w.bits if w.columns is None and w.gains is None else id(w)


def _kernel_parts(w: Quantized) -> tuple[Array, ...]:
    if w.zeros is None:
        return w.codes, jnp.pad(w.scales, ((0, -w.rows % _PANEL), (0, 0)))
    return w.codes, w.scales, w.zeros


def _arranged(x: Array, weight: Quantized) -> Array:
    if weight.gains is not None:
        x = x * weight.gains[0]
    if weight.columns is not None:
        return jnp.where(weight.columns[0] < 0, 0, x[..., weight.columns[0]])
    missing = weight.codes.shape[1] * GROUP - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])


def _separate_halves(codes: Array) -> Array:
    return jnp.concat([codes[..., 0::2], codes[..., 1::2]], axis=-1)


def _untiled(w: Quantized) -> Quantized:
    def untile(x: Array) -> Array:
        x = jnp.moveaxis(x, min(x.ndim - 1, 3), 1)
        return x.reshape(-1, *x.shape[2:])[: w.rows]

    if not w.tiled:
        return w
    codes = untile(w.codes).reshape(w.rows, w.codes.shape[1], -1)
    if w.zeros is None:
        return dataclasses.replace(w, codes=_separate_halves(codes), tiled=False)
    return Quantized(codes, untile(w.scales), untile(w.zeros), w.columns, w.rows, False)


def _plain(backend: Backend, x: Array, w: Quantized) -> Array:
    def times(matrix: Array) -> Array:
        matrix = matrix.reshape(w.rows, -1).astype(backend.dtype)
        return product("...i,oi->...o", x.astype(backend.dtype), matrix)

    if w.zeros is None:
        return times(w.codes) * w.scales[:, 0]
    zeros, scales = w.zeros[..., None] / ZERO_STEPS, w.scales[..., None].astype(jnp.float32)
    if backend.on_cpu or x[..., 0].size > _FUSED_ROWS:
        return times((jnp.concat([w.codes & 15, w.codes >> 4], axis=-1) - zeros) * scales)
    # XLA fuses the unpacking into a reduction, but would write the matrix out for a matmul. It
    # would here too if it could unpack once for all rows, so each row has its own opaque shift.
    shift = jnp.full((*x.shape[:-1], 1, 1, 1), 4, jnp.uint8)
    shift = jax.lax.optimization_barrier(shift) if shift.size > 1 else shift
    low, high = w.codes << shift >> shift, w.codes >> shift
    first, second = jnp.split(x.reshape(*x.shape[:-1], 1, -1, GROUP), 2, axis=-1)
    return ((first * low + second * high - (first + second) * zeros) * scales).sum((-2, -1))
