"""The operations that differ by hardware. Each fast one has a plain `jax.numpy` twin."""

from jaxllama.ops.attention import attend, attend_cached
from jaxllama.ops.backend import Backend
from jaxllama.ops.choose import choose_backend, parse_dtype
from jaxllama.ops.matmul import matmul, take_rows
from jaxllama.ops.paged import LayerCache, Span, allocate
from jaxllama.ops.selection import keep_best

__all__ = [
    "Backend",
    "LayerCache",
    "Span",
    "allocate",
    "attend",
    "attend_cached",
    "choose_backend",
    "keep_best",
    "matmul",
    "parse_dtype",
    "take_rows",
]
