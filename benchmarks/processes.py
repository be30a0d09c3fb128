"""Whole processes: the time to the first tokens, peak memory, and a long file of prompts."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time

import numpy as np

import jaxllama
from benchmarks.measuring import ROOT, Bench, report, timed, watch
from jaxllama.checkpoint import read_config

PROMPT = "The capital of France is"
# Each prints the time of its last token. Both have their default sizes, unless ours is given some.
_OURS = """
import sys, time, jaxllama
sizes = dict(zip(("max_seq_len", "max_batch_size"), map(int, sys.argv[4:])))
llm = jaxllama.load(sys.argv[1], dtype="bfloat16", **sizes)
llm.generate(sys.argv[2], temperature=0, max_gen_len=int(sys.argv[3]), ignore_eos=True)
print(time.time())
"""
_TRANSFORMERS = """
import sys, time, transformers
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
inputs = tokenizer(sys.argv[2], return_tensors="pt")
model.generate(**inputs, max_new_tokens=int(sys.argv[3]), do_sample=False, eos_token_id=None)
print(time.time())
"""
_DECODING = """
import sys, jaxllama
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate
llm = jaxllama.load(sys.argv[1], dtype="bfloat16", quantize="int4", mesh="tensor=1")
print([decode_rate(llm, 1, SHORT_PROMPT, tokens, temperature=0) for tokens in (8, 256)][-1])
"""
# Prints how much private memory a load adds, and the weights' size. The KV cache comes later.
_LOADING = """
import pathlib, sys, jax, tokenizers, jaxllama.checkpoint, jaxllama.loading
def private():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
jax.devices()
jaxllama.checkpoint.read_config(sys.argv[1])  # which imports the hub's client
libraries = private()
llm = jaxllama.load(sys.argv[1], dtype="bfloat16", quantize=sys.argv[2] or None, mesh="tensor=1")
print(private() - libraries, sum(array.nbytes for array in jax.tree.leaves(llm.model)))
"""
_COUNTING = """
import contextlib, io, sys, time, jax
from jaxllama.cli import main
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda name, *_, **__: name.endswith("backend_compile_duration") and compiles.append(name))
began = time.perf_counter()
with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
    main(sys.argv[1:])
print(time.perf_counter() - began, len(compiles))
"""


def start_up(bench: Bench, tokens: int = 16) -> None:
    """The model's files are in the page cache, and Python's bytecode is cached."""

    def run_s(program: str, *settings: str) -> float:
        began = time.time()
        command = sys.executable, "-c", program, bench.model, PROMPT, tokens
        return float(watch("env", *settings, *command)[0]) - began

    def cold_s() -> float:
        empty = f"JAX_COMPILATION_CACHE_DIR={tempfile.mkdtemp(dir=bench.scratch)}"
        # It writes as many programs there as it would to its own folder.
        return run_s(_OURS, empty, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.2")

    seconds = bench.take_turns(
        {"cold": cold_s, "peer": lambda: run_s(_TRANSFORMERS), "warm": lambda: run_s(_OURS)}
    )
    for name, state in (("cold", "nothing compiled"), ("warm", "programs cached")):
        measure = f"Start to {tokens} tokens, {state}, s"
        report(measure, seconds[name], "transformers", seconds["peer"])

    _, peak = watch(sys.executable, "-c", _OURS, bench.model, PROMPT * 100, 64, 2048, 1)
    config = read_config(bench.model)
    cache = 2048 * 2 * config.n_layers * config.n_kv_heads * config.head_dim
    allowed = 1.3 * 2 * (config.n_params + cache) + 700e6
    report("Peak private memory, GB", peak / 1e9, "1.3 × (weights + cache) + 0.7", allowed / 1e9)


def loaded_memory(bench: Bench) -> None:
    for quantize in ("", "int8", "int4"):
        output, _ = watch(sys.executable, "-c", _LOADING, bench.model, quantize)
        added, weights = (int(word) / 1e9 for word in output.split())
        report(f"Memory after loading, {quantize or 'bfloat16'}, GB", added, "the weights", weights)


def rounding(bench: Bench) -> None:
    def load_s(quantize: str | None) -> float:
        return timed(
            lambda: jaxllama.load(bench.model, dtype="bfloat16", quantize=quantize).close()
        )

    seconds = bench.take_turns({"int4": lambda: load_s("int4"), "plain": lambda: load_s(None)})
    report("Loading and rounding to int4, s", seconds["int4"], "loading alone", seconds["plain"])


def beside_busy_processes(bench: Bench, count: int = 2) -> None:
    def rate(threads: int) -> float:
        setting = f"JAXLLAMA_NUM_THREADS={threads}"
        return float(watch("env", setting, sys.executable, "-c", _DECODING, bench.model)[0])

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        rates = bench.take_turns({"all": lambda: rate(bench.threads), "one": lambda: rate(1)})
    report(f"Decode beside {count} busy processes, int4", rates["all"], "one thread", rates["one"])


def many_prompts(bench: Bench) -> None:
    source, target = bench.scratch / "in.jsonl", bench.scratch / "out.jsonl"

    def run(count: int) -> tuple[float, ...]:
        rng = np.random.default_rng(0)
        prompts = (rng.integers(3, 500, rng.integers(4, 60)).tolist() for _ in range(count))
        source.write_text("".join(json.dumps({"prompt": ids}) + "\n" for ids in prompts))
        output, peak = watch(
            sys.executable,
            "-c",
            _COUNTING,
            "generate",
            f"--prompts_file={source}",
            f"--output_file={target}",
            "--overwrite",
            "--max_gen_len=8",
            "--max_seq_len=256",
            f"--model={ROOT / 'tests/data/reference/meta-llama2'}",
        )
        assert len(target.read_text().splitlines()) == count
        return *map(float, output.split()), peak / 1e9

    run(20)  # fills the compilation cache
    for unit, many, few in zip(("s", "compilations", "GB"), run(10_000), run(1_000), strict=True):
        report(f"10,000 prompts, tiny model, {unit}", many, "1,000", few)
