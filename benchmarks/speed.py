"""Decode and prefill against the faster of the peers, in tokens per second."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

import jaxllama
from benchmarks.llama_bench_peer import Measure, llama_batched_bench, llama_bench
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.measuring import Bench, report
from benchmarks.models import GREEDY, TOKENS, gguf_file, load_kind
from jaxllama.cli.bench import SHORT_PROMPT, bytes_per_token, decode_rate, random_prompts
from jaxllama.ops.memory import read_bandwidth

LLAMA_CPP = "llama.cpp"
_BATCH_STEPS = 10
MEASURES = {
    "decode1": Measure(1, SHORT_PROMPT, TOKENS),
    "decode8": Measure(8, SHORT_PROMPT, _BATCH_STEPS),
    "decode32": Measure(32, SHORT_PROMPT, _BATCH_STEPS),
    "prefill512": Measure(1, 512, 0),
    "prefill4096": Measure(1, 4096, 0),
}
Contender = Callable[[], list[float]]  # gives a rate for each measure


def against_peers(bench: Bench, kind: str, peer_kind: str) -> None:
    """One row and batches take their turns apart, since a peer has a program for each."""
    path = gguf_file(bench, peer_kind)
    most_rows = max(each.rows for each in MEASURES.values())
    with load_kind(bench, kind, max_batch_size=most_rows) as llm:
        _our_rate(llm, Measure(1, SHORT_PROMPT, 2))  # warms up
        for is_batch in (False, True):
            if measures := [each for each in bench.measures if (each.rows > 1) == is_batch]:
                with _peers(bench, path, measures) as peers:
                    _compare(bench, llm, peers, measures, kind, peer_kind)


def _compare(
    bench: Bench,
    llm: jaxllama.LLM,
    peers: dict[str, Contender],
    measures: Sequence[Measure],
    kind: str,
    peer_kind: str,
) -> None:
    shares: list[tuple[Measure, float, float]] = []

    def ours() -> list[float]:
        rates = [_our_rate(llm, measure) for measure in measures]
        if decodes := [pair for pair in zip(measures, rates, strict=True) if pair[0].steps]:
            bandwidth, size = read_bandwidth(llm.mesh), bytes_per_token(llm)
            shares.extend((each, rate / each.rows * size, bandwidth) for each, rate in decodes)
            time.sleep(3)  # whatever runs just after that much memory is freed can be slowed
        return rates

    def shown(name: str, contender: Contender) -> list[float]:
        """A round can take minutes, so each turn's figures go to the terminal at once."""
        rates = contender()
        figures = (f"{each}: {rate:.4g}" for each, rate in zip(measures, rates, strict=True))
        print(f"{name}, {kind}", *figures, sep=". ", file=sys.stderr)
        return rates

    contenders = {"jaxllama": ours, **peers}
    rounds = bench.take_turns(
        {name: functools.partial(shown, name, each) for name, each in contenders.items()},
        warm_up=False,
    )
    for i, measure in enumerate(measures):
        rates = {name: [figures[i] for figures in rounds[name]] for name in contenders}
        fastest_first = sorted(peers, key=lambda name: -statistics.median(rates[name]))
        for name in fastest_first:
            label = f"{name} {peer_kind}" + (" (slower)" if name != fastest_first[0] else "")
            report(f"{measure}, {kind}", rates["jaxllama"], label, rates[name])
        if measure.steps:
            read, bandwidth = np.array([pair for of, *pair in shares if of == measure]).T / 1e9
            report(f"{measure}, {kind}, GB/s read", list(read), "bandwidth", list(bandwidth))


def _our_rate(llm: jaxllama.LLM, measure: Measure) -> float:
    """From the caller's timings, which leave compiling out."""
    if measure.steps:
        return decode_rate(llm, measure.rows, measure.prompt, measure.steps + 1, temperature=0)
    (prompt,) = random_prompts(llm.config.vocab_size, 1, measure.prompt)
    return measure.prompt / llm.generate(prompt, max_gen_len=1, **GREEDY).timing.first_token_s


@contextmanager
def _peers(bench: Bench, path: Path, measures: Sequence[Measure]) -> Iterator[dict[str, Contender]]:
    rows = max(each.rows for each in measures)
    rates, programs = (
        (llama_batched_bench, bench.llama_batched_benches)
        if rows > 1
        else (llama_bench, bench.llama_benches)
    )
    peers: dict[str, Contender] = {}
    with ExitStack() as stack:
        if bench.with_llama_cpp:
            context = max(each.prompt + each.steps for each in measures)
            peer = stack.enter_context(closing(LlamaCpp(path, bench.threads, rows, context)))
            peers[LLAMA_CPP] = _llama_cpp(peer, measures)
        for each in programs:
            peers[each.name] = functools.partial(rates, each, path, bench.threads, measures)
        yield peers


def _llama_cpp(peer: LlamaCpp, measures: Sequence[Measure]) -> Contender:
    rows = max(each.rows for each in measures)
    firsts = peer.first_tokens(rows, SHORT_PROMPT)  # which warms it up

    def rate(measure: Measure) -> float:
        if not measure.steps:
            return peer.prefill_rate(measure.prompt)
        if measure.rows == 1:
            return peer.decode_rate(1, measure.prompt, measure.steps + 1)
        # A batch's prompts take longer than its steps, so they stay in the cache.
        return peer.decode_from(firsts[: measure.rows], SHORT_PROMPT, measure.steps + 1)

    return lambda: list(map(rate, measures))
