"""Times transformers, which decodes with a static cache and `torch.compile`, on random weights."""

import functools
import gc
import sys
import time
from typing import Any

import torch
import transformers

from benchmarks.gpu.job import Decode, Job, Row
from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.cli.bench import random_prompts

_CHUNK = 512  # tokens of each prompt at a time, so that a long batch fits the card


def run(job: Job) -> None:
    if not (job.on_cpu or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build.")
    device = "cpu" if job.on_cpu else torch.cuda.get_device_name()
    print(f"transformers {transformers.__version__} with torch {torch.__version__} on {device}")
    model = _random_model(job)

    def record(work: str, rate: float) -> None:
        job.record(
            Row(engine="transformers", devices=1, weights="bfloat16", work=work, tokens_per_s=rate)
        )

    with torch.no_grad():
        record(job.prefill_work, job.median_rate(functools.partial(_prefill_rate, job, model)))
        for decode in job.decodes():
            record(str(decode), _steady_decode_rate(job, model, decode))


def _random_model(job: Job) -> Any:
    config = read_config(job.model)
    shape = transformers.AutoConfig.for_model(**FAMILIES[config.family].write(config))
    with torch.device("cpu" if job.on_cpu else "cuda"):
        return transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()


def _compile_config(job: Job) -> Any:
    if not job.on_cpu:
        return transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    # Here the script is only being tried, so it traces but builds no kernels.
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    return config


def _prefill_rate(job: Job, model: Any) -> float:
    ids = torch.tensor(random_prompts(model.config.vocab_size, 1, job.prefill)).to(model.device)
    began = time.perf_counter()
    model(ids, logits_to_keep=1).logits.argmax().item()
    return job.prefill / (time.perf_counter() - began)


def _steady_decode_rate(job: Job, model: Any, decode: Decode) -> float:
    """Every run has the same cache. With a new one, each would record its CUDA graphs again."""
    torch.compiler.reset()  # which frees the last batch's graphs, and keeps shapes static
    gc.collect()
    width = max(decode.lengths)
    ids = torch.tensor(random_prompts(model.config.vocab_size, len(decode.lengths), width))
    mask = torch.arange(width) >= width - torch.tensor(decode.lengths)[:, None]
    inputs = ids.to(model.device), mask.long().to(model.device)
    cache = transformers.StaticCache(config=model.config, max_cache_len=width + job.tokens)
    counts, compiled = torch._dynamo.utils.counters["stats"], []

    def run() -> float:
        before = counts["unique_graphs"]
        _fill(model, cache, *inputs)
        rate = _decode_rate(job, model, cache, *inputs)
        compiled.append(counts["unique_graphs"] > before)
        return rate

    rate = job.median_rate(run)
    if not compiled[0] or any(compiled[-job.repeats :]):
        sys.exit("transformers compiled nothing, or did so while timed. So it is no fair peer.")
    return rate


def _fill(model: Any, cache: Any, ids: Any, mask: Any) -> None:
    """With all but the last token of each prompt."""
    cache.reset()
    positions, last = (mask.cumsum(1) - 1).clamp(min=0), ids.shape[1] - 1
    for start in range(0, last, _CHUNK):
        end = min(start + _CHUNK, last)
        model(
            ids[:, start:end],
            attention_mask=mask[:, :end],
            position_ids=positions[:, start:end],
            past_key_values=cache,
            logits_to_keep=1,
        )


def _decode_rate(job: Job, model: Any, cache: Any, ids: Any, mask: Any) -> float:
    times: list[float] = []

    # Unlike a streamer, this makes the peer wait for its device only at the two ends.
    def clock(so_far: Any, scores: Any) -> Any:
        if so_far.shape[1] - ids.shape[1] in (0, job.tokens - 1):
            scores[0, 0].item()
            times.append(time.perf_counter())
        return scores

    model.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=job.tokens,
        eos_token_id=None,
        pad_token_id=0,
        past_key_values=cache,
        compile_config=_compile_config(job),
        logits_processor=[clock],
    )
    first, last = times
    return len(ids) * (job.tokens - 1) / (last - first)
