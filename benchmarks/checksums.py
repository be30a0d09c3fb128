"""Measures what checking every byte adds to the time from a process's start to its first token.

    python -m benchmarks.checksums               # SmolLM2-1.7B; needs 3.4 GB of disk

It converts the model, and times that folder against a twin with the same files and no checksums.
Both are in the page cache, which is the worst case: a disk is slower than the hash.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import Bench, report, watch
from convert import convert
from jaxllama.checkpoint import manifest
from jaxllama.utils.files import write_json

_FIRST_TOKEN = """
import sys, time, jaxllama
llm = jaxllama.load(sys.argv[1], dtype="bfloat16", max_seq_len=2048, max_batch_size=1)
next(llm.stream("The capital of France is", temperature=0, max_gen_len=1))
print(time.time())
"""


def first_token_s(folder: Path) -> float:
    began = time.time()
    return float(watch(sys.executable, "-c", _FIRST_TOKEN, folder)[0]) - began


def without_checksums(folder: Path, twin: Path) -> Path:
    """Its files are links, so that both folders read the same pages."""
    shutil.copytree(folder, twin, copy_function=os.link, ignore=lambda *_: [manifest.NAME])
    write_json(twin / manifest.NAME, {"files": manifest.read(folder).files})
    return twin


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--to", choices=("orbax", "hf"), default="orbax")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--scratch", type=Path, help="a folder with room for the model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        scratch = Path(name)
        checked = convert(arguments.model, scratch / "checked", to=arguments.to, dtype="bfloat16")
        twin = without_checksums(checked, scratch / "twin")
        size = sum(manifest.read(checked).sizes.values())
        bench = Bench(arguments.model, os.cpu_count() or 1, arguments.repeats, scratch)
        seconds = bench.take_turns(
            {"checked": lambda: first_token_s(checked), "twin": lambda: first_token_s(twin)}
        )
    measure = f"Start to first token, {size / 1e9:.1f} GB, s"
    report(measure, seconds["checked"], "no checksums", seconds["twin"])


if __name__ == "__main__":
    main()
