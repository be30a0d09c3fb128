"""What the benchmarks share: contenders that take turns, watched processes, and the report."""

import dataclasses
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.llama_bench_peer import Measure, Program

Result = TypeVar("Result")
Figures = float | list[float]  # of a single run, or of each round

ROOT = Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Bench:
    model: str
    threads: int
    repeats: int
    scratch: Path
    release_python: str | None = None  # has an earlier jaxllama
    gguf_dir: Path | None = None  # keeps the peers' files, which are otherwise in `scratch`
    # What `speed.against_peers` times, and against whom.
    measures: Sequence[Measure] = ()
    with_llama_cpp: bool = True
    llama_benches: Sequence[Program] = ()
    llama_batched_benches: Sequence[Program] = ()

    def take_turns(
        self, contenders: Mapping[str, Callable[[], Result]], warm_up: bool = True
    ) -> dict[str, list[Result]]:
        """Each one's figures. A shared machine's speed drifts, so no one has two runs in a row."""
        rounds = [
            {name: run() for name, run in contenders.items()} for _ in range(warm_up + self.repeats)
        ]
        return {name: [figures[name] for figures in rounds[warm_up:]] for name in contenders}


HEADING = "| Measure | jaxllama | Against | Its figure | Ratio | Range |\n|---|---|---|---|---|---|"


def report(measure: str, ours: Figures, peer: str, theirs: Figures) -> None:
    """Prints a row of a Markdown table. The ratio is the median over the rounds."""
    ours, theirs = (x if isinstance(x, list) else [x] for x in (ours, theirs))
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    ours_median, theirs_median = (f"{statistics.median(x):.4g}" for x in (ours, theirs))
    cells = (measure, ours_median, peer, theirs_median, f"{statistics.median(ratios):.2f}", spread)
    print(f"| {' | '.join(cells)} |", flush=True)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def private_bytes(pid: int) -> int:
    """Linux's RssAnon, which leaves out mapped files. It is 0 for a process that has ended."""
    match = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 if match else 0


def watch(*command: object) -> tuple[str, int]:
    """A command's output, which must be short, and its peak of `private_bytes`."""
    peak, words = 0, list(map(str, command))
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.01)
        output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{words} failed with status {process.returncode}.")
    return output, peak
