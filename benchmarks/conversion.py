"""Measures the time and memory of converting, and the memory of loading, a large checkpoint.

    python -m benchmarks.conversion              # Llama 2 7B's size; needs 27 GB of disk
    python -m benchmarks.conversion --layers=4   # 2.1 GB

It writes a synthetic two-shard checkpoint in Meta's format, which needs torch. Private memory is
the peak of RssAnon, which leaves out mapped files and is reported by Linux only.
"""

import argparse
import dataclasses
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import ROOT, watch
from jaxllama.checkpoint.matching import stored_name
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.readers.meta import MODULES
from jaxllama.config import ModelConfig

TOKENIZER = ROOT / "tests/data/reference/meta-llama2/tokenizer.model"
LOAD = """
import sys, jax, jaxllama
small_cache = {"max_seq_len": 128, "max_batch_size": 1}
llm = jaxllama.load(sys.argv[1], dtype="bfloat16", mesh="tensor=1", **small_cache)
jax.block_until_ready(jax.live_arrays())
"""


def write_checkpoint(folder: Path, config: ModelConfig) -> None:
    import torch

    folder.mkdir()
    params = {"dim": config.dim, "n_heads": config.n_heads, "n_layers": config.n_layers}
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copy(TOKENIZER, folder)
    torch.manual_seed(0)
    noise = (torch.randn(config.vocab_size * config.dim) * 0.02).bfloat16()
    for shard in range(2):
        state = {}
        for i, (name, shape) in enumerate(config.tensor_shapes().items()):
            if len(shape) == 1:
                tensor = torch.ones(shape, dtype=torch.bfloat16)
            else:
                by_columns = name.endswith(("out.weight", "down.weight")) or name == "embed.weight"
                half = (shape[0], shape[1] // 2) if by_columns else (shape[0] // 2, shape[1])
                tensor = noise[2 * i + shard :][: half[0] * half[1]].reshape(half).clone()
            state[stored_name(name, MODULES)] = tensor
        torch.save(state, folder / f"consolidated.{shard:02}.pth")


def measure(*command: object) -> tuple[float, int]:
    """The seconds that a command and the following sync take, and its peak private bytes."""
    os.sync()
    start = time.perf_counter()
    _, peak = watch(*command)
    os.sync()
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=32, help="each adds 0.4 GB")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    config = dataclasses.replace(PRESETS["llama2-7b"], n_layers=arguments.layers)
    weights = 2 * config.n_params
    print(f"Two shards, {weights / 1e9:.2f} GB of bfloat16 weights")

    def report_load(label: str, folder: Path) -> None:
        seconds, peak = measure(sys.executable, "-c", LOAD, folder)
        print(
            f"load, {label}: {seconds:.1f} s, {peak / 1e9:.2f} GB private, "
            f"{peak / weights:.2f} x the weights"
        )

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source, output = Path(scratch).resolve() / "meta", Path(scratch).resolve() / "output"
        write_checkpoint(source, config)
        # Without --reflink=never, some file systems would share the blocks and copy nothing.
        copying, _ = measure("cp", "-r", "--reflink=never", source, output)
        print(f"cp and sync: {copying:.1f} s")
        for to in ("hf", "orbax"):
            shutil.rmtree(output)
            flags = f"--input={source}", f"--output={output}", f"--to={to}"
            seconds, peak = measure(sys.executable, "-m", "convert", *flags)
            print(
                f"convert --to={to}: {seconds:.1f} s, {seconds / copying:.2f} x cp, "
                f"{peak / 1e9:.2f} GB private"
            )
        report_load("Meta folder", source)
        report_load("converted folder", output)


if __name__ == "__main__":
    main()
