"""Calls that meet in the engine: threads against one list, and a stream beside a long prompt."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.batches import ROWS
from benchmarks.measuring import Bench, report, timed
from benchmarks.models import GREEDY, TOKENS, load
from benchmarks.one_row import LONG_CONTEXT
from jaxllama.cli.bench import SHORT_PROMPT, random_prompts


def threads(bench: Bench) -> None:
    with load(bench) as llm, ThreadPoolExecutor(ROWS) as pool:

        def generate(prompts: list[int] | list[list[int]]) -> object:
            return llm.generate(prompts, max_gen_len=TOKENS, **GREEDY)

        def rate(from_threads: bool) -> float:
            prompts = random_prompts(llm.config.vocab_size, ROWS, SHORT_PROMPT)
            seconds = timed(
                lambda: list(pool.map(generate, prompts)) if from_threads else generate(prompts)
            )
            return ROWS * TOKENS / seconds

        rates = bench.take_turns({"threads": lambda: rate(True), "list": lambda: rate(False)})
    report(f"{ROWS} threads", rates["threads"], "one list", rates["list"])


def longest_gap(bench: Bench) -> None:
    with load(bench) as llm, ThreadPoolExecutor(1) as pool:

        def prefill() -> float:
            (prompt,) = random_prompts(llm.config.vocab_size, 1, LONG_CONTEXT)
            return timed(lambda: llm.generate(prompt, max_gen_len=1))

        def gap() -> float:
            (prompt,) = random_prompts(llm.config.vocab_size, 1, SHORT_PROMPT)
            stream = llm.stream(prompt, max_gen_len=None, **GREEDY)
            next(stream)
            arrivals, other = [time.perf_counter()], pool.submit(prefill)
            while not other.done():
                next(stream)
                arrivals.append(time.perf_counter())
            stream.close()
            return max(later - earlier for earlier, later in itertools.pairwise(arrivals))

        seconds = bench.take_turns({"gap": gap, "prefill": prefill})
    measure = f"A stream's longest gap as {LONG_CONTEXT:,} tokens arrive, s"
    report(measure, seconds["gap"], "their prefill", seconds["prefill"])
