"""The model: one set of Flax NNX modules for every family. Start at transformer.py."""

from jaxllama.model.cache import PAGE_SIZE, Pool, pages_for, pool_allocator, pool_specs, token_bytes
from jaxllama.model.module import repeat_kv, specs
from jaxllama.model.transformer import Transformer

__all__ = [
    "PAGE_SIZE",
    "Pool",
    "Transformer",
    "pages_for",
    "pool_allocator",
    "pool_specs",
    "repeat_kv",
    "specs",
    "token_bytes",
]
