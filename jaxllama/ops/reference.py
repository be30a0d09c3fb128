"""The reference back end, in plain `jax.numpy`.

Every fast kernel is tested against it, falls back to it and takes its gradient from it. Its
settings suit a CPU, where it serves when the C++ kernels were not built.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.ops import paged_attention
from jaxllama.ops.backend import Arena, Backend, Buckets, Factors, Rotation, Weight
from jaxllama.ops.common import einsum, with_reference
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window, is_visible
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.arithmetic import ceil_div

_GRADIENT_BLOCK = 512  # queries


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceBackend:
    mesh: Mesh
    dtype: np.dtype
    int8_cache: bool = False

    reproducible = False
    buckets = Buckets(decode=(1, 8), prefill=(32, 64, 256), mixed_budget=168)
    extra_token_cost = 0.2
    samples_in_decode = False
    # A CPU gains nothing from more, and the system clears the pages for their activations anew at
    # every step.
    training_tokens = 256.0

    @property
    def replicas(self) -> int:
        return self.mesh.shape["data"]

    @property
    def float_cache_dtype(self) -> np.dtype:
        # To write one token to a 16-bit float array, XLA's CPU back end converts all of it.
        return np.dtype(np.uint16) if self.dtype.itemsize == 2 else self.dtype

    def steps_ahead(self, weight_bytes: int) -> int:
        # A launch costs a millisecond or two, and reading this much takes some tens.
        return next((steps for steps in (8, 4, 2) if steps * weight_bytes <= 2.2e9), 1)

    def describe(self) -> dict[str, Any]:
        return {"kernels": "XLA alone"}

    def attend_paged(
        self,
        qkv: Sequence[Array],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Array, LayerCache]:
        q, cache = self.rotate_and_write(qkv, angles, cache, rows)
        return self.attend_written(q, cache, rows, window), cache

    def rotate_and_write(
        self, qkv: Sequence[Array], angles: Rotation | None, cache: LayerCache, rows: Ragged
    ) -> tuple[Array, LayerCache]:
        q, k, v = self._turned(qkv, angles)
        return q, paged_attention.write(cache, k, v, rows, self.dtype)

    def attend_written(
        self, q: Array, cache: LayerCache, rows: Ragged, window: Window | None
    ) -> Array:
        return paged_attention.attend(q, cache, rows, self.dtype, window)

    def _turned(self, qkv: Sequence[Array], angles: Rotation | None) -> Sequence[Array]:
        if angles is None:
            return qkv
        q, k = self.rotate([x[None] for x in qkv[:2]], *angles)
        return q[0], k[0], qkv[2]

    def attend(self, q: Array, k: Array, v: Array, window: Window | None = None) -> Array:
        return with_reference(self._attend_forward, self._attend_in_blocks)(q, k, v, window)

    def _attend_forward(self, q: Array, k: Array, v: Array, window: Window | None) -> Array:
        """Serves where no gradient is taken, and never holds the square of scores."""
        if window:  # a whole row as one tile would read every key
            return self._attend_in_blocks(q, k, v, window)
        cache, rows = self._passing_cache(k)
        k, v = (jax.lax.collapse(x, 0, 2) for x in (k, v))
        cache = paged_attention.write(cache, k, v, rows, self.dtype)
        return paged_attention.attend_tiles(q, cache, rows, self.dtype)

    def _passing_cache(self, k: Array) -> tuple[LayerCache, Ragged]:
        """An empty cache just large enough for whole rows, and their place in it."""
        batch, width = k.shape[:2]
        page_size = min(width, 64)
        pages = batch * ceil_div(width, page_size)
        pool = jnp.zeros((pages, page_size, *k.shape[2:]), self.float_cache_dtype)
        table = jnp.arange(pages).reshape(batch, -1)
        rows = Ragged.rectangle(table, jnp.zeros(batch, jnp.int32), jnp.full(batch, width), width)
        return LayerCache(pool, pool), rows

    def _attend_in_blocks(self, q: Array, k: Array, v: Array, window: Window | None) -> Array:
        """For gradients and windows. A backward pass computes each block's scores again."""
        (batch, width, kv_heads, dim), dtype = k.shape, self.dtype
        k, v = k.astype(dtype), v.astype(dtype)

        def attend_block(block: tuple[Array, Array]) -> Array:
            queries, position = block
            reach = min(width, window.widest + len(position) - 1) if window else width
            first = jnp.clip(position[-1] + 1 - reach, 0, width - reach)
            keys, values = (jax.lax.dynamic_slice_in_dim(x, first, reach, axis=1) for x in (k, v))
            grouped = queries.reshape(batch, len(position), kv_heads, -1, dim).astype(dtype)
            scores = einsum("bqhgd,bkhd->bhgqk", grouped, keys) * dim**-0.5
            visible = is_visible(position, first + jnp.arange(reach), window)
            weights = jax.nn.softmax(jnp.where(visible, scores, paged_attention.HIDDEN))
            mixed = einsum("bhgqk,bkhd->bqhgd", weights.astype(dtype), values)
            return mixed.reshape(queries.shape)

        if (count := ceil_div(width, _GRADIENT_BLOCK)) == 1:
            return attend_block((q, jnp.arange(width)))
        positions = jnp.arange(count * ceil_div(width, count)).reshape(count, -1)
        blocks = jnp.take(q, positions, axis=1, mode="clip").swapaxes(0, 1)
        mixed = jax.lax.map(jax.checkpoint(attend_block), (blocks, positions))
        return jax.lax.collapse(mixed.swapaxes(0, 1), 1, 3)[:, :width]

    def as_cached(self, k: Array, v: Array) -> Sequence[Array]:
        if not self.int8_cache:
            return k, v
        rounded = paged_attention.from_int8(paged_attention.to_int8(k, v))
        return [x + jax.lax.stop_gradient(y - x) for x, y in zip((k, v), rounded, strict=True)]

    def new_cache(self, shape: tuple[int, ...], layers: int) -> list[LayerCache]:
        return jax.tree.map(jnp.zeros_like, [self._layer_cache(shape)] * layers)

    def _layer_cache(self, shape: tuple[int, ...]) -> LayerCache:
        """With a shape and a dtype in the place of each array."""
        like: Any = jax.ShapeDtypeStruct
        if not self.int8_cache:
            return LayerCache(*[like(shape, self.float_cache_dtype)] * 2)
        codes = like(shape, jnp.int8)
        return LayerCache(codes, codes, like((*shape[:-1], 2), jnp.float32))

    def matmul(self, x: Array, weights: Sequence[Weight]) -> list[Array]:
        x = x.astype(jnp.float32)
        return [
            self._quantized_matmul(x, w)
            if isinstance(w, Quantized)
            else einsum("...i,oi->...o", x.astype(w.dtype), w)
            for w in weights
        ]

    def _quantized_matmul(self, x: Array, weight: Quantized) -> Array:
        return weight.matmul(x, self.dtype)

    def take_rows(self, table: Weight, ids: Array, width: int) -> Array:
        if isinstance(table, Quantized):
            return table.take_rows(ids, width)
        return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)

    def repack(self, weight: Quantized) -> Quantized:
        return weight

    def new_arena(self) -> Arena:
        # A CPU device adopts the memory as it is, and blocks this large get huge pages.
        return Arena(64 << 20)

    def sum_shards(self, x: Array, axis: str) -> Array:
        return sharding.sum_shards(x, axis, self.dtype)

    def center(self, x: Array) -> Array:
        return x - x.mean(-1, keepdims=True)

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
        return x * scale * gain.astype(jnp.float32)

    def normalize_shards(self, x: Array, axis: str, split: sharding.Split, eps: float) -> Array:
        count = jnp.array(split.counts)[sharding.shard_index(axis)]
        own = jnp.where(jnp.arange(split.width) < count, jnp.square(x), 0).sum(-1, keepdims=True)
        return x * jax.lax.rsqrt(sharding.sum_shards(own, axis) / sum(split.counts) + eps)

    def scaled(self, x: Array, factor: float) -> Array:
        return x if factor == 1 else x * factor

    def add_and_norm(self, x: Array, branch: Array, gain: Array, eps: float) -> tuple[Array, Array]:
        total = x + branch
        return total, self.rms_norm(total, gain, eps)

    def gated(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(gate) * up

    def rotation(self, angles: Array, gain: float) -> Rotation:
        return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)

    def rotate(self, arrays: Sequence[Array], cos: Array, sin: Array) -> list[Array]:
        halves = (jnp.split(x, 2, axis=-1) for x in arrays)
        return [jnp.concat([a * cos - b * sin, a * sin + b * cos], axis=-1) for a, b in halves]

    def add_low_rank(
        self, x: Array, outputs: Sequence[Array], factors: Sequence[Factors]
    ) -> list[Array]:
        x, outputs, factors = jax.tree.map(lambda a: a.astype(jnp.float32), (x, outputs, factors))
        return [
            y + einsum("...r,or->...o", einsum("...i,ri->...r", x, a) * scale, b)
            for y, (a, b, scale) in zip(outputs, factors, strict=True)
        ]

    def add_low_rank_rows(self, rows: Array, ids: Array, factors: Factors) -> Array:
        a, b, scale = factors
        return rows + einsum("r...,or->...o", jnp.take(a, ids, axis=1, mode="clip") * scale, b)

    def log_softmax(self, logits: Array) -> Array:
        return jax.nn.log_softmax(logits)

    def logprobs_of(self, logits: Array, ids: Array) -> Array:
        # Unlike a gather's, this gradient fuses with that of the sum.
        chosen = jnp.where(jnp.arange(logits.shape[-1]) == ids[..., None], logits, 0).sum(-1)
        return chosen - jax.nn.logsumexp(logits, -1)

    def keep_best(self, scores: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
        # A CPU pays for each comparison.
        return keep_best_by_search(scores, weights, top_k, top_p, bits=1)

    def with_frozen_base(self) -> Backend:
        return self

    def widens_for_gradient(self, weight: Weight) -> bool:
        return True


Rows = Float[Array, "batch vocab"]


def keep_best_by_search(
    scores: Rows,
    weights: Rows,
    top_k: Int[Array, " batch"],
    top_p: Float[Array, " batch"],
    bits: int,
) -> Rows:
    """`Backend.keep_best`, by a search that settles `bits` bits of the threshold in each pass."""
    # Floats of one sign are ordered like their bits, so the best token has the smallest rank.
    ranks = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.uint32)
    in_top_k = _best_prefix(ranks, jnp.ones_like(weights), top_k.astype(jnp.float32), bits)
    weights = jnp.where(in_top_k | (top_k == 0)[:, None], weights, 0)
    in_top_p = _best_prefix(ranks, weights, top_p * weights.sum(-1), bits)
    return jnp.where(in_top_p | (top_p >= 1)[:, None], weights, 0)


def _best_prefix(ranks: Array, weights: Rows, goal: Float[Array, " batch"], bits: int) -> Array:
    """Marks the fewest best-ranked tokens whose weights reach the goal, and at least one."""
    goal = jnp.maximum(goal, 1e-30)[:, None]

    def mass_below(bounds: Array) -> Array:
        return jnp.where(ranks[:, None] < bounds[..., None], weights[:, None], 0).sum(-1)

    # The rank of the last token needed, found a few bits at a time from the top.
    last = jnp.zeros((len(ranks), 1), jnp.uint32)
    for shift in range(32 - bits, -1, -bits):
        bounds = last + (jnp.arange(1, 2**bits, dtype=jnp.uint32) << shift)
        last += (mass_below(bounds) < goal).sum(-1, keepdims=True, dtype=jnp.uint32) << shift
    tied = ranks == last
    ahead = jnp.cumsum(tied, axis=-1) - 1
    return (ranks < last) | (tied & (mass_below(last) + ahead * weights < goal))
