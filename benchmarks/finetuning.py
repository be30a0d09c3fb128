"""LoRA's speed: training against transformers with peft, and decoding against the bare model.

    python -m benchmarks.finetuning [--model=SOURCE] [--dtype=float32] [--only=training]

Contenders take turns, and each figure is a median. The first round, which compiles, is left out.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

import jaxllama
from jaxllama.ops.cpu import thread_count
from jaxllama.training import step
from jaxllama.training.batches import Batch
from jaxllama.training.settings import Settings

RANK, ROWS, WIDTH = 16, 4, 256
Contender = Callable[[], float]  # gives tokens/s


def our_training(source: str, dtype: str, ids: np.ndarray) -> Contender:
    llm = jaxllama.load(source, dtype=dtype, mesh="tensor=1")
    llm.add_adapter(rank=RANK)
    model, batch, settings = llm.model, Batch(ids[:, :-1], ids[:, 1:]), Settings()
    state = step.State.start(model)

    def train() -> float:
        nonlocal state
        began = time.perf_counter()
        _, gradient = step.accumulate(model, state.factors, [batch], None, checkpointing=False)
        gain = 1 / max(ROWS * WIDTH, step.norm(model, gradient))
        state = step.update(state, gradient, gain, settings.learning_rate, settings)
        for part in state.factors.values():
            next(iter(part.values())).block_until_ready()
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def peft_training(source: str, dtype: str, ids: np.ndarray) -> Contender:
    import peft
    import torch
    import transformers

    torch.set_num_threads(thread_count())
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    factors = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(factors, Settings.learning_rate, weight_decay=0, fused=True)
    tokens = torch.tensor(ids[:, :-1], dtype=torch.long)

    def train() -> float:
        began = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def decoding(source: str, dtype: str, adapted: bool) -> Contender:
    llm = jaxllama.load(source, dtype=dtype, mesh="tensor=1")
    if adapted:
        llm.add_adapter(rank=RANK)
    prompt = list(range(100, 132))

    def decode() -> float:
        done = llm.generate(prompt, max_gen_len=64, temperature=0, ignore_eos=True)
        return 1 / statistics.median(done.timing.step_s)

    return decode


def compare(title: str, contenders: dict[str, Contender], rounds: int) -> None:
    rates = [[run() for run in contenders.values()] for _ in range(1 + rounds)][1:]
    medians = np.median(rates, axis=0)
    figures = [
        f"{name} {median:.1f} ({min(own):.1f} to {max(own):.1f})"
        for name, median, own in zip(contenders, medians, np.transpose(rates), strict=True)
    ]
    print(
        f"{title}, tokens/s: {'; '.join(figures)}; ratio {medians[0] / medians[1]:.2f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--only", choices=["training", "decoding"])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    model = flags.model, flags.dtype
    if flags.only != "training":
        pair = {"adapter": decoding(*model, True), "bare": decoding(*model, False)}
        compare(f"Decoding in {flags.dtype}", pair, flags.rounds)
    if flags.only != "decoding":
        ids = np.random.default_rng(0).integers(100, 500, (ROWS, WIDTH + 1), np.int32)
        pair = {"jaxllama": our_training(*model, ids), "peft": peft_training(*model, ids)}
        compare(f"Training in {flags.dtype}", pair, flags.rounds)


if __name__ == "__main__":
    main()
