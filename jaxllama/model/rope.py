"""Rotary position embeddings, in the pairing that Hugging Face uses."""

import math

import numpy as np
from jaxtyping import Array, Int

from jaxllama.config import ModelConfig
from jaxllama.ops import Backend, Rotation


def rotation(backend: Backend, config: ModelConfig, positions: Int[Array, "batch seq"]) -> Rotation:
    angles = positions[..., None, None] * frequencies(config).astype(np.float32)
    gain = config.rope_scaling.attention_factor if config.rope_scaling else 1.0
    return backend.rotation(angles, gain)


def frequencies(config: ModelConfig) -> np.ndarray:
    """Radians per position for each pair. Scaling slows the slow pairs and spares the fast."""
    pairs = np.arange(config.head_dim // 2)
    plain = config.rope_theta ** (-2 * pairs / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return plain
    turns = scaling.original_context * plain / (2 * math.pi)
    if scaling.kind == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        spared = np.clip((turns - low) / (high - low), 0, 1)
    elif scaling.kind == "yarn":
        first, last = (
            config.head_dim / 2 * math.log(turns[0] / beta, config.rope_theta)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, config.head_dim - 1)
        spared = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    else:
        spared = np.zeros_like(plain)
    return spared * plain + (1 - spared) * plain / scaling.factor
