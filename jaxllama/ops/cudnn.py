"""Attention by cuDNN, and the check that it works on this device."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.ops import paged
from jaxllama.ops.paged import LayerCache, Span

_attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def supports(dtype: np.dtype, head_dim: int) -> bool:
    return dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= 128


def attend(q: Array, k: Array, v: Array, dtype: np.dtype) -> Array:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    return _attention(q, k, v, is_causal=True).astype(jnp.float32)


def fits(q: Array, span: Span) -> bool:
    """Whether `attend_cached` takes this step. cuDNN has no shared pool, and no odd mask."""
    batch, width = q.shape[:2]
    return batch == 1 and (span.contiguous if width == 1 else width % 2 == 0)


def attend_cached(q: Array, cache: LayerCache, span: Span, dtype: np.dtype) -> Array:
    width = q.shape[1]
    length = jnp.maximum(span.start + span.count, 1)
    if width == 1:
        keys, values = (pool.reshape(1, -1, *pool.shape[2:]) for pool in cache)
        mask = None
    else:
        # A chunk can afford a copy of its row. `is_causal` would align it with the first key.
        keys, values = (paged.read(pool, span.table, length, dtype) for pool in cache)
        mask = jnp.arange(keys.shape[1]) <= span.positions(width)[:, None, :, None]
    out = _attention(q.astype(dtype), keys, values, mask=mask, key_value_seq_lengths=length)
    return jnp.where(span.is_real(width)[..., None, None], out.astype(jnp.float32), 0)


@functools.cache
def agrees_with_twin(device: Any, dtype: np.dtype, heads: int, kv_heads: int, dim: int) -> bool:
    """Runs each form above beside the plain twin, and warns if one fails or differs."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 128, heads, dim), np.float32)
    cache = LayerCache(*rng.standard_normal((2, 16, 16, kv_heads, dim)).astype(dtype))

    def largest_difference(q: Array, cache: LayerCache) -> Array:
        def span(start: int, count: int) -> Span:
            return Span(jnp.array([start]), jnp.array([count]), jnp.arange(16)[None], True)

        k, v = (pool.reshape(1, -1, kv_heads, dim)[:, :128] for pool in cache)
        pairs = [(attend(q, k, v, dtype), paged.attend(q, cache, span(0, 128), dtype))]
        for step in ((q, cache, span(70, 101), dtype), (q[:, :1], cache, span(37, 1), dtype)):
            pairs.append((attend_cached(*step), paged.attend(*step)))
        return jnp.stack([jnp.abs(fast - plain).max() for fast, plain in pairs]).max()

    try:
        difference = float(jax.jit(largest_difference)(*jax.device_put((q, cache), device)))
        # Outputs reach about 4, where bfloat16 steps by 1/64. A wrong mask moves them by over 0.3.
        if difference <= 0.05:
            return True
        problem = f"differs from plain attention by {difference:.2g}"
    except Exception as e:  # cuDNN's failures come as several types
        problem = f"failed ({str(e).strip().partition(chr(10))[0][:200]})"
    warnings.warn(
        f"cuDNN attention {problem}. Using plain attention, which is slower.", stacklevel=1
    )
    return False
