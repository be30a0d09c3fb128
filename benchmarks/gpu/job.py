"""What the supervisor asks of a part's process, and the timings that come back."""

import dataclasses
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu.results import Results

# From the most telling to the least. Each is a module of this package with a function `run(job)`.
PARTS = ("kernels", "reference", "decode", "ours", "peer", "story", "tests")


@dataclasses.dataclass(frozen=True)
class Decode:
    """A batch that decodes after prompts of these lengths."""

    lengths: tuple[int, ...]
    top_p: float | None = None  # greedy without it

    @property
    def sampling(self) -> dict[str, float]:
        own = {"temperature": 0} if self.top_p is None else {"temperature": 1, "top_p": self.top_p}
        return own | {"ignore_generation_config": True}

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        context = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        kind = "greedy" if self.top_p is None else "top-p"
        return f"{kind} decode at batch {len(self.lengths)} after {context}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    engine: str  # "jaxllama" or "transformers"
    devices: int
    weights: str
    work: str
    tokens_per_s: float
    # Of the measured bandwidth in decode, and of the measured rate of matmuls in prefill.
    share_of_limit: float | None = None

    def __str__(self) -> str:
        share = self.share_of_limit
        return (
            f"{self.engine} in {self.weights} on {self.devices} device(s), {self.work}: "
            f"{self.tokens_per_s:.1f} tokens/s"
            + ("" if share is None else f", {share:.0%} of the measured limit")
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    batch_sizes: list[int]
    contexts: list[int]
    prefill: int
    tokens: int
    repeats: int
    stories: str | None
    on_cpu: bool
    output: str

    @property
    def results(self) -> Results:
        return Results(Path(self.output))

    @property
    def prefill_work(self) -> str:
        return f"prefill of {self.prefill:,}"

    def decodes(self) -> list[Decode]:
        """Each batch at each context, and then a ragged one. The longest rows come last."""
        found = [Decode((n,) * size) for n in sorted(self.contexts) for size in self.batch_sizes]
        if (size := max(self.batch_sizes)) > 1:
            # As in use, most rows are short: each is a fixed multiple of the one before.
            longest = max(self.contexts)
            lengths = (round(longest / 64 ** (i / (size - 1))) for i in range(size))
            found.insert(-1, Decode(tuple(max(2, length) for length in lengths)))
        return found

    def median_rate(self, run: Callable[[], float]) -> float:
        """The first two runs compile and, for the peer, record its CUDA graphs."""
        return statistics.median([run() for _ in range(self.repeats + 2)][2:])

    def record(self, row: Row) -> None:
        self.results.add("timings", dataclasses.asdict(row), str(row))

    def recorded(self) -> list[Row]:
        return [Row(**fields) for fields in self.results.read().get("timings", [])]
