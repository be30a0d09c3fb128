"""Estimates the memory that a model takes on each device of a mesh, from its config alone."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.model import PAGE_SIZE, pages_for, token_bytes
from jaxllama.ops.paged_attention import BLOCK_TOKENS, MOST_PAIRS
from jaxllama.quantization import QuantFormat
from jaxllama.utils.arithmetic import ceil_div

_CHUNK = 2048  # the widest chunk of a prompt that is prefilled at once


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """For one device. Padding makes it the same on all of them."""

    sizes: dict[str, int]  # of the mesh
    weight_bytes: int
    token_bytes: int  # of one cached token
    cache_tokens: int  # in this device's replica
    temporary_bytes: int  # an estimate of a step's
    repeated_bytes: int  # the engine's copy of this device's KV head, where devices share one
    read_bytes: int  # the weights that one row's next token waits for, stage after stage

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.token_bytes

    @property
    def working_bytes(self) -> int:
        return self.temporary_bytes + self.repeated_bytes

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes

    def most_tokens(self, device_bytes: int) -> int:
        """The largest cache, in whole pages, that one replica has room for."""
        room = max(0, device_bytes - self.weight_bytes - self.working_bytes)
        return room // (self.token_bytes * PAGE_SIZE) * PAGE_SIZE


class DraftModel(NamedTuple):
    """A draft model, which lies on its target's mesh and has a cache of as many tokens."""

    config: ModelConfig
    formats: Mapping[str, QuantFormat]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, and the full-length rows that its cache must serve."""

    config: ModelConfig
    formats: Mapping[str, QuantFormat]  # of each quantised matrix
    dtype: np.dtype
    max_seq_len: int
    rows: int = 1
    draft: DraftModel | None = None
    int8_cache: bool = False
    whole_rows: bool = False  # whether the cache holds them so, even if the model has a window

    @property
    def window(self) -> int | None:
        """Behind which rows give their pages back.

        A draft model lags behind in the same pages, and so needs them all.
        """
        return None if self.whole_rows or self.draft else self.config.widest_window

    @property
    def row_tokens(self) -> int:
        """That one row takes of the cache, at most."""
        if self.window is None:
            return self._padded_length
        # The further page is there because a window can begin anywhere in one.
        return min(self._padded_length, (pages_for(self.window + _CHUNK) + 1) * PAGE_SIZE)

    @property
    def _padded_length(self) -> int:
        return pages_for(self.max_seq_len) * PAGE_SIZE

    @property
    def most_stages(self) -> int:
        return min(model.config.n_layers for model in (self, self.draft) if model)

    def on(self, sizes: Mapping[str, int]) -> MemoryEstimate:
        own = self._alone_on(sizes)
        if self.draft is None:
            return own
        other = dataclasses.replace(self, **self.draft._asdict())._alone_on(sizes)
        return dataclasses.replace(
            own,
            weight_bytes=own.weight_bytes + other.weight_bytes,
            token_bytes=own.token_bytes + other.token_bytes,
            temporary_bytes=max(own.temporary_bytes, other.temporary_bytes),
            repeated_bytes=own.repeated_bytes + other.repeated_bytes,
        )

    def _alone_on(self, sizes: Mapping[str, int]) -> MemoryEstimate:
        config = self.config
        weights, widths = self._weight_bytes(sizes), sharding.splits(config, sizes["tensor"])
        read = weights
        if sharding.repeats_kv(config, sizes["tensor"]):
            read = self._weight_bytes(sizes, repeated=True)
        blocks = sum(size for name, size in read.items() if name.startswith("blocks."))
        # An embedding is looked up, not read through, unless it is also the output.
        looked_up = 0 if config.tied else weights["embed.weight"]
        rows = ceil_div(self.rows, sizes["data"])
        return MemoryEstimate(
            sizes=dict(sizes),
            weight_bytes=sum(weights.values()),
            token_bytes=token_bytes(config, sizes, self.dtype, self.int8_cache),
            cache_tokens=rows * self.row_tokens,
            temporary_bytes=self._temporary_bytes(widths, rows),
            repeated_bytes=sum(size for name, size in read.items() if size != weights[name]),
            read_bytes=sum(read.values()) - looked_up + (sizes["stage"] - 1) * blocks,
        )

    def _weight_bytes(self, sizes: Mapping[str, int], repeated: bool = False) -> dict[str, int]:
        """By name, where the first block stands for all that a device holds."""
        depth = len(sharding.stage_layers(self.config.n_layers, sizes["stage"])[0])
        # Planning tries hundreds of meshes, so it lays out one block and counts the others.
        shallow = dataclasses.replace(self.config, n_layers=1)
        found = {}
        for name, parameter in sharding.parameters(shallow, {**sizes, "stage": 1}).items():
            layers = range(depth if name.startswith("blocks.") else 1)
            formats = (self.formats.get(name.replace(".0.", f".{j}.")) for j in layers)
            layout = parameter.repeated if repeated else parameter
            floats = math.prod(layout.local_shape) * layout.dtype_in(self.dtype).itemsize
            found[name] = sum(
                count * (format.shard_bytes(parameter.repeated) if format else floats)
                for format, count in collections.Counter(formats).items()
            )
        return found

    def _temporary_bytes(self, widths: Mapping[str, sharding.Split], rows: int) -> int:
        """A bound on XLA's temporaries in the programs that `make gpu-check` compiles."""
        dim, ffn, kv = (widths[axis].width for axis in ("embed", "ffn", "kv_heads"))
        chunk, itemsize = min(_CHUNK, self._padded_length), self.dtype.itemsize
        # A cache that is given as one long row is really many.
        longest = min(self._padded_length, self.config.context_length)
        activations = 4 * chunk * (4 * dim + 3 * ffn)
        # The reference attention, which serves where no kernel does, holds a block of scores.
        heads = widths["heads"].width // self.config.head_dim
        scores = 4 * heads * min(chunk * longest, MOST_PAIRS)
        unpacked = 3 * itemsize * dim * ffn if self.formats else 0
        # Decode holds a block of each row's keys and values, and a few copies of its logits.
        block = 2 * itemsize * min(BLOCK_TOKENS, longest) * kv
        decode = rows * (block + 4 * 4 * self.config.vocab_size)
        return max(activations + scores + unpacked, decode)
