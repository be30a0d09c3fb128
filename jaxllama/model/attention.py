"""Grouped-query attention, split by head, and its rotary position embeddings (RoPE)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllama.config import Layer, ModelConfig, Rope
from jaxllama.distributed import sharding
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
        if self.config.qk_norm:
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
        if config.qk_norm:
            q, k = self.q_norm.run(q), self.k_norm.run(k)
        if (limit := config.clip_qkv) is not None:
            q, k, v = (jnp.clip(y, -limit, limit) for y in (q, k, v))
        if config.attention_scale is not None:  # every kernel divides by the root
            q = self.backend.scaled(q, config.attention_scale * config.head_dim**0.5)
        return [q, k, v]

    def _window(self, longest_row: int = UNLIMITED) -> Window | None:
        """None where no stage's window hides anything, which some kernels need."""
        sizes = [layer.window or UNLIMITED for layer in self.layers]
        if min(sizes) >= longest_row:
            return None
        if len(set(sizes)) == 1:
            return Window(sizes[0])
        return Window(max(sizes), jnp.array(sizes, jnp.int32)[sharding.shard_index("layers")])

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
        spared = np.clip((turns - low) / (high - low), 0, 1)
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
