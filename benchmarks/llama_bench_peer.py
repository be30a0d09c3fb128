"""Any `llama-bench` program as a peer, such as that of a fork of llama.cpp."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple


class Rates(NamedTuple):
    """In tokens per second."""

    prefill: float
    decode: float


class LlamaBench(NamedTuple):
    name: str
    command: list[str]

    @classmethod
    def parse(cls, text: str) -> "LlamaBench":
        name, _, command = text.partition("=")
        if not shlex.split(command):
            raise argparse.ArgumentTypeError("write it as 'NAME=path/to/llama-bench -fa 1'")
        return cls(name, shlex.split(command))

    def rates(self, model: Path, threads: int, prompt: int, tokens: int) -> Rates:
        """Each measure runs twice, and the second counts, because the process is new."""
        flags = {"-m": model, "-t": threads, "-p": prompt, "-n": tokens, "-r": 2, "-o": "json"}
        words = [*self.command, *(str(word) for pair in flags.items() for word in pair)]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{shlex.join(words)} failed:\n{done.stderr[-2000:]}")
        return read_rates(done.stdout)


def read_rates(output: str) -> Rates:
    """From the JSON list, between whose items some programs print remarks."""
    lines = (line for line in output.splitlines() if line.startswith(("[", " ", "]")))
    rates = {bool(test["n_gen"]): test["samples_ts"][-1] for test in json.loads("".join(lines))}
    return Rates(prefill=rates[False], decode=rates[True])
