"""The operations that differ by hardware. Each fast one has a plain `jax.numpy` twin."""

from jaxllama.ops.attention import attend, attend_cached
from jaxllama.ops.backend import Backend, free_bytes
from jaxllama.ops.choose import choose_backend, default_dtype, parse_dtype
from jaxllama.ops.matmul import matmul, take_rows
from jaxllama.ops.paged import LayerCache, Span, allocate
from jaxllama.ops.rowwise import add_low_rank, rms_norm, rotate
from jaxllama.ops.selection import keep_best

__all__ = [
    "Backend",
    "LayerCache",
    "Span",
    "add_low_rank",
    "allocate",
    "attend",
    "attend_cached",
    "choose_backend",
    "default_dtype",
    "free_bytes",
    "keep_best",
    "matmul",
    "parse_dtype",
    "rms_norm",
    "rotate",
    "take_rows",
]
