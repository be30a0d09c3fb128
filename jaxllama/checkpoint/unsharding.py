"""The inverse of placement: stored tensors from a parameter as it lies on a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.checkpoint.base import QuantizedTensor, Tensor
from jaxllama.checkpoint.lazy import bits
from jaxllama.distributed import sharding
from jaxllama.distributed.sharding import Parameter
from jaxllama.errors import SettingError
from jaxllama.ops.quantized import GROUP, Quantized, untiled

_UNEVEN_ADVICE = (
    "No stored model equals this one. Make the edit on a mesh without 'tensor' or 'stage'."
)


def unshard(name: str, parameter: Parameter, placed: np.ndarray | Quantized) -> list[Tensor]:
    """Each stage's tensor. It refuses an edit that no stored tensor could hold."""
    if isinstance(placed, Quantized):
        parameter = parameter.repeated
    tensors: list[Tensor] = []
    for stage in range(len(parameter.stored)):
        shards = [_shard(parameter, placed, stage, i) for i in range(parameter.shards)]
        if isinstance(placed, Quantized):
            join = _join_int4 if placed.bits == 4 else _join_int8
            tensors.append(join(name, parameter, [_unpacked(shard) for shard in shards]))
        else:
            _check_padding(name, parameter, stage, shards)
            tensors.append(_join(name, parameter.sizes, _parts(parameter), shards))
    return tensors


def _shard(parameter: Parameter, joined: Any, stage: int, shard: int) -> Any:
    def own(array: np.ndarray) -> np.ndarray:
        array = np.split(array, len(parameter.stored))[stage]
        for dim, axis in enumerate(parameter.axes):
            if sharding.RULES[axis]:
                array = np.split(array, parameter.shards, dim)[shard]
        return array

    return jax.tree.map(own, joined)


def _parts(parameter: Parameter) -> list[tuple[slice, ...]]:
    return [parameter.part(shard) for shard in range(parameter.shards)]


def _corner(shard: np.ndarray, part: tuple[slice, ...]) -> np.ndarray:
    """The rest of a shard is padding."""
    return shard[*(slice(axis.stop - axis.start) for axis in part)]


def _join(
    name: str, shape: tuple[int, ...], parts: Sequence[tuple[slice, ...]], shards: Sequence[Any]
) -> np.ndarray:
    if len(shards) == 1:
        return _corner(shards[0], parts[0])
    array = np.empty(shape, shards[0].dtype)
    for i, (part, shard) in enumerate(zip(parts, shards, strict=True)):
        own = bits(_corner(shard, part))
        if part in parts[:i] and not np.array_equal(bits(array)[part], own):
            raise SettingError(
                f"Several devices hold copies of a part of {name}, and an edit has made them "
                f"differ. {_UNEVEN_ADVICE}"
            )
        bits(array)[part] = own
    return array


def _check_padding(name: str, parameter: Parameter, stage: int, shards: list[np.ndarray]) -> None:
    """Padding reaches the result only through the two matrices that add to the stream."""
    if name.split(".")[2:4] not in (["attention", "out"], ["mlp", "down"]):
        return
    is_layer = parameter.stored[stage] is not None or not any(parameter.stored)
    for part, shard in zip(_parts(parameter), shards, strict=True):
        real = _corner(shard, part) if is_layer else shard[:0]
        if real.size < shard.size and np.count_nonzero(real) < np.count_nonzero(shard):
            raise SettingError(
                f"{name} is padded with zeros on this mesh, and an edit has changed them. "
                f"{_UNEVEN_ADVICE}"
            )


def _unpacked(shard: Quantized) -> dict[str, Any]:
    """A code for each of the shard's columns, and the rest as NumPy arrays, row by row."""
    found = vars(jax.tree.map(np.asarray, untiled(shard))) | {"gains": shard.gains}
    codes = found["codes"]
    if shard.bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
    return found | {"codes": codes.reshape(shard.rows, -1)}


def _join_int8(name: str, parameter: Parameter, shards: list[dict[str, Any]]) -> QuantizedTensor:
    (height, width), parts, one = parameter.sizes, _parts(parameter), slice(0, 1)

    def join(key: str, shape: tuple[int, ...], parts: Sequence[tuple[slice, ...]]) -> Any:
        arrays = [shard[key] for shard in shards]
        return None if arrays[0] is None else _join(name, shape, parts, arrays)

    return QuantizedTensor(
        codes=join("codes", (height, width), parts),
        scales=join("scales", (height, 1), [(rows, one) for rows, _ in parts]),
        gains=join("gains", (1, width), [(one, columns) for _, columns in parts]),
    )


def _join_int4(name: str, parameter: Parameter, shards: list[dict[str, Any]]) -> QuantizedTensor:
    (height, width), parts = parameter.sizes, _parts(parameter)
    each, splits_columns = shards[0]["scales"].shape[1], bool(sharding.RULES[parameter.axes[1]])
    groups, codes, spans = np.zeros(width, np.int32), [], []
    for i, (shard, (rows, columns)) in enumerate(zip(shards, parts, strict=True)):
        places = np.arange(columns.stop - columns.start)  # of the shard's columns in its codes
        if shard["columns"] is not None:
            order = shard["columns"][0]
            places[order[order >= 0]] = np.flatnonzero(order >= 0)
        first = i * each if splits_columns else 0
        groups[columns] = first + places // GROUP
        codes.append(shard["codes"].take(places, axis=1))
        spans.append((rows, slice(first, first + each)))
    scales, zeros = (
        _join(name, (height, spans[-1][1].stop), spans, [shard[key] for shard in shards])
        for key in ("scales", "zeros")
    )
    kept, groups = _merged_groups(scales, zeros, groups)
    return QuantizedTensor(
        _join(name, (height, width), parts, codes), scales[:, kept], zeros[:, kept], groups
    )


def _merged_groups(
    scales: np.ndarray, zeros: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The groups to keep, and each column's index among them.

    Placement cut the stored groups at the shards' edges and into `GROUP` columns. Their pieces are
    known by their equal scales and zero points.
    """
    firsts: dict[bytes, int] = {}
    merged = np.zeros(scales.shape[1], np.int32)
    for group in np.unique(groups):
        values = scales[:, group].tobytes() + zeros[:, group].tobytes()
        merged[group] = firsts.setdefault(values, group)
    kept, groups = np.unique(merged[groups], return_inverse=True)
    return kept, groups.astype(np.int32)
