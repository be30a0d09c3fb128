"""Packed int8 and int4 weights, and their plain products.

An int8 matrix has a scale for each row, which a GPU applies after a product that reads the bytes
directly. An int4 matrix has a scale and a zero point for each `GROUP` columns of a row.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.ops.common import einsum

GROUP = 32
ZERO_STEPS = 8  # zero points are stored in eighths
PANEL = 16  # rows that the CPU's kernels read together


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
    if zeros is not None and xp is np:  # which shifts whole words several times faster than bytes
        halves = np.ascontiguousarray(halves).view(np.uint64)
        joined = [halves[:, :, 0, i] | halves[:, :, 1, i] << 4 for i in range(halves.shape[-1])]
        codes = np.stack(joined, axis=-1).view(codes.dtype)
    elif zeros is not None:
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    else:
        codes = (halves.swapaxes(2, 3) if tiled else halves).reshape(rows, -1, GROUP)

    def tile(x: Any) -> Any:
        if rows % PANEL:
            x = xp.pad(x, [(0, -rows % PANEL)] + [(0, 0)] * (x.ndim - 1))
        return xp.moveaxis(x.reshape(-1, PANEL, *x.shape[1:]), 1, min(x.ndim, 3))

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


def matmul(x: Array, weight: Quantized, dtype: np.dtype) -> Array:
    """Unpacks the matrix to `dtype`. `x` has been through `arrange_input`."""

    def times(matrix: Array) -> Array:
        return einsum("...i,oi->...o", x.astype(dtype), matrix.reshape(w.rows, -1).astype(dtype))

    w = untiled(weight)
    if w.zeros is None:
        return times(w.codes) * w.scales[:, 0]
    zeros, scales = w.zeros[..., None] / ZERO_STEPS, w.scales[..., None].astype(jnp.float32)
    return times((jnp.concat([w.codes & 15, w.codes >> 4], axis=-1) - zeros) * scales)


def take_rows(table: Quantized, ids: Array, width: int) -> Array:
    """Rows of an int8 matrix."""
    ids = jnp.clip(ids, 0, table.rows - 1)
    if table.tiled:
        codes = _separate_halves(
            table.codes[ids // PANEL, :, :, ids % PANEL].reshape(*ids.shape, -1, GROUP)
        )
    else:
        codes = table.codes[ids]
    rows = codes.reshape(*ids.shape, -1)[..., :width] * table.scales[ids]
    return rows if table.gains is None else rows * table.gains[0]


def arrange_input(x: Array, weight: Quantized) -> Array:
    """`x` as the matrix's columns read it: scaled, in their order, and in whole groups."""
    if weight.gains is not None:
        x = x * weight.gains[0]
    if weight.columns is not None:
        return jnp.where(weight.columns[0] < 0, 0, x[..., weight.columns[0]])
    missing = weight.codes.shape[1] * GROUP - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])


def _separate_halves(codes: Array) -> Array:
    return jnp.concat([codes[..., 0::2], codes[..., 1::2]], axis=-1)


def untiled(w: Quantized) -> Quantized:
    def untile(x: Array) -> Array:
        x = jnp.moveaxis(x, min(x.ndim - 1, 3), 1)
        return x.reshape(-1, *x.shape[2:])[: w.rows]

    if not w.tiled:
        return w
    codes = untile(w.codes).reshape(w.rows, w.codes.shape[1], -1)
    if w.zeros is None:
        return dataclasses.replace(w, codes=_separate_halves(codes), tiled=False)
    return Quantized(codes, untile(w.scales), untile(w.zeros), w.columns, w.rows, False)
