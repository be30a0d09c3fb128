"""The keys of a config that were ignored when runs and results files had version 1."""

import dataclasses
import math
from collections.abc import Iterator

from jaxllama.config import Layer, ModelConfig


def ignored_window(config: ModelConfig) -> int | None:
    windows = (layer.window for layer in config.layers if layer.window)
    return min(windows, default=None) if config.family in ("llama", "olmo") else None


def older_readings(config: ModelConfig) -> Iterator[tuple[str, ModelConfig]]:
    """Each key that the config may have come from, and the config without it."""
    if ignored_window(config):
        config = dataclasses.replace(config, layer_pattern=(Layer(),))
        yield "sliding_window", config
    if scaling := config.rope_scaling:  # beside which rope_parameters was not read
        yield "rope_theta", dataclasses.replace(config, rope_theta=1e4)
        if scaling.kind == "yarn":
            gain = 1 + 0.1 * math.log(max(scaling.factor, 1))
            usual = dataclasses.replace(scaling, attention_factor=gain)
            yield "attn_factor", dataclasses.replace(config, rope_scaling=usual)
