"""Names and helpers that several test files share."""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxllama
from jaxllama import cli

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "data" / "reference"
TINY = REFERENCE / "meta-llama2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(source=TINY, **settings):
    """A small float32 model on one device, unless `settings` say otherwise."""
    defaults = {"mesh": "tensor=1", "dtype": "float32", "max_seq_len": 256}
    return jaxllama.load(source, **defaults | settings)


def random_ids(length, seed=0):
    """Ordinary tokens of the reference models' vocabulary."""
    return np.random.default_rng([seed, length]).integers(3, 500, length).tolist()


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def assert_close(got, expected, atol=1e-4, err_msg=""):
    np.testing.assert_allclose(got, expected, atol=atol, rtol=0, equal_nan=False, err_msg=err_msg)


def slow(*values, **options):
    """A case of a parametrized test that is left to the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def quick_only(cases, *quick):
    """All the cases, of which the others are slow."""
    return [case if case in quick else slow(case) for case in cases]


def pairs_first(first, second, third):
    """Every combination. The quick ones cover each pair of values, and the rest are slow.

    `third` must be the shortest. A value that is a tuple gives several arguments.
    """
    cases = []
    for (i, a), (j, b), (k, c) in itertools.product(*map(enumerate, (first, second, third))):
        values = [x for part in (a, b, c) for x in (part if isinstance(part, tuple) else [part])]
        cases.append(values if (i + j) % len(third) == k else slow(*values))
    return cases


def run_command(capsys, *arguments):
    """`jaxllama` in this process: its status, its output and what it wrote to stderr."""
    with pytest.raises(SystemExit) as stop:
        cli.main(list(arguments))
    return stop.value.code, *capsys.readouterr()


def run_converter(*arguments):
    """`jaxllama convert` in this process: its status."""
    with pytest.raises(SystemExit) as stop:
        cli.main(["convert", *arguments])
    return stop.value.code


def with_devices(count):
    """The tests' `XLA_FLAGS`, for a process with another number of CPU devices."""
    return os.environ["XLA_FLAGS"].replace("device_count=8", f"device_count={count}")


def users_environment():
    """For a process with XLA's own defaults, and with this environment's commands on its path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"XLA_FLAGS": "", "PATH": path, "PYTHONPATH": str(ROOT)}
