"""How version 1 of runs, results files and n-gram stores identified its inputs. It is only read.

Those releases also ignored some keys of a config, so their digests are of the config without them.
"""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxllama.checkpoint.fingerprint import short_digest
from jaxllama.config import Layer, ModelConfig
from jaxllama.errors import SettingError


def ignored_window(config: ModelConfig) -> int | None:
    """The sliding window that those releases would not have applied."""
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


def run_base_digest(config: ModelConfig, longest: int, samples: Iterable[np.ndarray]) -> str:
    """A run's `model`, from a sample of the embedding and the first block's v, if it is floats."""
    if (window := ignored_window(config)) and longest > window:
        raise SettingError(
            f"This run began in a release that ignored the config's sliding_window of {window}, "
            f"and has an example of {longest} tokens. Remove that key to finish the run as it "
            "began, or choose another output."
        )
    return short_digest(array.tobytes() for array in samples)


def ngrams_checksum(index: Any) -> int:
    """The one in a store's header, which covers only a part of its `Index`."""
    parts = (index.starts, index.links[-1024:], index.followers[-1024:])
    return zlib.crc32(b"".join([str(index.max_order).encode(), *(p.tobytes() for p in parts)]))


def ngrams_digest(summary: str, index: Any) -> str:
    """The one in a results file. `summary` is `str(ngrams)`."""
    return short_digest(
        [summary.encode(), index.starts.tobytes(), index.followers[-1024:].tobytes()]
    )
