"""What the supervisor asks of a part's process, and the results that come back.

The supervisor runs in a Python that may lack every package, so this imports none at its top.
"""

import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllama.utils import files, strict_json

if TYPE_CHECKING:
    from jaxllama.evaluation.throughput import Figures, Traffic

# From the most telling to the least, each with the function of this package that takes its `Job`.
PARTS = {
    "kernels": "kernels:run",
    "one_row": "ours:one_row",
    "throughput": "ours:throughput",
    "reference": "reference:run",
    "experts": "ours:experts",
    "vllm": "vllm:run",
    "decode": "ours:decode",
    "ours": "ours:the_rest",
    "peer": "peer:run",
    "story": "story:run",
    "tests": "tests:run",
}
TOP_P = 0.95
TRAFFIC_SAMPLING = {"temperature": 1.0, "top_p": 1.0}  # as in `vllm bench throughput`
_UNTIMED_RUNS = 2  # which compile and, for transformers, record its CUDA graphs


@dataclasses.dataclass(frozen=True)
class Results:
    """The run's JSON file, which the supervisor and the parts add to in turn."""

    path: Path

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes())

    def write(self, results: dict[str, Any]) -> None:
        with files.atomic_write(self.path) as (partial,):
            partial.write_text(strict_json.dumps(results) + "\n")

    def update(self, **values: Any) -> None:
        self.write(self.read() | values)

    def add(self, section: str, entry: dict[str, Any], line: str) -> None:
        """Keeps the entry and prints the line at once, since the run may end at any moment."""
        self.update(**{section: [*self.read().get(section, []), entry]})
        print(line, flush=True)


@dataclasses.dataclass(frozen=True)
class Decode:
    """A batch that decodes after prompts of these lengths."""

    lengths: tuple[int, ...]
    top_p: float | None = None  # greedy without it

    @property
    def sampling(self) -> dict[str, float]:
        return {"temperature": 0} if self.top_p is None else {"temperature": 1, "top_p": self.top_p}

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        context = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        kind = "greedy" if self.top_p is None else "top-p"
        return f"{kind} decode at batch {len(self.lengths)} after {context}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    engine: str  # "jaxllama", "vLLM" or "transformers"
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
    mixture: str
    batch_sizes: list[int]
    contexts: list[int]
    prefill: int
    tokens: int
    repeats: int
    num_prompts: int
    input_len: int
    output_len: int
    request_rate: float
    stories: str | None
    vllm_python: str
    on_cpu: bool
    output: str

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def results(self) -> Results:
        return Results(Path(self.output))

    @property
    def prefill_work(self) -> str:
        return f"prefill of {self.prefill:,}"

    @property
    def one_row(self) -> Decode:
        return Decode((min(self.contexts),), TOP_P)

    def traffics(self) -> list["Traffic"]:
        """Offline, and then at the rate."""
        from jaxllama.evaluation.throughput import Traffic

        sizes = {name: getattr(self, name) for name in ("num_prompts", "input_len", "output_len")}
        return [Traffic(**sizes, request_rate=rate) for rate in (None, self.request_rate)]

    def longest_row(self) -> int:
        return max(max(self.prefill, *self.contexts) + self.tokens, self.traffics()[0].longest)

    def decodes(self) -> list[Decode]:
        """Each batch at each context, and then a ragged one. The longest rows come last."""
        found = [Decode((n,) * size) for n in sorted(self.contexts) for size in self.batch_sizes]
        if (size := max(self.batch_sizes)) > 1:
            # As in use, most rows are short: each is a fixed multiple of the one before.
            longest = max(self.contexts)
            lengths = (round(longest / 64 ** (i / (size - 1))) for i in range(size))
            found.insert(-1, Decode(tuple(max(2, length) for length in lengths)))
        return found

    @property
    def runs(self) -> range:
        return range(_UNTIMED_RUNS + self.repeats)

    def median_of(self, rates: list[float]) -> float:
        """`rates` has one for each of `runs`."""
        return statistics.median(rates[_UNTIMED_RUNS:])

    def median_rate(self, run: Callable[[], float]) -> float:
        return self.median_of([run() for _ in self.runs])

    def record_traffic(self, engine: str, traffic: "Traffic", figures: "Figures") -> None:
        from jaxllama.evaluation.throughput import describe

        entry = {"engine": engine, "work": str(traffic), **figures}
        self.results.add(
            "throughput", entry, f"{engine}, " + "\n  ".join(describe(traffic, figures))
        )

    def record(self, row: Row) -> None:
        self.results.add("timings", dataclasses.asdict(row), str(row))

    def recorded(self) -> list[Row]:
        return [Row(**fields) for fields in self.results.read().get("timings", [])]
