"""Grouped-query attention, split by head, and its rotary position embeddings (RoPE)."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllama.config import Layer, ModelConfig, QueryScaling, Rope
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.hooks.sites import HEADS, KEY, PATTERN, QUERY, VALUE, HookPoints, where_tokens
from jaxllama.model.cache import PAGE_SIZE
from jaxllama.model.context import ForwardContext
from jaxllama.model.layers import Linear, QKNorm, add_bias, column_parallel, row_parallel
from jaxllama.model.module import Module, ParamScope, on_mesh
from jaxllama.model.own_modules import is_ours
from jaxllama.ops import Backend, Ragged, Rotation
from jaxllama.ops.common import einsum
from jaxllama.ops.paged_attention import UNLIMITED, Window, is_visible


class Attention(Module):
    def __init__(self, scope: ParamScope, layers: tuple[Layer, ...]) -> None:
        super().__init__(scope)
        self.layers = layers  # for each stage
        self.q = Linear(scope / "q")
        self.k = Linear(scope / "k")
        self.v = Linear(scope / "v")
        self.out = Linear(scope / "out")
        if self.config.has_qk_weights:
            self.q_norm = QKNorm(scope / "q_norm")
            self.k_norm = QKNorm(scope / "k_norm")

    @on_mesh
    def __call__(self, x: Float[Array, "batch seq dim"]) -> Float[Array, "batch seq dim"]:
        if x.ndim != 3:
            raise SettingError(f"Attention takes the shape (batch, tokens, dim), got {x.shape}.")
        return self.run(x, ForwardContext.current(x))

    def run(
        self, x: Float[Array, "batch seq dim"], context: ForwardContext
    ) -> Float[Array, "batch seq dim"]:
        config, backend, rows = self.config, self.backend, context.rows
        q, k, v = self._project(x, context)
        q = self._scaled(q, rows)
        angles = context.angles or self.rotation(x.shape[1], rows)
        if (cache := context.take_cache()) is None or rows is None:
            q, k = backend.rotate((q, k), *angles)
            mixed = self._attend_rows(q, k, v, context.hooks)
        else:
            qkv = q[0], k[0], v[0]
            mixed, cache = backend.attend_paged(qkv, cache, rows, self._window(), angles)
        context.filled.append(cache)
        mixed = context.hooks.apply_sharded(HEADS, mixed.reshape(*x.shape[:2], -1), config, "heads")
        partial = row_parallel(mixed, self, "attention", context, "out", "heads")
        return add_bias(backend.sum_shards(partial, "heads"), self.out)

    def rotation(self, width: int, rows: Ragged | None) -> Rotation:
        positions = rows.locate(width).position if rows else jnp.arange(width)
        return rotation(self.backend, self.config, self.layers, positions[None])

    def _project(self, x: Array, context: ForwardContext) -> list[Array]:
        """This device's heads of q, k and v, as they are at their sites."""
        config, axes = self.config, {"q": "heads", "k": "kv_heads", "v": "kv_heads"}
        q, k, v = column_parallel(x, self, "attention", context, **axes)
        if config.has_qk_weights:
            q = self._normed(q, "q_norm", "heads", context)
            k = self._normed(k, "k_norm", "kv_heads", context)
        if (limit := config.clip_qkv) is not None:
            q, k, v = (jnp.clip(y, -limit, limit) for y in (q, k, v))
        q, k, v = (y.reshape(*x.shape[:2], -1, config.head_dim) for y in (q, k, v))
        if config.qk_norm == "rope_layers" and any(self._rotates):
            gain = jnp.ones(config.head_dim)
            normed = (self.backend.rms_norm(y, gain, config.norm_eps) for y in (q, k))
            q, k = map(functools.partial(sharding.by_stage, self._rotates), normed, (q, k))
        at_sites = zip((QUERY, KEY, VALUE), (q, k, v), axes.values(), strict=True)
        return [context.hooks.apply_sharded(part, y, config, axis) for part, y, axis in at_sites]

    def _normed(self, x: Array, name: str, axis: str, context: ForwardContext) -> Array:
        if is_ours(norm := getattr(self, name), QKNorm):
            return norm.run(x)
        config, whole = self.config, sharding.to_whole(x, self.config, axis)
        shape = (*x.shape[:2], -1, config.head_dim) if config.qk_norm == "head" else whole.shape
        normed = context.call(f"attention.{name}", norm, whole.reshape(shape))
        return sharding.to_local(normed.reshape(whole.shape), config, axis)

    def _scaled(self, q: Array, rows: Ragged | None) -> Array:
        config = self.config
        if config.attention_scale is not None:  # every kernel divides by the root
            q = self.backend.scaled(q, config.attention_scale * config.head_dim**0.5)
        if config.query_scaling and not all(self._rotates):
            scales = query_scales(config.query_scaling, q.shape[1], rows)
            q = sharding.by_stage(self._rotates, q, q * scales[:, None, None])
        return q

    @property
    def _rotates(self) -> list[bool]:
        """Llama 4 normalises the heads of layers with RoPE, and scales the queries of the rest."""
        return [layer.rope != "none" for layer in self.layers]

    def _attend_rows(self, q: Array, k: Array, v: Array, hooks: HookPoints) -> Array:
        """Within whole rows, with no cache."""
        window = self._window(longest_row=q.shape[1])
        k, v = self.backend.as_cached(k, v)
        if PATTERN in hooks.used:
            pattern = hooks.apply(PATTERN, self._pattern(q, k, window))
        if PATTERN in hooks.changes:
            mixed = self._mix(pattern, v, hooks)
        else:
            mixed = self.backend.attend(q, k, v, window)
        mixed = mixed.reshape(*q.shape[:2], -1)
        if hooks.positions is not None:  # the CPU's kernels skip padding only while it is zero
            mixed = where_tokens(hooks.positions.is_real, mixed, 0)
        # A padded head attends too. Only a gradient would show that, so decoding spares this.
        return sharding.zero_padding(mixed, self.config, "heads")

    def _window(self, longest_row: int = UNLIMITED) -> Window | None:
        """None where no stage's window hides anything, which some kernels need."""
        sizes = [layer.window or UNLIMITED for layer in self.layers]
        if min(sizes) >= longest_row:
            return None
        own = None
        if len(set(sizes)) > 1:
            own = jnp.array(sizes, jnp.int32)[sharding.shard_index("layers")]
        return Window(max(sizes), own, self.config.chunked_attention)

    def _pattern(
        self, q: Array, k: Array, window: Window | None
    ) -> Float[Array, "batch seq heads seq"]:
        """Computed apart, since no kernel ever holds the weights of a whole row."""
        (batch, width, kv_heads, dim), dtype = k.shape, self.backend.dtype
        grouped = q.reshape(batch, width, kv_heads, -1, dim)
        scores = einsum("bqhgd,bkhd->bqkhg", grouped.astype(dtype), k.astype(dtype)) * dim**-0.5
        visible = is_visible(jnp.arange(width), jnp.arange(width), window)[..., None]
        weights = jax.nn.softmax(scores.reshape(batch, width, width, -1), axis=2, where=visible)
        split = sharding.local_split(self.config, "heads").in_units(dim)
        return sharding.join_unpadded(weights, "heads", split).swapaxes(2, 3)

    def _mix(
        self, pattern: Float[Array, "batch seq heads seq"], v: Array, hooks: HookPoints
    ) -> Array:
        """This device's heads, from a pattern that a hook has changed. Padding stays unseen."""
        (batch, width, kv_heads, dim), dtype = v.shape, self.backend.dtype
        assert hooks.positions is not None
        pattern = jnp.where(hooks.positions.is_real[:, None, None], pattern, 0)
        split = sharding.local_split(self.config, "heads").in_units(dim)
        own = sharding.own_share(pattern, "heads", split, dim=2)
        grouped = own.reshape(batch, width, kv_heads, -1, width)
        return einsum("bqhgk,bkhd->bqhgd", grouped.astype(dtype), v.astype(dtype))


