"""LoRA on the 135M model: training beside transformers with peft, and decoding."""

import functools
import time
from collections.abc import Callable

import numpy as np

import jaxllama
from benchmarks.measuring import Bench, report
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate
from jaxllama.ops.cpu import thread_count
from jaxllama.training import step
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ROWS, WIDTH = 16, 4, 256
Contender = Callable[[], float]  # gives tokens/s


def our_training(dtype: str, ids: np.ndarray) -> Contender:
    llm = jaxllama.load(MODEL, dtype=dtype, mesh="tensor=1")
    llm.add_adapter(rank=RANK)
    model, batch, settings = llm.model, Batch(ids[:, :-1], ids[:, 1:]), TrainingOptions()
    state = step.State.start(model)

    def train() -> float:
        nonlocal state
        began = time.perf_counter()
        _, gradient = step.accumulate(model, state.factors, [batch], None, checkpointing=False)
        gain = 1 / max(ROWS * WIDTH, step.norm(gradient))
        state = step.update(state, gradient, gain, settings.learning_rate, settings)
        for part in state.factors.values():
            next(iter(part.values())).block_until_ready()
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def peft_training(dtype: str, ids: np.ndarray) -> Contender:
    import peft
    import torch
    import transformers

    torch.set_num_threads(thread_count())
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    factors = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        factors, TrainingOptions.learning_rate, weight_decay=0, fused=True
    )
    tokens = torch.tensor(ids[:, :-1], dtype=torch.long)

    def train() -> float:
        began = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def training(bench: Bench) -> None:
    ids = np.random.default_rng(0).integers(100, 500, (ROWS, WIDTH + 1), np.int32)
    for dtype in ("float32", "bfloat16"):
        rates = bench.take_turns(
            {"ours": our_training(dtype, ids), "peer": peft_training(dtype, ids)}
        )
        report(f"Training, 135M, {dtype}", rates["ours"], "peft", rates["peer"])


def decoding(bench: Bench) -> None:
    models = {name: jaxllama.load(MODEL, mesh="tensor=1") for name in ("adapted", "bare")}
    models["adapted"].add_adapter(rank=RANK)
    shape = (1, SHORT_PROMPT, 64)
    rates = bench.take_turns(
        {n: functools.partial(decode_rate, m, *shape, temperature=0) for n, m in models.items()}
    )
    report("Decode with an adapter, 135M", rates["adapted"], "none", rates["bare"])
