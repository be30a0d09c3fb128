"""The few static shapes that steps are padded to, and which of them a call can need.

XLA compiles a program for each shape, so these play the part of vLLM's CUDA graph sizes.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxllama.engine.request import Request
from jaxllama.engine.scheduler import SchedulerConfig, SchedulerOutput
from jaxllama.model import PAGE_SIZE, Transformer, pages_for
from jaxllama.ops import Buckets
from jaxllama.utils.arithmetic import bucket, ceil_div

MAX_DRAFT_TOKENS = 7  # with the row's last token, they fill a step of 8
# Up to this many rows, a step is bound by reading the weights, and its padding costs little.
_SMALL_BATCH = 32


class Sizes(NamedTuple):
    """In one replica."""

    tokens: Sequence[int]  # that `forward` is compiled for
    samples: Sequence[int]  # that `sample` is compiled for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shapes:
    buckets: Buckets
    scheduler: SchedulerConfig
    max_seq_len: int
    samples_per_row: int  # at most
    fused: tuple[int, ...]  # the sizes whose steps sample in the program that runs them

    @classmethod
    def of(
        cls,
        model: Transformer,
        *,
        max_seq_len: int,
        max_batch_size: int,
        cache_tokens: int,
        speculative: bool = False,
    ) -> "Shapes":
        backend = model.backend
        scheduler = SchedulerConfig(
            replicas=backend.replicas,
            max_rows=max_batch_size,
            pages=pages_for(ceil_div(cache_tokens, backend.replicas)),
            page_size=PAGE_SIZE,
            mixed_budget=backend.buckets.mixed_budget,
            # The proposer must see each token before the next step.
            multi_steps=1 if speculative else backend.steps_ahead(model.active_nbytes),
        )
        return cls(
            buckets=backend.buckets,
            scheduler=scheduler,
            max_seq_len=max_seq_len,
            samples_per_row=1 + MAX_DRAFT_TOKENS if speculative else 1,
            fused=backend.buckets.decode if backend.samples_in_decode else (),
        )

    def with_cache_tokens(self, cache_tokens: int) -> "Shapes":
        pages = pages_for(ceil_div(cache_tokens, self.scheduler.replicas))
        return dataclasses.replace(self, scheduler=dataclasses.replace(self.scheduler, pages=pages))

    @functools.cached_property
    def every_size(self) -> Sizes:
        rows, buckets = self.scheduler.rows_per_replica, self.buckets
        coarse = _up_to(max(self._budget_for(rows), buckets.prefill[-1]), buckets.coarse)
        samples = bucket(rows * self.samples_per_row, buckets.decode)
        return Sizes(sorted({*coarse, *buckets.between}), _up_to(samples, buckets.decode))

    def sizes_for(self, requests: Sequence[Request], rows: int, minimal: bool) -> Sizes:
        """Enough for every step of these requests, among `rows` rows in all.

        A step takes the smallest size that is compiled, and the largest is its budget. So a large
        batch is fastest with every size. A lone prompt gets only those that it needs. `minimal`
        asks the same for a batch, whose programs may never be reused, as with hooks. If that batch
        is small, it keeps one size as its rows end.
        """
        rows = min(rows, self.scheduler.rows_per_replica)
        decode, prefill, coarse = self.buckets.decode, self.buckets.prefill, self.buckets.coarse
        most_samples = rows * self.samples_per_row
        samples = _up_to(bucket(most_samples, decode), decode)
        if rows > _SMALL_BATCH and not minimal:
            return Sizes(self.every_size.tokens, samples)
        decoding = _up_to(min(most_samples, self.every_size.tokens[-1]), coarse)
        if rows > 1 and not minimal:
            return Sizes(sorted({*decoding, *_up_to(self.every_size.tokens[-1], prefill)}), samples)
        if most_samples <= _SMALL_BATCH and minimal:
            decoding, samples = decoding[-1:], samples[-1:]
        lengths = {len(request.prompt) for request in requests}
        chunks = {min(n, prefill[-1]) for n in lengths} | {n % prefill[-1] for n in lengths} - {0}
        tokens = {bucket(size, prefill) for size in chunks}
        tokens.add(max(*tokens, self._budget_for(rows)))
        if any(request.end > len(request.prompt) + 1 for request in requests):
            tokens.update(decoding)
            if any(request.masked_from is not None for request in requests):
                tokens.add(min(filter(self._can_take_bitmasks, coarse)))
        return Sizes(sorted(tokens), samples)

    def size_of(self, step: SchedulerOutput, compiled: Iterable[int]) -> int:
        """The number of tokens that a step is padded to."""
        fewest = max(step.num_tokens)
        if step.prefilling:
            # A prompt never runs at a smaller size, whose kernels round differently on a CPU. So
            # its results do not depend on how much of it was cached.
            fewest = max(fewest, self.buckets.prefill[0])
        if step.needs_bitmasks:
            compiled = filter(self._can_take_bitmasks, compiled)
        return min(size for size in compiled if size >= fewest)

    def budget(self, compiled: Iterable[int]) -> int:
        """The most tokens that any kind of step can have."""
        return max(filter(self._can_take_bitmasks, compiled))

    def _can_take_bitmasks(self, size: int) -> bool:
        """They are made while the layers run, so its program must end before the sampler."""
        return size > 1 and size not in self.fused

    def _budget_for(self, rows: int) -> int:
        """A budget of which decoding rows leave at least half to prompts."""
        return bucket(2 * rows, self.buckets.prefill)


def _up_to(largest: int, buckets: tuple[int, ...]) -> list[int]:
    sizes = [buckets[0]]
    while sizes[-1] < largest:
        sizes.append(bucket(sizes[-1] + 1, buckets))
    return sizes
