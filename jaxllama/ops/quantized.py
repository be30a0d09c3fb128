"""Quantised weights as a device holds them, each with the reference implementation of its matmul.

int8 and int4 are here because the back ends have kernels for their layouts. Any other format
defines its subclass of `Quantized` beside its `QuantFormat`, in `jaxllama.quantization`.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.ops.common import einsum

GROUP = 32  # columns that the kernels read together, and that share an int4 scale
ZERO_STEPS = 8  # zero points are stored in eighths
PANEL = 16  # rows that the CPU's kernels read together


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantized(abc.ABC):
    """One device's shard of a matrix. Across devices, each array is joined on its first two axes.

    A stack of experts has one more axis in front of each array, and `rows` counts one expert's.
    The methods are for a single matrix.

    A subclass is a frozen dataclass that is registered as a pytree.
    """

    format: ClassVar[str]  # the name of its `QuantFormat`
    codes: Array
    scales: Array
    rows: int = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.rows

    @abc.abstractmethod
    def matmul(self, x: Array, dtype: np.dtype) -> Array:
        """`x @ self.T`, multiplied in `dtype` and summed in float32."""

    def take_rows(self, ids: Array, width: int) -> Array:
        """`Backend.take_rows`. Only a format that can hold an embedding needs it."""
        raise NotImplementedError(f"{self.format} cannot hold an embedding.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouped(Quantized):
    """`codes` is (rows, groups, bytes), where a group is `GROUP` columns.

    When `tiled` for the CPU's kernels, 16 rows are interleaved by 4-byte words, which makes it
    (panels, groups, words, 16, 4).
    """

    tiled: bool = dataclasses.field(default=False, metadata={"static": True})

    @abc.abstractmethod
    def tile(self) -> Self: ...

    @abc.abstractmethod
    def untile(self) -> Self: ...

    def arrange_input(self, x: Array) -> Array:
        """`x` as the kernels take it: in whole groups, and in the order of the matrix's columns."""
        missing = self.codes.shape[1] * GROUP - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])

    def _times(self, x: Array, matrix: Array, dtype: np.dtype) -> Array:
        x, matrix = self.arrange_input(x), matrix.reshape(self.rows, -1)
        return einsum("...i,oi->...o", x.astype(dtype), matrix.astype(dtype))

    def _untiled(self, x: Array) -> Array:
        x = jnp.moveaxis(x, min(x.ndim - 1, 3), 1)
        return x.reshape(-1, *x.shape[2:])[: self.rows]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8Weight(Grouped):
    """`scales` is (rows, 1), so a GPU applies it after a matmul that reads the bytes directly.

    When tiled, each group alternates between its two halves, as the nibbles of int4 do.
    """

    format = "int8"
    gains: Array | None = None  # (1, in): a factor for each column

    @classmethod
    def pack(cls, codes: Any, scales: Any, gains: Any = None) -> Self:
        """From NumPy or JAX arrays, with a code for each weight."""
        if missing := -codes.shape[1] % GROUP:
            codes = _library_of(codes).pad(codes, [(0, 0), (0, missing)])
        codes = codes.reshape(len(codes), -1, GROUP)
        return cls(codes=codes, scales=scales, gains=gains, rows=len(codes))

    def tile(self) -> Self:
        alternating = self.codes.reshape(self.rows, -1, 2, GROUP // 2).swapaxes(2, 3)
        codes = _tiled_codes(alternating.reshape(self.codes.shape))
        return dataclasses.replace(self, codes=codes, tiled=True)

    def untile(self) -> Self:
        if not self.tiled:
            return self
        codes = _separate_halves(self._untiled(self.codes).reshape(self.rows, -1, GROUP))
        return dataclasses.replace(self, codes=codes, tiled=False)

    def arrange_input(self, x: Array) -> Array:
        return super().arrange_input(x if self.gains is None else x * self.gains[0])

    def matmul(self, x: Array, dtype: np.dtype) -> Array:
        return self._times(x, self.untile().codes, dtype) * self.scales[:, 0]

    def take_rows(self, ids: Array, width: int) -> Array:
        ids = jnp.clip(ids, 0, self.rows - 1)
        if self.tiled:
            words = self.codes[ids // PANEL, :, :, ids % PANEL]
            codes = _separate_halves(words.reshape(*ids.shape, -1, GROUP))
        else:
            codes = self.codes[ids]
        rows = codes.reshape(*ids.shape, -1)[..., :width] * self.scales[ids]
        return rows if self.gains is None else rows * self.gains[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Int4Weight(Grouped):
    """Byte j of a group holds columns j and 16 + j, low bits first.

    `scales` and `zeros` are (rows, groups), or (panels, groups, 16) when tiled.
    """

    format = "int4"
    zeros: Array
    columns: Array | None = None  # (1, groups * GROUP): the input that each column reads, or -1

    @classmethod
    def pack(cls, codes: Any, scales: Any, zeros: Any, columns: Any = None) -> Self:
        """From NumPy or JAX arrays with a code for each weight, in whole groups."""
        halves = codes.reshape(len(codes), -1, 2, GROUP // 2)
        if isinstance(codes, np.ndarray):  # NumPy shifts words several times faster than bytes
            words = np.ascontiguousarray(halves).view(np.uint64)
            joined = [words[:, :, 0, i] | words[:, :, 1, i] << 4 for i in range(words.shape[-1])]
            codes = np.stack(joined, axis=-1).view(codes.dtype)
        else:
            codes = halves[:, :, 0] | halves[:, :, 1] << 4
        return cls(codes=codes, scales=scales, zeros=zeros, columns=columns, rows=len(codes))

    def tile(self) -> Self:
        codes, scales, zeros = _tiled_codes(self.codes), _tiled(self.scales), _tiled(self.zeros)
        return dataclasses.replace(self, codes=codes, scales=scales, zeros=zeros, tiled=True)

    def untile(self) -> Self:
        if not self.tiled:
            return self
        codes, scales, zeros = map(self._untiled, (self.codes, self.scales, self.zeros))
        codes = codes.reshape(self.rows, -1, GROUP // 2)
        return dataclasses.replace(self, codes=codes, scales=scales, zeros=zeros, tiled=False)

    def arrange_input(self, x: Array) -> Array:
        if self.columns is None:
            return super().arrange_input(x)
        return jnp.where(self.columns[0] < 0, 0, x[..., self.columns[0]])

    def matmul(self, x: Array, dtype: np.dtype) -> Array:
        w = self.untile()
        zeros, scales = w.zeros[..., None] / ZERO_STEPS, w.scales[..., None].astype(jnp.float32)
        codes = jnp.concat([w.codes & 15, w.codes >> 4], axis=-1)
        return self._times(x, (codes - zeros) * scales, dtype)


def arranges_input(weight: Array | Quantized) -> bool:
    """Whether it reorders or scales its input, as int4's `columns` and int8's `gains` do."""
    return any(getattr(weight, name, None) is not None for name in ("columns", "gains"))


def _library_of(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp


def _tiled(x: Any) -> Any:
    if missing := -len(x) % PANEL:
        x = _library_of(x).pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))
    return _library_of(x).moveaxis(x.reshape(-1, PANEL, *x.shape[1:]), 1, min(x.ndim, 3))


def _tiled_codes(codes: Any) -> Any:
    if not isinstance(codes, np.ndarray):
        return _tiled(codes.reshape(*codes.shape[:2], -1, 4))
    # NumPy moves whole words several times faster than bytes.
    words = np.ascontiguousarray(codes).view(np.uint32)
    return np.ascontiguousarray(_tiled(words))[..., None].view(codes.dtype)


def _separate_halves(codes: Array) -> Array:
    return jnp.concat([codes[..., 0::2], codes[..., 1::2]], axis=-1)
