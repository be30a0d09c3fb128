"""`Backend`: every operation that may differ by hardware, in plain `jax.numpy`.

These are the reference implementations. `CpuBackend` and `GpuBackend` override some with fast
kernels, each of which is tested against its reference, falls back to it and takes its gradient from
it, unless `with_reverse_mode` allows a kernel for that too. The settings here suit a CPU, where
this class serves when the C++ kernels were not built.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllama.config import MoE
from jaxllama.distributed import sharding
from jaxllama.ops import experts as routed
from jaxllama.ops import paged_attention
from jaxllama.ops.batched_lora import LoraStack, by_gathering
from jaxllama.ops.common import einsum, recomputed, with_backward, with_reference
from jaxllama.ops.experts import Routing, Stack
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window, is_visible
from jaxllama.ops.quantized import Quantized
from jaxllama.ops.sampling import Logits, Sampling, choose_tokens
from jaxllama.utils.arithmetic import ceil_div

Weight = Float[Array, "out in"] | Quantized
Factors = tuple[Float[Array, "rank in"], Float[Array, "out rank"], Float[Array, "1"]]
_GRADIENT_BLOCK = 512  # queries
_TOP_K_BLOCK = 64  # logits


class Buckets(NamedTuple):
    """The sizes to which one replica's tokens in a step are padded. Each is compiled."""

    decode: tuple[int, ...]  # the last is the default size of a batch
    # A step with any chunk of a prompt has at least the first. The last is its budget.
    prefill: tuple[int, ...]
    mixed_budget: int  # that a step spends while decoding rows wait for its end
    # Further sizes, which leave little padding. Only a large batch repays compiling them.
    between: tuple[int, ...] = ()

    @property
    def coarse(self) -> tuple[int, ...]:
        return tuple(sorted({*self.decode, *self.prefill}))


