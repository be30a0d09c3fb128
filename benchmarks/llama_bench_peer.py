"""The `llama-bench` and `llama-batched-bench` programs as a peer, as ik_llama.cpp has them.

Each warms up on a few tokens, and so has read all the weights before it times anything.
"""

import argparse
import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Measure(NamedTuple):
    """The decoding of `rows` rows, each after its own prompt. With no steps, the prefill."""

    rows: int
    prompt: int
    steps: int

    def __str__(self) -> str:
        if not self.steps:
            return f"Prefill of {self.prompt:,}"
        return "Decode, 1 row" if self.rows == 1 else f"Decode, {self.rows} rows"


class Program(NamedTuple):
    name: str  # of the peer
    command: list[str]

    @classmethod
    def parse(cls, text: str) -> "Program":
        name, _, command = text.partition("=")
        if not shlex.split(command):
            raise argparse.ArgumentTypeError("write it as 'NAME=path/to/program -fa 1'")
        return cls(name, shlex.split(command))

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        words = [*self.command, *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{shlex.join(words)} failed:\n{done.stderr[-2000:]}")
        return done


def llama_bench(
    program: Program, model: Path, threads: int, measures: Sequence[Measure]
) -> list[float]:
    """The tokens per second of measures of one row, from one process."""
    flags = ["-p", ",".join(str(each.prompt) for each in measures if not each.steps) or "0"]
    for each in measures:
        flags += ["-gp", f"{each.prompt},{each.steps}"] if each.steps else []
    output = program.run("-m", model, "-t", threads, *flags, "-n", 0, "-r", 1, "-o", "json").stdout
    # Some programs print remarks between the list's items.
    tests = json.loads("".join(re.findall(r"^[\[ \]].*", output, re.M)))
    rates = {Measure(1, test["n_prompt"], test["n_gen"]): test["avg_ts"] for test in tests}
    return [rates[each] for each in measures]


def llama_batched_bench(
    program: Program, model: Path, threads: int, measures: Sequence[Measure]
) -> list[float]:
    """The tokens per second of decodes that differ only in their rows, from one process."""
    ((prompt, steps),) = {(each.prompt, each.steps) for each in measures}
    rows = [each.rows for each in measures]
    sizes = "-npp", prompt, "-ntg", steps, "-npl", ",".join(map(str, rows))
    done = program.run("-m", model, "-t", threads, "-c", max(rows) * (prompt + steps), *sizes)
    # The columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG, T and S.
    table = [
        line.split("|") for line in re.findall(r"^\|( +\d.*)", done.stdout + done.stderr, re.M)
    ]
    rates = {int(cells[2]): float(cells[7]) for cells in table}
    return [rates[count] for count in rows]
