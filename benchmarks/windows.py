"""Decode after a long context and after a short one, where every layer has a window."""

import functools
import json
import shutil
from pathlib import Path
from typing import Any

import jaxllama
from benchmarks.measuring import Bench, report
from jaxllama.checkpoint import locate, read_config
from jaxllama.cli.bench import decode_rate_after, random_prompts

WINDOW = 512
LONG = 8192
TOKENS = 64


def decoding(bench: Bench) -> None:
    folder = _as_mistral(locate(bench.model), bench.scratch / "windowed")
    for quantize in (None, "int4"):
        # The cache keeps both prompts, so that only the first turn waits for them.
        sizes: dict[str, Any] = {"max_seq_len": LONG + TOKENS, "cache_tokens": 2 * LONG}
        with jaxllama.load(
            folder, mesh="tensor=1", dtype="bfloat16", quantize=quantize, **sizes
        ) as llm:
            rate = functools.partial(decode_rate_after, llm, tokens=TOKENS, temperature=0)
            rates = bench.take_turns(
                {
                    name: functools.partial(rate, random_prompts(llm.config.vocab_size, 1, length))
                    for name, length in (("long", LONG), ("short", WINDOW))
                }
            )
        measure = f"Decode after {LONG:,} with a window of {WINDOW}, {quantize or 'bfloat16'}"
        report(measure, rates["long"], f"after {WINDOW}", rates["short"])


def _as_mistral(source: Path, folder: Path) -> Path:
    """A Llama's weights with a window, which is all that Mistral adds."""
    if (family := read_config(source).family) != "llama":
        raise SystemExit(f"The part `window` needs a Llama as --model, and not {family}.")
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": WINDOW,
        "max_position_embeddings": 2 * LONG,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