def query_scales(scaling: QueryScaling, width: int, rows: Ragged | None) -> Float[Array, " width"]:
    """From a table, since XLA's logarithm may round differently in each shape."""
    positions, longest = jnp.arange(width), width
    if rows is not None:
        positions, longest = rows.locate(width).position, rows.table.shape[1] * PAGE_SIZE
    table = 1 + scaling.factor * np.log1p(np.arange(longest // scaling.interval + 1))
    return jnp.take(table.astype(np.float32), (positions + 1) // scaling.interval, mode="clip")


def rotation(
    backend: Backend,
    config: ModelConfig,
    layers: Sequence[Layer],
    positions: Int[Array, "batch seq"],
) -> Rotation:
    """For this device, given each stage's layer."""

    def of(rope: Rope | None) -> Rotation:
        angles = positions[..., None, None] * frequencies(rope, config.head_dim).astype(np.float32)
        gain = rope.scaling.attention_factor if rope and rope.scaling else 1.0
        return backend.rotation(angles, gain)

    ropes = [config.rope_of(layer) for layer in layers]
    if len(set(ropes)) == 1:
        return of(ropes[0])
    stage = sharding.shard_index("layers")
    return jax.tree.map(lambda *each: jax.lax.select_n(stage, *each), *map(of, ropes))


def frequencies(rope: Rope | None, head_dim: int) -> np.ndarray:
    """Radians per position for each pair. Scaling slows the slow pairs and spares the fast."""
    pairs = np.arange(head_dim // 2)
    if rope is None:  # rotating by 0 changes nothing, and keeps the kernels that fuse RoPE
        return np.zeros(len(pairs))
    plain = rope.theta ** (-2 * pairs / head_dim)
    if (scaling := rope.scaling) is None:
        return plain
    turns = scaling.original_context * plain / (2 * math.pi)
    if scaling.kind == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        spared = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns > low)
    elif scaling.kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(turns[0] / beta, rope.theta)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        spared = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    else:
        spared = np.zeros_like(plain)
    return spared * plain + (1 - spared) * plain / scaling.factor
