import argparse
import shlex
import sys

import pytest

from benchmarks.llama_bench_peer import LlamaBench, Rates

PROGRAM = """
import json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert (given["-fa"], given["-m"], given["-t"], given["-o"]) == ("1", "a model.gguf", "2", "json")
tests = [{"n_gen": 0, "samples_ts": [1, int(given["-p"])]}]
tests += [{"n_gen": 9, "samples_ts": [1, int(given["-n"])]}]
print(json.dumps(tests, indent=2).replace("[\\n", "[\\n==== Repacked 225 tensors\\n", 1))
"""


def test_a_programs_own_flags_are_kept_and_its_warm_rates_are_read():
    peer = LlamaBench.parse("fork=" + shlex.join([sys.executable, "-c", PROGRAM, "-fa", "1"]))
    assert (peer.name, peer.rates("a model.gguf", 2, 512, 48)) == ("fork", Rates(512, 48))
    with pytest.raises(SystemExit, match="AssertionError"):
        peer.rates("another.gguf", 2, 512, 48)
    with pytest.raises(argparse.ArgumentTypeError, match="NAME="):
        LlamaBench.parse("path/to/llama-bench")