class Rotation(NamedTuple):
    cos: Float[Array, "batch seq 1 half"]
    sin: Float[Array, "batch seq 1 half"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """Hashable, and static in every compiled program. Its operations see one device's shards."""

    mesh: Mesh
    dtype: np.dtype  # of the weights, the cache and each matmul's input; all else is float32
    int8_cache: bool = False  # whether `new_cache` holds int8 in place of `dtype`
    reverse_mode: bool = False  # fast kernels may then serve the backward pass too

    # Whether each token's results are the same bits in any shape and by any operation.
    reproducible = False
    buckets = Buckets(decode=(1, 8, 32), prefill=(32, 64, 256), mixed_budget=168)
    # What one more token adds to a step, as a share of a step of one. A rough constant, not a
    # measurement, so that every process makes the same choices with it.
    extra_token_cost = 0.2
    # Whether a step of decoding rows samples in the same program: on a GPU, one CUDA graph.
    samples_in_decode = False
    # How many tokens should pass together in training. A CPU gains nothing from more, and the
    # system clears the pages for their activations anew at every step.
    training_tokens = 256.0
    # The bits of a threshold that each pass of `keep_best` settles. A CPU pays for each comparison.
    search_bits = 1
    # The host's memory for weights is taken in blocks of at least this size. A CPU device adopts
    # that memory as it is, and blocks this large get huge pages.
    host_block_bytes = 64 << 20

    @property
    def replicas(self) -> int:
        return self.mesh.shape["data"]

    @property
    def float_cache_dtype(self) -> np.dtype:
        # To write one token to a 16-bit float array, XLA's CPU back end converts all of it.
        return np.dtype(np.uint16) if self.dtype.itemsize == 2 else self.dtype

    def steps_ahead(self, weight_bytes: int) -> int:
        """How many decode steps a lone row takes in one launch (multi-step decoding)."""
        # A launch costs a millisecond or two, and reading this much takes some tens.
        return next((steps for steps in (8, 4, 2) if steps * weight_bytes <= 2.4e9), 1)

    def describe(self) -> dict[str, Any]:
        """The kernels in use, for `jaxllama info`."""
        return {"kernels": "XLA alone"}

    # Attention

    def attend_paged(
        self,
        qkv: Sequence[Float[Array, "tokens _heads dim"]],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
        """Stores every row's keys and values, and then attends causally over each row's pages.

        Queries and keys are first rotated by `angles`, which have a batch of 1.
        Pages behind the `window` are not read. Padding stores nothing and gets zeros.
        A NaN reaches only the queries that see its token, so the pages before it stay good.
        """
        q, cache = self.rotate_and_write(qkv, angles, cache, rows)
        return self.attend_written(q, cache, rows, window), cache

    def rotate_and_write(
        self, qkv: Sequence[Array], angles: Rotation | None, cache: LayerCache, rows: Ragged
    ) -> tuple[Array, LayerCache]:
        q, k, v = qkv
        if angles is not None:
            q, k = (x[0] for x in self.rotate([q[None], k[None]], *angles))
        return q, paged_attention.write(cache, k, v, rows, self.dtype)

    def attend_written(
        self, q: Array, cache: LayerCache, rows: Ragged, window: Window | None
    ) -> Array:
        return paged_attention.attend(q, cache, rows, self.dtype, window)

    def attend(
        self, q: Array, k: Array, v: Array, window: Window | None = None
    ) -> Float[Array, "batch seq heads dim"]:
        """Causal attention within whole rows. Unlike `attend_paged`, it can be differentiated."""
        return with_reference(self._attend_forward, self._attend_in_blocks)(q, k, v, window)

    def _attend_forward(self, q: Array, k: Array, v: Array, window: Window | None) -> Array:
        """Serves where no gradient is taken, and never holds the square of scores."""
        if window:  # a whole row as one tile would read every key
            return self._attend_in_blocks(q, k, v, window)
        cache, rows = self._temporary_cache(k)
        k, v = (jax.lax.collapse(x, 0, 2) for x in (k, v))
        cache = paged_attention.write(cache, k, v, rows, self.dtype)
        return paged_attention.attend_tiles(q, cache, rows, self.dtype)

    def _temporary_cache(self, k: Array) -> tuple[LayerCache, Ragged]:
        """An empty cache just large enough for whole rows, and their place in it."""
        batch, width = k.shape[:2]
        page_size = min(width, 64)
        pages = batch * ceil_div(width, page_size)
        pool = jnp.zeros((pages, page_size, *k.shape[2:]), self.float_cache_dtype)
        rows = Ragged(
            offset=jnp.arange(batch) * width,
            size=jnp.full(batch, width),
            start=jnp.zeros(batch, jnp.int32),
            table=jnp.arange(pages).reshape(batch, -1),
            decoding=jnp.full(batch, width == 1),
        )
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
        """For `attend`: rounded as an int8 cache would hold them, unless `attend` does that itself.

        Gradients pass unchanged.
        """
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

    # Weights

    def matmul(
        self, x: Float[Array, "*batch in"], weights: Sequence[Weight]
    ) -> list[Float[Array, "*batch out"]]:
        """`x @ w.T` for each weight, with float32 sums."""
        x = x.astype(jnp.float32)
        return [
            jax.checkpoint(self._quantized_matmul)(x, w)  # or a gradient would keep it as floats
            if isinstance(w, Quantized)
            else einsum("...i,oi->...o", x.astype(w.dtype), w)
            for w in weights
        ]

    def _quantized_matmul(self, x: Array, weight: Quantized) -> Array:
        return weight.matmul(x, self.dtype)

    def take_rows(
        self, table: Weight, ids: Int[Array, "*batch"], width: int
    ) -> Float[Array, "*batch width"]:
        """Rows as float32. An id outside the table gives the nearest row."""
        if isinstance(table, Quantized):
            return table.take_rows(ids, width)
        if self.reverse_mode and table.dtype.itemsize == 2:
            return with_backward(self._take_float_rows, _rows_backward)(table, ids)
        return with_reference(self._take_float_rows, _float_rows)(table, ids)

    def _take_float_rows(self, table: Array, ids: Array) -> Array:
        return _float_rows(table, ids)

    def repack(self, weight: Quantized) -> Quantized:
        """The weight in the layout that this back end's kernel for its format reads."""
        return weight

    # Routed experts

    def route(
        self, x: Float[Array, "tokens dim"], logits: Float[Array, "tokens experts"], moe: MoE
    ) -> Routing:
        """Ties go to the lower expert. A token whose `x` is all zero, as padding is, takes none."""
        # By their bits, -0 is below 0, and a negative NaN is last, and so would pass unnoticed.
        ranked = jnp.where(jnp.isnan(logits), jnp.nan, jnp.where(logits == 0, 0, logits))
        chosen = self._places_of_best(jax.lax.stop_gradient(ranked), moe.top_k)
        weights = routed.weights_of(chosen, logits, moe)
        return Routing(jnp.where((x != 0).any(-1, keepdims=True), chosen, -1), weights)

    def grouped_matmul(
        self,
        x: Float[Array, "tokens #top_k in"],
        experts: Int[Array, "tokens top_k"],
        stacks: Sequence[Stack],
    ) -> list[Float[Array, "tokens top_k out"]]:
        """`matmul` of each token with each of its experts, in each stack.

        A token has one input for them all, or one for each. An expert out of range gives zeros.
        """
        return routed.grouped_matmul(functools.partial(Backend.matmul, self), x, experts, stacks)

    def combine(
        self, outputs: Float[Array, "tokens top_k dim"], weights: Float[Array, "tokens top_k"]
    ) -> Float[Array, "tokens dim"]:
        return (outputs * weights[..., None]).sum(1)

    # The steps between matmuls

    def sum_shards(self, x: Array, axis: str) -> Array:
        """Inside `shard_map`: adds up the partial sums over a logical axis."""
        return sharding.sum_shards(x, axis, self.dtype)

    def center(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """Each row less its mean."""
        return x - x.mean(-1, keepdims=True)

    def rms_norm(self, x: Array, gain: Float[Array, " dim"], eps: float) -> Array:
        def normed(x: Array, gain: Array) -> Array:
            scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
            return x * scale * gain.astype(jnp.float32)

        return self._recomputed(normed)(x, gain)

    def normalize_shards(self, x: Array, axis: str, split: sharding.Split, eps: float) -> Array:
        """Inside `shard_map`: `rms_norm` with no gain, over a logical axis that is split."""
        count = jnp.array(split.counts)[sharding.shard_index(axis)]
        own = jnp.where(jnp.arange(split.width) < count, jnp.square(x), 0).sum(-1, keepdims=True)
        return x * jax.lax.rsqrt(sharding.sum_shards(own, axis) / sum(split.counts) + eps)

    def scaled(self, x: Array, factor: float) -> Array:
        return x if factor == 1 else x * factor

    def add_and_norm(self, x: Array, branch: Array, gain: Array, eps: float) -> tuple[Array, Array]:
        """`x + branch`, and its `rms_norm`, which may already be rounded to `dtype`."""
        total = x + branch
        return total, self.rms_norm(total, gain, eps)

    def gated(self, gate: Array, up: Array) -> Array:
        """SwiGLU's activation, which may already be rounded to `dtype`."""
        return self._recomputed(lambda gate, up: jax.nn.silu(gate) * up)(gate, up)

    def rotation(self, angles: Float[Array, "batch seq 1 half"], gain: float) -> Rotation:
        """Their cosines and sines, times `gain`."""
        return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)

    def rotate(
        self, arrays: Sequence[Float[Array, "batch seq _heads dim"]], cos: Array, sin: Array
    ) -> list[Array]:
        """Rotates feature i of each head with feature i + dim / 2."""
        halves = (jnp.split(x, 2, axis=-1) for x in arrays)
        return [jnp.concat([a * cos - b * sin, a * sin + b * cos], axis=-1) for a, b in halves]

    def add_low_rank(
        self, x: Array, outputs: Sequence[Array], factors: Sequence[Factors]
    ) -> list[Array]:
        """`y + scale * x @ a.T @ b.T` for each output y and its `(a, b, scale)`, in float32."""
        x, outputs, factors = jax.tree.map(lambda a: a.astype(jnp.float32), (x, outputs, factors))
        return [
            y + einsum("...r,or->...o", einsum("...i,ri->...r", x, a) * scale, b)
            for y, (a, b, scale) in zip(outputs, factors, strict=True)
        ]

    def add_low_rank_rows(
        self, rows: Float[Array, "*batch out"], ids: Int[Array, "*batch"], factors: Factors
    ) -> Float[Array, "*batch out"]:
        """`rows + scale * (b @ a).T[ids]`, for an embedding. Ids are as in `take_rows`."""
        a, b, scale = factors
        return rows + einsum("r...,or->...o", jnp.take(a, ids, axis=1, mode="clip") * scale, b)

    def add_batched_lora(
        self,
        x: Array,
        slots: Array,
        layer: Any,
        outputs: Sequence[Array],
        stacks: Sequence[LoraStack],
    ) -> list[Array]:
        """Adds to each output each token's LoRA in that layer and its slot, unless that is -1."""
        pairs = zip(outputs, stacks, strict=True)
        return [y + by_gathering(x, slots, layer, stack) for y, stack in pairs]

    # After the logits

    def log_softmax(self, logits: Float[Array, "*batch vocab"]) -> Float[Array, "*batch vocab"]:
        return jax.nn.log_softmax(logits)

    def logprobs_of(
        self, logits: Float[Array, "*batch vocab"], ids: Int[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        """One entry from each row of `log_softmax`, which need not make the others."""
        return _logprobs_of(logits, ids)

    def sample(
        self, logits: Logits, raw: Logits, sampling: Sampling
    ) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
        """Each row's token from `logits`, and its entry in the `log_softmax` of `raw`.

        That is NaN if the logits have a NaN or no finite peak.
        """
        token = choose_tokens(logits, sampling, self.keep_best)
        usable = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
        logprob = self.log_softmax(raw)[jnp.arange(len(token)), token]
        return token, jnp.where(usable, logprob, jnp.nan)

    def top_k(self, x: Float[Array, "batch vocab"], k: int) -> tuple[Array, Array]:
        """`jax.lax.top_k`, which need look only in the k blocks with the highest peaks."""
        batch, size = x.shape
        if k * _TOP_K_BLOCK >= size:
            ids = self._places_of_best(x, k)
            return jnp.take_along_axis(x, ids, axis=1), ids
        padded = jnp.pad(x, ((0, 0), (0, -size % _TOP_K_BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(batch, -1, _TOP_K_BLOCK)
        kept = self._places_of_best(blocks.max(-1), k)
        # In their own order, so that a tie goes to the lower id.
        kept = jnp.take_along_axis(kept, self._places_of_best(-kept.astype(x.dtype), k), axis=1)
        candidates = blocks[jnp.arange(batch)[:, None], kept].reshape(batch, -1)
        block, in_block = divmod(self._places_of_best(candidates, k), _TOP_K_BLOCK)
        ids = jnp.take_along_axis(kept, block, axis=1) * _TOP_K_BLOCK + in_block
        return jnp.take_along_axis(x, ids, axis=1), ids

    def _places_of_best(self, x: Float[Array, "batch few"], k: int) -> Int[Array, "batch k"]:
        return jax.lax.top_k(x, k)[1]

    def keep_best(self, scores: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
        """Zeroes each row's weights outside top-k (0 is off), then outside top-p of what is left.

        `scores` are at most 0 and `weights` are their exponentials. Ties go to the lower id.
        It searches for each threshold, since a sort would cost more than a CPU's whole decode step.
        """
        # Floats of one sign are ordered like their bits, so the best token has the smallest rank.
        ranks, bits = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.uint32), self.search_bits
        in_top_k = _best_prefix(ranks, jnp.ones_like(weights), top_k.astype(jnp.float32), bits)
        weights = jnp.where(in_top_k | (top_k == 0)[:, None], weights, 0)
        in_top_p = _best_prefix(ranks, weights, top_p * weights.sum(-1), bits)
        return jnp.where(in_top_p | (top_p >= 1)[:, None], weights, 0)

    # Training

    def with_reverse_mode(self) -> "Backend":
        """With kernels for the backward pass of `jax.grad` and `jax.vjp`. It takes no `jax.jvp`
        and no second derivative, and a quantised weight's scales may get no gradient."""
        return dataclasses.replace(self, reverse_mode=True)

    def _recomputed(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Not in other modes: a user's jitted hook may call a norm, outside our `shard_map`."""
        return recomputed(function) if self.reverse_mode else function

    def widens_for_gradient(self, weight: Weight) -> bool:
        """Whether a backward pass keeps a float32 copy of this weight."""
        return not isinstance(weight, Quantized)


def _float_rows(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


def _rows_backward(change: Array, table: Array, ids: Array) -> tuple[Array, None]:
    """Adds up each id's changes in float32: a sum in 16 bits stops growing after some hundreds."""
    ids, change = jnp.clip(ids.ravel(), 0, len(table) - 1), change.reshape(-1, table.shape[1])
    first = jnp.full(len(table), len(ids)).at[ids].min(jnp.arange(len(ids)))[ids]
    rows = jnp.zeros_like(change).at[first].add(change)[first].astype(table.dtype)
    # To write rows of 16-bit floats, XLA's CPU back end would convert the whole table.
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint16)
    gradient = jnp.zeros(table.shape, jnp.uint16).at[ids].set(bits)
    return jax.lax.bitcast_convert_type(gradient, table.dtype), None


@jax.custom_jvp
def _logprobs_of(logits: Array, ids: Array) -> Array:
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == ids[..., None], logits, 0).sum(-1)
    return chosen - jax.nn.logsumexp(logits, -1)


@_logprobs_of.defjvp
def _logprobs_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """So written that the exponentials, and then the gradient, can overwrite the logits."""
    logits, ids = primals[0], primals[1][..., None]
    chosen = jnp.take_along_axis(logits, ids, -1, mode="clip")
    peak = jnp.maximum(logits.max(-1, keepdims=True), chosen)  # so `chosen` is read first
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    slopes = (jnp.arange(logits.shape[-1]) == ids) - weights / total
    return (chosen - peak - jnp.log(total))[..., 0], (slopes * tangents[0]).sum(-1)


def _best_prefix(ranks: Array, weights: Array, goal: Float[Array, " batch"], bits: int) -> Array:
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
