"""Puts tensors on the mesh: each device's slice goes straight from the file to that device."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jaxllama.checkpoint.base import Checkpoint, LazyTensor
from jaxllama.checkpoint.lazy import whole
from jaxllama.distributed import sharding
from jaxllama.distributed.sharding import Parameter
from jaxllama.errors import CheckpointError
from jaxllama.ops import Backend
from jaxllama.ops.backend import Arena
from jaxllama.ops.quantized import GROUP, Quantized
from jaxllama.quantization.regroup import Regrouping
from jaxllama.utils.arithmetic import ceil_div, round_up

_THREADS = min(os.cpu_count() or 1, 4)
_SMALLEST_SHARE = 256 << 10  # bytes
# Bounds the copies that a reader makes to merge or reorder a block.
_READ_BYTES = (32 << 20) // _THREADS


def place(checkpoint: Checkpoint, backend: Backend) -> dict[str, Any]:
    """Every parameter of the model, padded, cast and sharded."""
    arena, placed = backend.new_arena(), {}
    with ThreadPoolExecutor(_THREADS) as threads:
        for name, parameter in sharding.parameters(checkpoint.config, backend.mesh).items():
            tensors: list[Any] = [checkpoint.tensors[n] if n else None for n in parameter.stored]
            if is_quantized := _is_quantized(parameter, tensors):
                parameter = parameter.repeated
            shards = _Shards(parameter, tensors, backend, arena, threads)
            read = shards.codes if is_quantized else shards.checked_floats
            placed[name] = _assemble(parameter, backend.mesh, read)
    return placed


def _is_quantized(parameter: Parameter, tensors: list[Any]) -> bool:
    kinds = {getattr(tensor, "bits", None) for tensor in tensors if tensor is not None}
    if len(kinds) > 1:
        names = " and ".join(filter(None, parameter.stored))
        raise CheckpointError(
            f"{names} are quantised differently, so stages cannot share a program. "
            "Use a mesh without 'stage'."
        )
    return kinds != {None}


def place_arrays(
    parameter: Parameter, arrays: Sequence[np.ndarray], dtype: np.dtype, mesh: Mesh
) -> jax.Array:
    """One parameter, from a whole array for each stage."""

    def read(stage: int, shard: int) -> np.ndarray:
        out = np.zeros(parameter.local_shape, dtype)
        _copy(out, arrays[stage], parameter.part(shard))
        return out

    return _assemble(parameter, mesh, read)


def collect_arrays(parameter: Parameter, placed: jax.Array) -> list[np.ndarray]:
    """The inverse of `place_arrays`."""
    arrays = []
    for padded in np.split(to_host(placed), len(parameter.stored)):
        array = np.zeros(parameter.sizes, padded.dtype)
        for shard in range(parameter.shards):
            source = []
            for axis, split in zip(parameter.axes, parameter.splits, strict=True):
                begin = shard * split.width if sharding.RULES[axis] else 0
                stretch = split.stretches[shard]
                source.append(slice(begin, begin + stretch.stop - stretch.start))
            array[parameter.part(shard)] = padded[*source]
        arrays.append(array)
    return arrays


def to_host(array: jax.Array) -> np.ndarray:
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def copy_to_host(weight: Any) -> Any:
    """For going through a whole model. With `to_host`, each array would keep its host's copy."""

    def copy(array: jax.Array) -> jax.Array:
        return jax.device_put(array, may_alias=False) if array.is_fully_addressable else array

    return jax.tree.map(lambda array: to_host(copy(array)), weight)


def dtype_of(parameter: Parameter, backend: Backend) -> np.dtype:
    """Norms and biases are small, and meet float32 activations."""
    return backend.dtype if len(parameter.axes) == 2 else np.dtype(np.float32)


def _assemble(parameter: Parameter, mesh: Mesh, read: Callable[[int, int], Any]) -> Any:
    """Global arrays from `read(stage, shard)`, called only for what this process's devices hold."""
    read = functools.cache(read)
    pieces = []
    for (_, stage, shard), device in np.ndenumerate(mesh.devices):
        if device.process_index == jax.process_index():
            own = read(stage if parameter.staged else 0, shard if parameter.is_split else 0)
            pieces.append(jax.device_put(own, device))

    def join(*arrays: jax.Array) -> jax.Array:
        shape = sharding.global_shape(arrays[0].shape, parameter.spec, mesh)
        target = NamedSharding(mesh, parameter.spec)
        return jax.make_array_from_single_device_arrays(shape, target, list(arrays))

    # Waiting keeps the host from running ahead of the transfers with the whole model.
    return jax.block_until_ready(jax.tree.map(join, *pieces))


