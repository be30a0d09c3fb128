"""A batch whose rows each have an adapter of their own, against the same batch of the base.

Run it as `python -m benchmarks.adapters`.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import jaxllama
from benchmarks.measuring import Bench, report, timed
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate_after, random_prompts
from jaxllama.ops.cpu import thread_count

ROWS = 8
RANK = 16
TOKENS = 64
PROMPT = 128


def mixed_batch(bench: Bench) -> None:
    """The base is a second model with no adapter loaded, so it runs its own programs."""
    settings: dict[str, Any] = {"mesh": "tensor=1", "dtype": "bfloat16"}
    with (
        jaxllama.load(bench.model, **settings) as base,
        jaxllama.load(bench.model, **settings) as llm,
    ):
        for seed in range(ROWS):
            llm.load_adapter(
                _random_adapter(llm, bench.scratch / f"adapter{seed}", seed), str(seed)
            )

        def prompts(model: jaxllama.LLM, length: int) -> list[Any]:
            names = model.adapter_names or [None] * ROWS
            rows = zip(random_prompts(model.config.vocab_size, ROWS, length), names, strict=True)
            return [{"prompt": ids, "adapter_name": name} for ids, name in rows]

        def decoding(model: jaxllama.LLM) -> float:
            return decode_rate_after(model, prompts(model, SHORT_PROMPT), TOKENS, temperature=0)

        def prefill(model: jaxllama.LLM) -> float:
            rows = prompts(model, PROMPT)
            return ROWS * PROMPT / timed(lambda: model.generate(rows, max_gen_len=1))

        for title, rate in (("Decode", decoding), ("Prefill", prefill)):
            models = {"adapters": llm, "base": base}
            rates = bench.take_turns({n: functools.partial(rate, m) for n, m in models.items()})
            measure = f"{title}, {ROWS} rows with {ROWS} adapters of rank {RANK}"
            report(measure, rates["adapters"], "the base", rates["base"])


def _random_adapter(llm: jaxllama.LLM, folder: Path, seed: int) -> Path:
    """On every matrix of every block. A new adapter's `b` is zero, so it is filled in."""
    llm.add_adapter(RANK, targets="attention,mlp", seed=seed)
    factors = nnx.state(llm.model, nnx.LoRAParam)
    nnx.update(llm.model, jax.tree.map(lambda x: x + 1e-3, factors))
    llm.save_adapter(folder)
    llm.set_adapter(None)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("| Measure | Tokens/s | Against | Its figure | Ratio | Range |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        mixed_batch(Bench(arguments.model, thread_count(), arguments.repeats, Path(scratch)))


if __name__ == "__main__":
    main()
