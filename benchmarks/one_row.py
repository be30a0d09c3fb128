"""Decode and prefill at batch 1, in tokens per second."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jaxllama
from benchmarks.llama_bench_peer import Rates
from benchmarks.llama_cpp_peer import LlamaCpp, quantize_gguf, write_gguf
from benchmarks.measuring import Bench, report
from benchmarks.transformers_peer import Transformers
from jaxllama.cli.bench import (
    SHORT_PROMPT,
    bytes_per_token,
    decode_rate,
    prefill_rate,
    random_prompts,
)
from jaxllama.ops.memory import read_bandwidth

PEER_KINDS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PROMPT = 512
TOKENS = 48
LONG_CONTEXT = 2048
_PRESET = "llama3.2-1b"


def load(bench: Bench, **settings: object) -> jaxllama.LLM:
    defaults = {"mesh": "tensor=1", "dtype": "bfloat16", "random_weights": bench.model == _PRESET}
    return jaxllama.load(bench.model, **defaults | settings)  # type: ignore[arg-type]


def gguf_file(bench: Bench, peer_kind: str) -> Path:
    folder, name = bench.gguf_dir or bench.scratch, re.sub(r"[^\w.-]", "_", bench.model)
    path, unfinished = (folder / f"{name}-{peer_kind}.{suffix}" for suffix in ("gguf", "part"))
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if peer_kind == "BF16":
            with load(bench) as llm:
                write_gguf(llm, unfinished)
        else:
            quantize_gguf(gguf_file(bench, "BF16"), unfinished, peer_kind)
        unfinished.rename(path)
    return path


def load_kind(bench: Bench, kind: str, **settings: object) -> jaxllama.LLM:
    return load(bench, quantize=None if kind == "bfloat16" else kind, **settings)


@contextmanager
def both(bench: Bench, kind: str, rows: int = 1) -> Iterator[tuple[jaxllama.LLM, LlamaCpp]]:
    """The two engines on the same weights."""
    path = gguf_file(bench, PEER_KINDS[kind])
    with load_kind(bench, kind) as llm, closing(LlamaCpp(path, bench.threads, rows)) as peer:
        yield llm, peer


def against_peers(bench: Bench, kind: str, peer_kind: str) -> None:
    path = gguf_file(bench, peer_kind)
    with load_kind(bench, kind) as llm, closing(LlamaCpp(path, bench.threads)) as peer:
        bandwidths = []

        def ours() -> Rates:
            prefill = prefill_rate(llm, PROMPT)
            decode = decode_rate(llm, 1, SHORT_PROMPT, TOKENS, temperature=0)
            bandwidths.append(read_bandwidth(llm.mesh) / 1e9)
            return Rates(prefill, decode)

        def llama_cpp() -> Rates:
            return Rates(peer.prefill_rate(PROMPT), peer.decode_rate(1, SHORT_PROMPT, TOKENS))

        contenders: dict[str, Callable[[], Rates]] = {"ours": ours, "llama.cpp": llama_cpp}
        for program in bench.llama_benches:
            sizes = bench.threads, PROMPT, TOKENS
            contenders[program.name] = functools.partial(program.rates, path, *sizes)
        for warm_up in (functools.partial(decode_rate, llm, temperature=0), peer.decode_rate):
            warm_up(1, PROMPT // 2, 2)
            warm_up(1, SHORT_PROMPT, 2)
        rates = bench.take_turns(contenders, warm_up=False)
        weight_bytes = bytes_per_token(llm)
    prefill, decode = map(list, zip(*rates.pop("ours"), strict=True))
    for name, theirs in rates.items():
        label = f"{name} {peer_kind}"
        report(f"Decode, {kind}", decode, label, [each.decode for each in theirs])
        report(f"Prefill of {PROMPT}, {kind}", prefill, label, [each.prefill for each in theirs])
    reached = [rate * weight_bytes / 1e9 for rate in decode]
    report(f"Weights read, {kind}, GB/s", reached, "bandwidth", bandwidths)


def long_context(bench: Bench) -> None:
    for kind in PEER_KINDS:
        with both(bench, kind) as (llm, peer):
            (prompt,) = random_prompts(llm.config.vocab_size, 1, LONG_CONTEXT)
            peer.start([prompt])
            theirs: Callable[[], float] = functools.partial(
                peer.decode_from, [prompt[-1]], LONG_CONTEXT, TOKENS
            )
            rates = bench.take_turns({"ours": _decoder(llm, prompt), "peer": theirs})
        _report(f"Decode after {LONG_CONTEXT:,}, {kind}", kind, rates)


def int8_cache(bench: Bench, context: int = 4096) -> None:
    for kind in PEER_KINDS:
        with load_kind(bench, kind, cache_dtype="int8") as small, load_kind(bench, kind) as plain:
            (prompt,) = random_prompts(plain.config.vocab_size, 1, context)
            rates = bench.take_turns({"8": _decoder(small, prompt), "16": _decoder(plain, prompt)})
        measure = f"Decode after {context:,}, {kind}, 8-bit cache"
        report(measure, rates["8"], "16-bit cache", rates["16"])


def _decoder(llm: jaxllama.LLM, prompt: list[int]) -> Callable[[], float]:
    """The prompt stays in the cache from one run to the next."""
    options: dict[str, Any] = {"max_gen_len": TOKENS, "temperature": 0, "ignore_eos": True}
    return lambda: llm.generate(prompt, **options).timing.tokens_per_s


def larger_shape(bench: Bench, tokens: int = 24) -> None:
    bench, sizes = dataclasses.replace(bench, model=_PRESET), (1, SHORT_PROMPT, tokens)
    for kind in PEER_KINDS:
        with both(bench, kind) as (llm, peer):
            rates = bench.take_turns(
                {
                    "ours": functools.partial(decode_rate, llm, *sizes, temperature=0),
                    "peer": functools.partial(peer.decode_rate, *sizes),
                }
            )
        _report(f"Decode, {kind}, Llama 3.2 1B's shape", kind, rates)


def settings(bench: Bench) -> None:
    peer = Transformers(bench.model, bench.threads)
    with load(bench, max_seq_len=8192) as wide, load(bench, max_seq_len=512) as narrow:
        decode = functools.partial(decode_rate, rows=1, context=SHORT_PROMPT, tokens=TOKENS)
        rates = bench.take_turns(
            {
                "greedy": lambda: decode(wide, temperature=0),
                "top-p": lambda: decode(wide, temperature=0.8, top_p=0.95),
                "narrow": lambda: decode(narrow, temperature=0),
                "peer": lambda: peer.decode_rate(1, SHORT_PROMPT, TOKENS),
            }
        )
    report("Decode, bfloat16", rates["greedy"], "transformers", rates["peer"])
    report("Decode with top-p 0.95", rates["top-p"], "greedy", rates["greedy"])
    report("Decode with `max_seq_len` 8,192", rates["greedy"], "512", rates["narrow"])


def _report(measure: str, kind: str, rates: dict[str, list[float]]) -> None:
    report(measure, rates["ours"], f"llama.cpp {PEER_KINDS[kind]}", rates["peer"])