@dataclasses.dataclass(frozen=True, eq=False)
class _Shards:
    """Reads any device's part of one parameter."""

    parameter: Parameter
    tensors: list[Any]  # for each stage; None in a short stage's last block
    backend: Backend
    arena: Arena
    threads: Executor

    def checked_floats(self, stage: int, shard: int) -> np.ndarray:
        parameter, dtype = self.parameter, dtype_of(self.parameter, self.backend)
        out = self.arena.zeros(parameter.local_shape, dtype)
        if (tensor := self.tensors[stage]) is not None:
            self._copy_in_parallel(out, tensor, parameter.part(shard))
            if dtype == np.float16 and tensor.dtype != dtype and np.isinf(out).any():
                raise CheckpointError(
                    f"{parameter.stored[stage]} has values too large for float16. "
                    "Use bfloat16 or float32."
                )
        return out

    def _copy_in_parallel(
        self, out: np.ndarray, tensor: LazyTensor, part: tuple[slice, ...]
    ) -> None:
        """Most of a load is the system clearing new pages, which threads can share."""
        rows, *others = part
        step = max(ceil_div(len(out), _THREADS), ceil_div(_SMALLEST_SHARE, out[:1].nbytes))

        def copy(begin: int) -> None:
            own = slice(begin, min(begin + step, rows.stop))
            _copy(out[begin - rows.start :], tensor, (own, *others))

        begins = range(rows.start, rows.stop, step)
        list((self.threads.map if len(begins) > 1 else map)(copy, begins))

    def codes(self, stage: int, shard: int) -> Quantized:
        if self._regrouping is None:
            packed = self._int8(stage, shard)
        else:
            packed = self._int4(stage, shard, self._regrouping)
        gains: Any = getattr(self.tensors[stage], "gains", None)
        gains = None if gains is None else np.array(whole(gains))
        return dataclasses.replace(packed, codes=self.arena.copy(packed.codes), gains=gains)

    @functools.cached_property
    def _regrouping(self) -> Regrouping | None:
        return Regrouping.of(self.parameter, [getattr(t, "groups", None) for t in self.tensors])

    def _int8(self, stage: int, shard: int) -> Quantized:
        (height, width), (rows, columns) = self.parameter.local_shape, self.parameter.part(shard)
        codes = np.zeros((height, round_up(width, GROUP)), np.int8)
        scales = np.zeros((height, 1), np.float32)
        if (tensor := self.tensors[stage]) is not None:
            _copy(codes, tensor.codes, (rows, columns))
            _copy(scales, tensor.scales, (rows, slice(0, 1)))
        return self.backend.pack(codes, scales, None, None)

    def _int4(self, stage: int, shard: int, regrouping: Regrouping) -> Quantized:
        (height, width), (rows, columns) = self.parameter.local_shape, self.parameter.part(shard)
        tensor, (order, groups) = self.tensors[stage], regrouping.at(stage, shard)
        codes = np.zeros((height, max(width, len(order))), np.uint8)
        scales, zeros = (np.zeros((height, len(groups)), t) for t in (np.float16, np.uint8))
        if tensor is not None and groups.max() >= 0 and rows.stop > rows.start:
            _copy(codes, tensor.codes, (rows, columns))
            real = np.flatnonzero(groups >= 0)
            span = slice(int(groups[real].min()), int(groups.max()) + 1)
            for out, part in ((scales, tensor.scales), (zeros, tensor.zeros)):
                out[: rows.stop - rows.start, real] = part[rows, span][:, groups[real] - span.start]
        if regrouping.gathers:
            return self.backend.pack(codes[:, order], scales, zeros, order[None])
        return self.backend.pack(codes, scales, zeros, None)


def _copy(out: np.ndarray, tensor: LazyTensor, part: tuple[slice, ...]) -> None:
    """Fills the leading corner of `out`. The rest of a shard is padding."""
    rows, *others = part
    corner = [slice(0, axis.stop - axis.start) for axis in others]
    step = max(1, _READ_BYTES // out[:1].nbytes)
    for begin in range(rows.start, rows.stop, step) if all(c.stop for c in corner) else ():
        end = min(begin + step, rows.stop)
        with np.errstate(over="ignore"):
            out[begin - rows.start : end - rows.start, *corner] = tensor[slice(begin, end), *others]
