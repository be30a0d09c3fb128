"""One row's decode after a long context, in a larger model and with other settings."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import jaxllama
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.measuring import Bench, report
from benchmarks.models import PEER_KINDS, PRESET, TOKENS, gguf_file, load, load_kind
from benchmarks.transformers_peer import Transformers
from jaxllama.cli.bench import (
    SHORT_PROMPT,
    decode_rate,
    random_prompts,
)

LONG_CONTEXT = 2048


@contextmanager
def _both(bench: Bench, kind: str) -> Iterator[tuple[jaxllama.LLM, LlamaCpp]]:
    """The two engines on the same weights."""
    path = gguf_file(bench, PEER_KINDS[kind])
    with load_kind(bench, kind) as llm, closing(LlamaCpp(path, bench.threads)) as peer:
        yield llm, peer


def long_context(bench: Bench) -> None:
    for kind in PEER_KINDS:
        with _both(bench, kind) as (llm, peer):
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
    bench, sizes = dataclasses.replace(bench, model=PRESET), (1, SHORT_PROMPT, tokens)
    for kind in PEER_KINDS:
        with _both(bench, kind) as (llm, peer):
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
