"""Rotary position embeddings, in the pairing that Hugging Face uses."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxllama.config import Layer, ModelConfig, Rope
from jaxllama.distributed import sharding
from jaxllama.ops import Backend, Rotation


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
    if rope is None:  # turning by 0 changes nothing, and keeps the kernels that fuse RoPE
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
