"""The model: one set of Flax NNX modules for every family. Start at decoder.py."""

from jaxllama.model.cache import (
    PAGE_SIZE,
    KVCache,
    kv_cache_allocator,
    kv_cache_spec,
    pages_for,
    token_bytes,
)
from jaxllama.model.module import repeat_kv, shard_map, specs
from jaxllama.model.transformer import Transformer

__all__ = [
    "PAGE_SIZE",
    "KVCache",
    "Transformer",
    "kv_cache_allocator",
    "kv_cache_spec",
    "pages_for",
    "repeat_kv",
    "shard_map",
    "specs",
    "token_bytes",
]
