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
from jaxllama.model.cache import PAGE_SIZE
from jaxllama.model.layers import Linear, QKNorm, column_parallel, row_parallel
from jaxllama.model.module import Module, ParamScope, refuse_own_call
from jaxllama.model.sites import HEADS, PATTERN, HookPoints
from jaxllama.ops import Backend, LayerCache, Ragged, Rotation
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

    def run(
        self,
        x: Float[Array, "batch seq dim"],
        angles: Rotation,
        cache: LayerCache | None,
        rows: Ragged | None,
        hooks: HookPoints,
    ) -> tuple[Float[Array, "batch seq dim"], LayerCache | None]:
        for name in ("q", "k", "v", "out", "q_norm", "k_norm"):
            refuse_own_call(getattr(self, name, None), f"attention.{name}")
        q, k, v = (y.reshape(*x.shape[:2], -1, self.config.head_dim) for y in self._project(x))
        q, k = self._adjust_by_rope(q, k, rows)
        if cache is None or rows is None:
            window = self._window(longest_row=x.shape[1])
            q, k = self.backend.rotate((q, k), *angles)
            k, v = self.backend.as_cached(k, v)
            mixed = self.backend.attend(q, k, v, window).reshape(*x.shape[:2], -1)
            # A padded head attends too. Only a gradient would show that, so decoding spares this.
            mixed = sharding.zero_padding(mixed, self.config, "heads")
            if hooks.uses(PATTERN):
                hooks.apply(PATTERN, self._pattern(q, k, window))
        else:
            qkv = q[0], k[0], v[0]
            mixed, cache = self.backend.attend_paged(qkv, cache, rows, self._window(), angles)
        mixed = hooks.apply_sharded(HEADS, mixed.reshape(*x.shape[:2], -1), self.config, "heads")
        return row_parallel(mixed, self.out), cache

    def _project(self, x: Array) -> list[Array]:
        config = self.config
        q, k, v = column_parallel(x, self.q, self.k, self.v)
        if config.has_qk_weights:
            q, k = self.q_norm.run(q), self.k_norm.run(k)
        if (limit := config.clip_qkv) is not None:
            q, k, v = (jnp.clip(y, -limit, limit) for y in (q, k, v))
        if config.attention_scale is not None:  # every kernel divides by the root
            q = self.backend.scaled(q, config.attention_scale * config.head_dim**0.5)
        return [q, k, v]

    def _adjust_by_rope(self, q: Array, k: Array, rows: Ragged | None) -> tuple[Array, Array]:
        """Llama 4 normalises the heads of layers with RoPE, and scales the queries of the rest."""
        config, rotates = self.config, [layer.rope != "none" for layer in self.layers]
        if config.qk_norm == "rope_layers" and any(rotates):
            gain = jnp.ones(config.head_dim)
            normed = (self.backend.rms_norm(x, gain, config.norm_eps) for x in (q, k))
            q, k = map(functools.partial(sharding.by_stage, rotates), normed, (q, k))
        if config.query_scaling and not all(rotates):
            scales = query_scales(config.query_scaling, q.shape[1], rows)
            q = sharding.by_stage(rotates, q, q * scales[:, None, None])
        return q, k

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
