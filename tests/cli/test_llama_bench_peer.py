import argparse
import shlex
import sys

import pytest

from benchmarks.llama_bench_peer import Measure, Program, llama_batched_bench, llama_bench

FLAGS = """
import json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert (given["-fa"], given["-m"], given["-t"]) == ("1", "a model.gguf", "2")
"""
ONE_ROW = """
sizes = [(int(n), 0) for n in given["-p"].split(",")] + [json.loads(f"[{given['-gp']}]")]
tests = [{"n_prompt": p, "n_gen": n, "avg_ts": p + n / 100} for p, n in sizes]
print(json.dumps(tests, indent=2).replace("[\\n", "[\\n==== Repacked 225 tensors\\n", 1))
"""
BATCHES = """
assert (given["-npp"], given["-ntg"], given["-c"]) == ("16", "10", "832")
print('''|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|
|    16 |     10 |    8 |    208 |    0.320 |   400.00 |    0.400 |   200.00 |    0.720 |
|    16 |     10 |   32 |    832 |    1.024 |   500.00 |    1.280 |   250.00 |    2.304 |
''', file=sys.stderr)
"""


def program(code):
    return Program.parse("fork=" + shlex.join([sys.executable, "-c", FLAGS + code, "-fa", "1"]))


def test_a_programs_own_flags_are_kept_and_each_measure_gets_its_rate():
    measures = [Measure(1, 16, 48), Measure(1, 512, 0), Measure(1, 4096, 0)]
    assert llama_bench(program(ONE_ROW), "a model.gguf", 2, measures) == [16.48, 512, 4096]
    batches = [Measure(8, 16, 10), Measure(32, 16, 10)]
    assert llama_batched_bench(program(BATCHES), "a model.gguf", 2, batches) == [200, 250]
    with pytest.raises(SystemExit, match="AssertionError"):
        llama_bench(program(ONE_ROW), "another.gguf", 2, measures)
    with pytest.raises(argparse.ArgumentTypeError, match="NAME="):
        Program.parse("path/to/llama-bench")
