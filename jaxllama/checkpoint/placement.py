"""Puts tensors on the mesh: each device's slice goes straight from the file to that device."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama import sharding
from jaxllama.checkpoint.base import Checkpoint, LazyTensor
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError
from jaxllama.ops import Backend

_READ_BYTES = 32 << 20  # bounds the copies that a reader makes to merge or reorder a block


def place(checkpoint: Checkpoint, backend: Backend) -> dict[str, jax.Array]:
    """Every tensor, padded, cast and sharded."""
    layout = sharding.padded_layout(checkpoint.config, backend.mesh.shape["tensor"])
    placed = {}
    for name, axes in checkpoint.config.tensor_axes().items():
        sources = [layout[axis] for axis in axes]
        dtype = _dtype_of(axes, backend)
        read = functools.partial(_read_shard, checkpoint.tensors[name], sources, dtype)
        shape, target = tuple(map(len, sources)), sharding.placed(backend.mesh, *axes)
        try:
            # Waiting keeps the host from running ahead of the transfers with the whole model.
            placed[name] = jax.make_array_from_callback(shape, target, read).block_until_ready()
        except FloatingPointError:
            raise CheckpointError(
                f"{name} has values too large for {dtype}. Use dtype bfloat16 or float32."
            ) from None
    return placed


def place_random(config: ModelConfig, backend: Backend) -> dict[str, jax.Array]:
    """Seeded random tensors, made on their devices. They are the same model on every mesh."""
    layout = sharding.padded_layout(config, backend.mesh.shape["tensor"])

    @functools.cache
    def maker(axes: tuple[str, ...], centre: float) -> jax.stages.Wrapped:
        def make(seed: jax.Array) -> jax.Array:
            # A hash of the stored indices: elementwise, so each device makes only its own slice.
            bits, real = seed, jnp.array(True)
            for index in jnp.ix_(*(jnp.asarray(layout[axis], jnp.int32) for axis in axes)):
                bits, real = _mix(_mix(bits) + index.astype(jnp.uint32)), real & (index >= 0)
            values = centre + (bits.astype(jnp.float32) / 2**31 - 1) * config.dim**-0.5
            return jnp.where(real, values, 0).astype(_dtype_of(axes, backend))

        return jax.jit(make, out_shardings=sharding.placed(backend.mesh, *axes))

    return {
        name: maker(axes, float(name.endswith("norm.weight")))(np.uint32(seed))
        for seed, (name, axes) in enumerate(config.tensor_axes().items(), 1)
    }


def _mix(bits: jax.Array) -> jax.Array:
    for odd in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 15)


def _dtype_of(axes: tuple[str, ...], backend: Backend) -> np.dtype:
    """Norms and biases are small, and meet float32 activations."""
    return backend.dtype if len(axes) == 2 else np.dtype(np.float32)


def _read_shard(
    tensor: LazyTensor, sources: list[np.ndarray], dtype: np.dtype, shard: tuple[slice, ...]
) -> np.ndarray:
    wanted = [source[part] for source, part in zip(sources, shard, strict=True)]
    out = _aligned_zeros(tuple(map(len, wanted)), dtype)
    rows = max(1, _READ_BYTES // out[:1].nbytes)
    runs = [
        list(_runs(index, rows if axis == 0 else len(index))) for axis, index in enumerate(wanted)
    ]
    for block in itertools.product(*runs):
        to, stored = zip(*block, strict=True)
        out[to] = values = tensor[stored]
        if dtype == np.float16 and values.dtype != dtype and np.isinf(out[to]).any():
            raise FloatingPointError
    return out


def _runs(index: np.ndarray, longest: int) -> Iterator[tuple[slice, slice]]:
    """Stretches of consecutive stored indices, as (where they go, where they come from)."""
    breaks = np.flatnonzero((np.diff(index) != 1) | (index[:-1] < 0)) + 1
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(index)]):
        for at in range(begin, end, longest) if index[begin] >= 0 else ():
            size, stored = min(longest, end - at), int(index[at])
            yield slice(at, at + size), slice(stored, stored + size)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A CPU device adopts an array aligned to 64 bytes, where it would copy any other."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    return memory[skip : skip + size].view(dtype).reshape(shape)
