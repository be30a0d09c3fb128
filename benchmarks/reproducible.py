"""Decode and prefill with `reproducible=True` and without, in tokens per second."""

import functools

import jaxllama
from benchmarks.measuring import Bench, report
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate, prefill_rate

ROWS = 8
PROMPT = 512
TOKENS = 32


def cost(bench: Bench) -> None:
    for kind in ("bfloat16", "int4"):
        _compare(bench, kind)


def _compare(bench: Bench, kind: str) -> None:
    quantize = None if kind == "bfloat16" else kind
    load = functools.partial(
        jaxllama.load, bench.model, mesh="tensor=1", dtype="bfloat16", quantize=quantize
    )
    decode = functools.partial(decode_rate, context=SHORT_PROMPT, tokens=TOKENS, temperature=0)
    measures = {
        "decode": functools.partial(decode, rows=1),
        f"decode at batch {ROWS}": functools.partial(decode, rows=ROWS),
        f"prefill of {PROMPT}": functools.partial(prefill_rate, length=PROMPT),
    }
    with load(reproducible=True) as exact, load() as usual:
        for name, rate in measures.items():
            rates = bench.take_turns(
                {"with": functools.partial(rate, exact), "without": functools.partial(rate, usual)}
            )
            report(f"Reproducible {name}, {kind}", rates["with"], "without", rates["without"])
