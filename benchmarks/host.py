"""The host's work for one decode step, with a stand-in for the device."""

import functools
import json
import sys

import jaxllama
from benchmarks.measuring import Bench, report
from benchmarks.release import worker

_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}
_ROWS = (128, 256, 512)
# The call, and the device's seconds for each row. While the host waits, its caches go cold. Streams
# need that wait, or they would get many tokens at a time.
_LOADS = {
    "one call, no wait": "generate 0",
    "one call": "generate 40e-6",
    "a stream for each": "stream 40e-6",
}

# It answers each line with the milliseconds of processor time that all its threads spend on a step,
# from scheduling to the caller's text. It uses only what every release has.
_WORKER = """
import asyncio, functools, random, sys, time, jax, jaxllama, numpy as np

PROMPT, SHORT, LONG = 32, 100, 300
IDS = range(300, jaxllama.load_tokenizer(sys.argv[2]).vocab_size)

@functools.cache
def outputs(program, turn):
    def made(part):
        zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), part)
        if not hasattr(part, "token"):
            return zeros
        return zeros._replace(token=jax.numpy.array(random.choices(IDS, k=len(zeros.token))))

    return jax.tree.map(made, program.out_info[1], is_leaf=lambda part: hasattr(part, "token"))

def stand_in(program, weights, state, *inputs):
    found = outputs(program, random.randrange(8))
    if row_s and hasattr(found, "token"):
        time.sleep(row_s * len(found.token))
    return state, found

def generate(llm, prompts, **options):
    llm.generate(prompts, **options)

def stream(llm, prompts, **options):
    async def read(prompt):
        return "".join([chunk.text async for chunk in llm.astream(prompt, **options)])

    async def read_all():
        await asyncio.gather(*map(read, prompts))

    asyncio.run(read_all())

def seconds(call, rows, tokens):
    prompts = [random.choices(IDS, k=PROMPT) for _ in range(rows)]
    llm, began = loaded(rows), time.process_time()
    call(llm, prompts, max_gen_len=tokens, temperature=1, ignore_eos=True)
    return time.process_time() - began

@functools.cache
def loaded(rows):
    return jaxllama.load(
        sys.argv[1], tokenizer=sys.argv[2], random_weights=True, mesh="tensor=1",
        max_batch_size=rows, cache_tokens=rows * 512,
    )

jax.stages.Compiled.__call__ = stand_in
for line in sys.stdin:
    name, row_s, rows = line.split()
    call, row_s, rows = globals()[name], float(row_s), int(rows)
    # Both admit the same rows, so they differ by steps in which every row decodes.
    print(1e3 * (seconds(call, rows, LONG) - seconds(call, rows, SHORT)) / (LONG - SHORT))
    sys.stdout.flush()
"""


def steps(bench: Bench) -> None:
    """Larger batches beside the smallest, row for row, and 256 rows beside any earlier release."""
    folder = bench.scratch / "one_layer"
    folder.mkdir()
    tokenizer = jaxllama.load_tokenizer(bench.model)
    config = _CONFIG | {"vocab_size": tokenizer.vocab_size}
    (folder / "config.json").write_text(json.dumps(config))
    start = functools.partial(worker, bench, _WORKER, [str(folder), str(tokenizer.vocabulary.path)])
    with start(sys.executable) as ours, start(bench.release_python or sys.executable) as theirs:
        for name, call in _LOADS.items():
            contenders = {str(rows): functools.partial(ours, f"{call} {rows}") for rows in _ROWS}
            if bench.release_python:
                contenders["release"] = functools.partial(theirs, f"{call} 256")
            times = bench.take_turns(contenders)
            if bench.release_python:
                measure = f"Host's ms for a step of 256 rows, {name}"
                report(measure, times["256"], "the release", times["release"])
            each = {rows: [1e3 * ms / rows for ms in times[str(rows)]] for rows in _ROWS}
            for rows in _ROWS[1:]:
                measure = f"Host's microseconds for each of {rows} rows, {name}"
                report(measure, each[rows], f"{_ROWS[0]} rows", each[_ROWS[0]])
