"""The KV cache: an array of pages for each layer, split by head."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.ops import Backend, LayerCache
from jaxllama.utils.arithmetic import ceil_div

PAGE_SIZE = 16
_SCALE_BYTES = 4
KVCache = list[LayerCache]


def kv_cache_spec() -> PartitionSpec:
    return sharding.spec("pages", "slots", "kv_heads", "head_dim")


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def token_bytes(
    config: ModelConfig,
    sizes: Mapping[str, int],
    dtype: np.dtype,
    int8: bool = False,
    layers: int = 0,
) -> int:
    """What one cached token takes on each device of a mesh with these sizes."""
    layers, kv_heads = _local_shape(config, sizes, layers)
    head_bytes = config.head_dim + _SCALE_BYTES if int8 else config.head_dim * dtype.itemsize
    return 2 * layers * kv_heads * head_bytes


@functools.lru_cache(maxsize=16)
def kv_cache_allocator(config: ModelConfig, backend: Backend, pages: int, layers: int = 0) -> Any:
    """A jitted function that makes an empty cache, with `pages` pages in each replica."""
    layers, kv_heads = _local_shape(config, backend.mesh.shape, layers)
    shape = (pages, PAGE_SIZE, kv_heads, config.head_dim)
    allocate = jax.shard_map(
        lambda: backend.new_cache(shape, layers),
        mesh=backend.mesh,
        in_specs=(),
        out_specs=kv_cache_spec(),
        check_vma=False,
    )
    return jax.jit(allocate, out_shardings=NamedSharding(backend.mesh, kv_cache_spec()))


def _local_shape(config: ModelConfig, sizes: Mapping[str, int], layers: int) -> tuple[int, int]:
    """One device's layers and KV heads. An edited model may need more `layers` than its config."""
    layers = max(layers, ceil_div(config.n_layers, sizes["stage"]))
    return layers, ceil_div(config.n_kv_heads, sizes["tensor"])
