"""Fine-tuning the 135M model beside transformers, and decoding with an adapter.

Run as a module, it fine-tunes every weight in the dtype that it is given, for `full_memory`.
"""

import functools
import os
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxllama
from benchmarks.measuring import Bench, private_bytes, report, watch
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate
from jaxllama.ops.cpu import thread_count
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions
from jaxllama.training.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ROWS, WIDTH, RATE = 16, 4, 256, 2e-5
IDS = np.random.default_rng(0).integers(100, 500, (ROWS, WIDTH + 1), np.int32)
Contender = Callable[[], float]  # gives tokens/s


def our_training(dtype: str, method: str) -> Contender:
    llm = jaxllama.load(MODEL, dtype=dtype, mesh="tensor=1")
    if method == "lora":
        llm.add_adapter(rank=RANK)
    trainer = Trainer(llm.model, TrainingOptions(method=method, checkpointing=False), ROWS, WIDTH)

    def train() -> float:
        began = time.perf_counter()
        _, norm = trainer.accumulate([Batch(IDS[:, :-1], IDS[:, 1:])], None, ROWS * WIDTH)
        trainer.update(1 / max(1, norm), RATE)
        jax.block_until_ready([trainer.get("weights", path) for path in trainer.paths])
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def torch_training(dtype: str, method: str) -> Contender:
    """Full training keeps float32 master weights, as ours does, and so computes under autocast."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(thread_count())
    held = dtype if method == "lora" else "float32"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=held).train()
    if method == "lora":
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, config).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)
    tokens = torch.tensor(IDS[:, :-1], dtype=torch.long)

    def train() -> float:
        began = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=held != dtype):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ROWS * WIDTH / (time.perf_counter() - began)

    return train


def _contenders(dtype: str, method: str) -> dict[str, Contender]:
    return {"ours": our_training(dtype, method), "peer": torch_training(dtype, method)}


def training(bench: Bench) -> None:
    for dtype in ("float32", "bfloat16"):
        rates = bench.take_turns(_contenders(dtype, "lora"))
        report(f"Training, 135M, {dtype}", rates["ours"], "peft", rates["peer"])


def full_training(bench: Bench) -> None:
    """torch stays in float32 beside both, since bfloat16 may take it minutes for one step."""
    contenders = _contenders("float32", "full") | {"bfloat16": our_training("bfloat16", "full")}
    rates, peer = bench.take_turns(contenders), "transformers in float32"
    report("Full training, 135M, float32", rates["ours"], peer, rates["peer"])
    report("Full training, 135M, bfloat16", rates["bfloat16"], peer, rates["peer"])


def full_autocast(bench: Bench) -> None:
    """For a processor with instructions for bfloat16."""
    rates = bench.take_turns(_contenders("bfloat16", "full"))
    report("Full training, 135M, bfloat16", rates["ours"], "transformers", rates["peer"])


def full_memory(bench: Bench) -> None:
    """Beside float32 weights, their gradient and AdamW's two moments."""
    for dtype in ("bfloat16", "float32"):
        output, peak = watch(sys.executable, "-m", __name__, dtype)
        libraries, n_params = map(int, output.split())
        measure = f"Peak GB of full training, 135M, {dtype}"
        report(measure, (peak - libraries) / 1e9, "its state", 16 * n_params / 1e9)


def _finetune_alone(dtype: str) -> None:
    jax.devices()  # which loads the last of the libraries
    libraries = private_bytes(os.getpid())
    llm = jaxllama.load(MODEL, dtype=dtype, mesh="tensor=1")
    # With the end token, a row has WIDTH inputs.
    data = [{"prompt": row[:1], "completion": row[1:-1]} for row in IDS.tolist()]
    llm.finetune(
        data,
        method="full",
        steps=3,
        batch_size=ROWS,
        held_out=0,
        checkpointing=True,
        progress=False,
    )
    print(libraries, llm.config.n_params)


def decoding(bench: Bench) -> None:
    models = {name: jaxllama.load(MODEL, mesh="tensor=1") for name in ("adapted", "bare")}
    models["adapted"].add_adapter(rank=RANK)
    shape = (1, SHORT_PROMPT, 64)
    rates = bench.take_turns(
        {n: functools.partial(decode_rate, m, *shape, temperature=0) for n, m in models.items()}
    )
    report("Decode with an adapter, 135M", rates["adapted"], "none", rates["bare"])


if __name__ == "__main__":
    _finetune_alone(sys.argv[1])
