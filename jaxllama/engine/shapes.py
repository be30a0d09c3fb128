"""The few static shapes that steps are padded to, and which of them a call can need.

XLA compiles a program for each shape, so these play the part of vLLM's CUDA graph sizes.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxllama.engine.request import Request
from jaxllama.engine.scheduler import SchedulerConfig, SchedulerOutput
from jaxllama.model import PAGE_SIZE, Transformer, pages_for
from jaxllama.ops import Buckets
from jaxllama.utils.arithmetic import bucket, ceil_div

MAX_DRAFT_TOKENS = 7  # with the row's last token, they fill a step of 8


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
    max_fused_tokens: int  # steps of up to this many tokens sample in the program that runs them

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
            multi_steps=1 if speculative else backend.steps_ahead(model.nbytes),
        )
        return cls(
            buckets=backend.buckets,
            scheduler=scheduler,
            max_seq_len=max_seq_len,
            samples_per_row=1 + MAX_DRAFT_TOKENS if speculative else 1,
            max_fused_tokens=backend.buckets.decode[-1] if backend.samples_in_decode else 0,
        )

    @property
    def every_size(self) -> Sizes:
        rows = self.scheduler.rows_per_replica
        decode, prefill = self.buckets.decode, self.buckets.prefill
        largest = max(self._budget_for(rows), prefill[-1])
        samples = bucket(rows * self.samples_per_row, decode)
        return Sizes(_up_to(largest, decode + prefill), _up_to(samples, decode))

    def sizes_for(self, requests: Sequence[Request], rows: int, minimal: bool) -> Sizes:
        """Enough for every step of these requests, among `rows` rows in all.

        A step takes the smallest size that is compiled, and the largest is its budget. So a batch
        is fastest with every size. `minimal` gives only those that these prompts need, for programs
        that may never be reused, as with hooks.
        """
        rows = min(rows, self.scheduler.rows_per_replica)
        decode, prefill = self.buckets.decode, self.buckets.prefill
        most_samples = rows * self.samples_per_row
        samples = _up_to(bucket(most_samples, decode), decode)
        if rows > 1 and not minimal:
            return Sizes(self.every_size.tokens, samples)
        lengths = {len(request.prompt) for request in requests}
        chunks = {min(n, prefill[-1]) for n in lengths} | {n % prefill[-1] for n in lengths} - {0}
        tokens = {bucket(size, prefill) for size in chunks}
        tokens.add(max(*tokens, self._budget_for(rows)))
        if any(request.end > len(request.prompt) + 1 for request in requests):
            largest = bucket(most_samples, decode + prefill)
            tokens |= {size for size in self.every_size.tokens if size <= largest}
            if any(request.constraint for request in requests):
                tokens.add(bucket(self._fewest_unfused_tokens, decode + prefill))
        return Sizes(sorted(tokens), samples)

    def size_of(self, step: SchedulerOutput, compiled: Iterable[int]) -> int:
        """The number of tokens that a step is padded to."""
        fewest = max(map(step.num_tokens, range(self.scheduler.replicas)))
        if not all(scheduled.decoding for scheduled in step.rows):
            # A prompt never runs at a decode size, whose kernels round differently on a CPU. So its
            # results do not depend on how much of it was cached.
            fewest = max(fewest, self.buckets.prefill[0])
        if step.needs_bitmasks:  # which are made while the layers run
            fewest = max(fewest, self._fewest_unfused_tokens)
        return min(size for size in compiled if size >= fewest)

    @property
    def _fewest_unfused_tokens(self) -> int:
        return max(self.max_fused_tokens, 1) + 1

    def _budget_for(self, rows: int) -> int:
        """A budget of which decoding rows leave at least half to prompts."""
        return bucket(2 * rows, self.buckets.prefill)


def _up_to(largest: int, buckets: tuple[int, ...]) -> list[int]:
    sizes = [buckets[0]]
    while sizes[-1] < largest:
        sizes.append(bucket(sizes[-1] + 1, buckets))
    return sizes
