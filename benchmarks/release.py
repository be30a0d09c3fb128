"""This checkout beside an earlier release, each in a process of its own. They take turns."""

import contextlib
import functools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator

from benchmarks.measuring import Bench, report

# It answers each line with a rate, and uses only what every release has.
_WORKER = """
import sys, time, jaxllama
from jaxllama.cli.bench import prefill_rate, random_prompts

llm = jaxllama.load(sys.argv[1], mesh="tensor=1", dtype="bfloat16", quantize=sys.argv[2] or None)

def prompts(count, length):
    return random_prompts(llm.config.vocab_size, count, length)

def per_second(count, call, *arguments, **options):
    began = time.perf_counter()
    call(*arguments, **options)
    return count / (time.perf_counter() - began)

def decode(rows, tokens):  # whose prompts all fit in one step
    found = llm.generate(prompts(rows, 16), max_gen_len=tokens, temperature=0, ignore_eos=True)
    return sum(row.timing.tokens_per_s for row in found)

def choices(examples, count):
    (start,) = prompts(1, examples)
    questions = [start + question for question in prompts(count, 30) for _ in range(4)]
    return per_second(count, llm.score, questions, prompts(4 * count, 6))

def steps(rows):
    _, cache = llm.step(prompts(rows, 16), llm.new_cache(rows))
    began = time.perf_counter()
    for _ in range(16):
        logits, cache = llm.step(prompts(rows, 1), cache)
        logits.block_until_ready()
    return 16 * rows / (time.perf_counter() - began)

measures = {
    "Decode": lambda: decode(1, 48),
    "Decode at batch 8": lambda: decode(8, 32),
    "Prefill of 512": lambda: prefill_rate(llm, 512),
    "200 prompts of 4 tokens, prompts/s": lambda: per_second(
        200, llm.generate, prompts(200, 4), max_gen_len=1, temperature=0
    ),
    "Scoring 512 tokens": lambda: per_second(512, llm.score, prompts(1, 512)),
    "Scoring 4 choices, questions/s": lambda: choices(1, 12),
    "The same after 300 shared tokens": lambda: choices(300, 24),
    "Logits of 256 tokens": lambda: per_second(256, llm.logits, prompts(1, 256)),
    "step": lambda: steps(1),
    "step at batch 4": lambda: steps(4),
    "superpose": lambda: per_second(24, llm.superpose, prompts(1, 16), max_gen_len=24),
}
for line in sys.stdin:
    print(measures[line.strip()](), flush=True)
"""
_IN_EVERY_PRECISION = ("Decode", "Decode at batch 8", "Prefill of 512")
_MEASURES = re.findall(r'^    "(.+)": lambda', _WORKER, re.MULTILINE)


def compare(bench: Bench) -> None:
    if bench.release_python is None:
        print("Leaving out `release`, which needs --release_python.", file=sys.stderr)
        return
    for quantize in ("", "int8", "int4"):
        measures = _IN_EVERY_PRECISION if quantize else _MEASURES
        start = functools.partial(worker, bench, _WORKER, [bench.model, quantize])
        with start(sys.executable) as ours, start(bench.release_python) as theirs:
            for measure in measures:
                rates = bench.take_turns(
                    {
                        "ours": functools.partial(ours, measure),
                        "release": functools.partial(theirs, measure),
                    }
                )
                name = f"{measure}, {quantize or 'bfloat16'}"
                report(name, rates["ours"], "the release", rates["release"])


@contextlib.contextmanager
def worker(
    bench: Bench, code: str, arguments: list[str], python: str
) -> Iterator[Callable[[str], float]]:
    """Runs `code`, which answers each line of its input with a figure."""
    command, pipe = [python, "-c", code, *arguments], subprocess.PIPE
    # In the checkout, both would import the checkout.
    with subprocess.Popen(
        command, cwd=bench.scratch, stdin=pipe, stdout=pipe, text=True
    ) as process:

        def rate(measure: str) -> float:
            assert process.stdin and process.stdout
            print(measure, file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit(f"{python} failed."))

        yield rate
