"""The few static shapes that steps are padded to, and which of them a call can need."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxllama.engine.input_batch import BatchShape
from jaxllama.engine.request import Request
from jaxllama.engine.scheduler import Capacity
from jaxllama.model import PAGE_SIZE, Transformer, pages_for
from jaxllama.ops import Buckets
from jaxllama.sampling.speculation import MOST_GUESSES
from jaxllama.utils.arithmetic import bucket, ceil_div


class Limits(NamedTuple):
    """Over all replicas."""

    max_batch_size: int
    cache_tokens: int


class Sizes(NamedTuple):
    """In one replica."""

    tokens: Sequence[int]  # that `forward` is compiled for
    samples: Sequence[int]  # that `sample` is compiled for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shapes:
    buckets: Buckets
    capacity: Capacity
    max_seq_len: int
    samples_per_row: int  # at most
    widest_sampling: int  # the tokens of the widest `forward` that samples too, or 0

    @classmethod
    def of(cls, model: Transformer, limits: Limits, max_seq_len: int, guessing: bool) -> "Shapes":
        backend = model.backend
        capacity = Capacity(
            replicas=backend.replicas,
            rows=limits.max_batch_size,
            pages=pages_for(ceil_div(limits.cache_tokens, backend.replicas)),
            page_size=PAGE_SIZE,
            mixed_budget=backend.buckets.mixed_budget,
            # With a guesser, each token may be the start of a guess.
            steps_ahead=1 if guessing else backend.steps_ahead(model.nbytes),
        )
        return cls(
            buckets=backend.buckets,
            capacity=capacity,
            max_seq_len=max_seq_len,
            samples_per_row=1 + MOST_GUESSES if guessing else 1,
            widest_sampling=backend.buckets.decode[-1] if backend.samples_in_decode else 0,
        )

    @property
    def every_size(self) -> Sizes:
        rows = self.capacity.rows_per_replica
        decode, prefill = self.buckets.decode, self.buckets.prefill
        widest = max(self._roomy(rows), prefill[-1])
        samples = bucket(rows * self.samples_per_row, decode)
        return Sizes(_up_to(widest, decode + prefill), _up_to(samples, decode))

    @property
    def fewest_for_masks(self) -> int:
        """Smaller steps sample in the same program, and so would have to wait for their masks."""
        return max(self.widest_sampling, 1) + 1

    def sizes_for(self, requests: Sequence[Request], rows: int, frugal: bool) -> Sizes:
        """Enough for every step of these requests, among `rows` rows in all.

        A step takes the smallest size that is compiled, and the largest is its budget. So a batch
        is fastest with every size, unless it is `frugal` because its programs may serve only once.
        """
        rows = min(rows, self.capacity.rows_per_replica)
        decode, prefill = self.buckets.decode, self.buckets.prefill
        most_samples = rows * self.samples_per_row
        samples = _up_to(bucket(most_samples, decode), decode)
        if rows > 1 and not frugal:
            return Sizes(self.every_size.tokens, samples)
        lengths = {len(request.prompt) for request in requests}
        pieces = {min(n, prefill[-1]) for n in lengths} | {n % prefill[-1] for n in lengths} - {0}
        tokens = {bucket(size, prefill) for size in pieces}
        tokens.add(max(*tokens, self._roomy(rows)))
        if any(request.end > len(request.prompt) + 1 for request in requests):
            widest = bucket(most_samples, decode + prefill)
            tokens |= {size for size in self.every_size.tokens if size <= widest}
            if any(request.constraint for request in requests):
                tokens.add(bucket(self.fewest_for_masks, decode + prefill))
        return Sizes(sorted(tokens), samples)

    def batch(self, tokens: int) -> BatchShape:
        rows = min(tokens, self.capacity.rows_per_replica)
        return BatchShape(tokens, rows, pages_for(self.max_seq_len))

    def _roomy(self, rows: int) -> int:
        """A budget of which decoding rows leave at least half to prompts."""
        return bucket(2 * rows, self.buckets.prefill)


def _up_to(largest: int, buckets: tuple[int, ...]) -> list[int]:
    sizes = [buckets[0]]
    while sizes[-1] < largest:
        sizes.append(bucket(sizes[-1] + 1, buckets))
    return sizes
