"""What the benchmarks share: contenders that take turns, watched processes, and the report."""

import dataclasses
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Bench:
    model: str
    threads: int
    repeats: int
    scratch: Path

    def take_turns(
        self, contenders: Mapping[str, Callable[[], float]], warm_up: bool = True
    ) -> dict[str, float]:
        """The median of each. A shared machine's speed drifts, so no one has two runs in a row."""
        rounds = [
            {name: run() for name, run in contenders.items()} for _ in range(warm_up + self.repeats)
        ]
        return {name: statistics.median(r[name] for r in rounds[warm_up:]) for name in contenders}


def report(measure: str, ours: float, peer: str, theirs: float, target: str) -> None:
    """Prints a row of a Markdown table."""
    cells = (measure, f"{ours:.4g}", peer, f"{theirs:.4g}", f"{ours / theirs:.2f}", target)
    print(f"| {' | '.join(cells)} |", flush=True)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def watch(*command: object) -> tuple[str, int]:
    """A command's output, which must be short, and its peak private bytes (Linux's RssAnon)."""
    peak, words = 0, list(map(str, command))
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"RssAnon:\s+(\d+) kB", status):
                peak = max(peak, int(match[1]) * 1024)
            time.sleep(0.01)
        output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{words} failed with status {process.returncode}.")
    return output, peak
