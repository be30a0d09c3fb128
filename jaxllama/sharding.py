"""The mesh, the one table of partition rules, and the padding that makes any model divide."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError

MESH_AXES = ("data", "stage", "tensor")

# Logical axis to mesh axis. Every PartitionSpec in the library comes from here.
RULES: dict[str, str | None] = {
    "vocab": "tensor",
    "heads": "tensor",
    "kv_heads": "tensor",
    "ffn": "tensor",
    "embed": None,
    "head_dim": None,
    "pages": None,
    "slots": None,
}


def spec(*axes: str) -> PartitionSpec:
    """How an array with these logical axes is split. With none, it is replicated."""
    return PartitionSpec(*(RULES[axis] for axis in axes))


def placed(mesh: Mesh, *axes: str) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))


def in_shard_map() -> bool:
    return set(MESH_AXES) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def shard_index(axis: str) -> jax.Array:
    """Inside `shard_map`: which piece of a logical axis this device holds."""
    return jax.lax.axis_index(RULES[axis])


def sum_shards(x: jax.Array, axis: str) -> jax.Array:
    """Inside `shard_map`: adds up the partial sums over a logical axis."""
    return x if jax.lax.axis_size(RULES[axis]) == 1 else jax.lax.psum(x, RULES[axis])


def join_shards(x: jax.Array, axis: str) -> jax.Array:
    """Inside `shard_map`: makes whole the last dimension, which is a logical axis."""
    if jax.lax.axis_size(RULES[axis]) == 1:
        return x
    return jax.lax.all_gather(x, RULES[axis], axis=x.ndim - 1, tiled=True)


def parse_mesh(text: str) -> dict[str, int]:
    """`"stage=2,tensor=4"` as a size for each of the three axes."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d{1,9})\s*", part)
        if not match or int(match[2]) < 1 or match[1] in sizes:
            raise SettingError(
                f"mesh={text!r} is not understood. "
                "Give each axis once with a positive size, as in 'tensor=4'."
            )
        sizes[match[1]] = int(match[2])
    return _on_all_axes(sizes)


def make_mesh(mesh: str | Mesh | None) -> Mesh:
    """A mesh with all three axes, over the first devices that it needs."""
    if isinstance(mesh, Mesh):
        sizes = _on_all_axes(dict(mesh.shape))
        order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in mesh.axis_names]
        devices = list(mesh.devices.transpose(order).flat)
    elif mesh is None or isinstance(mesh, str):
        devices = jax.devices()
        sizes = _on_all_axes({"tensor": len(devices)}) if mesh is None else parse_mesh(mesh)
    else:
        raise SettingError(f"mesh must be a string such as 'tensor=4' or a Mesh, got {mesh!r}.")
    needed = math.prod(sizes.values())
    if needed > len(devices):
        raise SettingError(
            f"mesh={mesh!r} needs {needed} devices, but JAX sees {len(devices)}. "
            f"Use a smaller one, such as 'tensor={len(devices)}'."
        )
    for axis in ("data", "stage"):
        if sizes[axis] > 1:
            raise SettingError(f"The mesh axis {axis!r} is not supported. Use 'tensor={needed}'.")
    grid = np.array(devices[:needed]).reshape(tuple(sizes.values()))
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def _on_all_axes(sizes: dict[str, int]) -> dict[str, int]:
    for axis in sizes:
        if axis not in MESH_AXES:
            raise SettingError(f"The mesh has no axis {axis!r}. Use {', '.join(MESH_AXES)}.")
    return {axis: sizes.get(axis, 1) for axis in MESH_AXES}


def padded_layout(config: ModelConfig, shards: int) -> dict[str, np.ndarray]:
    """For each logical axis of the weights, the stored index at each position; -1 is a zero.

    Each shard gets whole KV heads with equally many query heads. With fewer KV heads than shards
    they are copied, and the copies divide their query heads between them.
    """

    def pad(index: np.ndarray, multiple: int) -> np.ndarray:
        widths = [(0, 0)] * (index.ndim - 1) + [(0, -index.shape[-1] % multiple)]
        return np.pad(index, widths, constant_values=-1)

    def features(heads: np.ndarray) -> np.ndarray:
        index = heads.reshape(-1, 1) * config.head_dim + np.arange(config.head_dim)
        return np.where(index < 0, -1, index).ravel()

    copies = max(1, shards // config.n_kv_heads)
    kv_heads = pad(np.repeat(np.arange(config.n_kv_heads), copies), shards)
    groups = pad(np.arange(config.n_heads).reshape(config.n_kv_heads, -1), copies)
    groups = pad(groups.reshape(config.n_kv_heads * copies, -1).T, shards).T
    return {
        "embed": np.arange(config.dim),
        "vocab": pad(np.arange(config.vocab_size), shards),
        "ffn": pad(np.arange(config.ffn_dim), shards),
        "heads": features(groups),
        "kv_heads": features(kv_heads),
    }


def padded_shapes(config: ModelConfig, shards: int) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor on the mesh."""
    layout = padded_layout(config, shards)
    return {
        name: tuple(len(layout[axis]) for axis in axes)
        for name, axes in config.tensor_axes().items()
    }
