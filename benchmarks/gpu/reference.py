"""The reference checkpoints, against the logits that Meta's and OLMo's own code gave for them."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import jax_device, kernels
from benchmarks.gpu.job import Job
from benchmarks.measuring import ROOT
from jaxllama import LLM
from jaxllama.loading import prepare
from jaxllama.ops.gpu import GpuBackend
from jaxllama.ops.gpu.kernels import Choices, Kernel, candidates

FOLDER = ROOT / "tests" / "data" / "reference"
NAMES = ("meta-llama31", "olmo-clipped", "meta-llama2", "meta-llama1", "olmo-tied")
DECODED = NAMES[0]  # alone, because decoding takes most of the compiling
TOLERANCE = 1e-4  # of a correct float32 implementation

_FLOAT32 = jnp.dtype("float32")


def run(job: Job) -> None:
    jax_device.announce(job)
    chosen, wrong = _chosen_for_float32(job), []
    for name in NAMES:
        with _load(FOLDER / name, chosen) as llm:
            for check, error in _errors(llm, FOLDER / name, decodes=name == DECODED):
                passed = error <= TOLERANCE
                entry = {"checkpoint": name, "check": check, "error": error, "passed": passed}
                line = f"{name}, {check}: {'right' if passed else 'WRONG'}, off by {error:.1e}"
                job.results.add("reference", entry, line)
                if not passed:
                    wrong.append(f"{name}'s {check}")
    if wrong:
        sys.exit(f"These are off by more than {TOLERANCE}: {', '.join(wrong)}.")


def _chosen_for_float32(job: Job) -> Choices:
    """The kernels that are timed. Trials at these tiny shapes take long, and may choose none."""
    chosen = []
    for (kernel, tiles, *_), _ in kernels.decisions(job, kernels.BFLOAT16_KERNELS):
        if tiles and kernel != Kernel.CUDNN:  # which has no float32
            index = candidates(kernel, kernels.DTYPE).index(tiles)
            chosen.append((kernel, candidates(kernel, _FLOAT32)[index]))
    return tuple(chosen)


def _load(folder: Path, chosen: Choices) -> LLM:
    with mock.patch.dict(os.environ, JAXLLAMA_GPU_KERNELS="none"):
        prepared = prepare(folder, mesh="tensor=1", dtype=_FLOAT32, max_seq_len=256)
    backend = GpuBackend(mesh=prepared.backend.mesh, dtype=_FLOAT32, kernels=chosen)
    prepared = dataclasses.replace(prepared, backend=backend, max_batch_size=2)
    return prepared.start()


def _errors(llm: LLM, folder: Path, decodes: bool) -> Iterator[tuple[str, float]]:
    expected = np.load(folder / "expected.npz")
    tokens, positions, logits = (expected[key] for key in ("tokens", "positions", "logits"))
    yield "logits", _largest_difference(llm.logits(tokens)[positions], logits)
    if not decodes:
        return
    # The two rows share their first steps, and then one goes on alone.
    ends = [-1, len(positions) // 2]
    prompts = [
        {"prompt": tokens[: positions[end] + 1].tolist(), "max_gen_len": limit}
        for end, limit in zip(ends, (12, 4), strict=True)
    ]
    rows = llm.generate(
        prompts, temperature=0, ignore_eos=True, ignore_generation_config=True, full_logprobs=True
    )
    cached = [np.asarray(row.full_logprobs) for row in rows]
    first = np.stack([logprobs[0] for logprobs in cached])
    yield "prefill", _largest_difference(first, jax.nn.log_softmax(logits[ends]))
    # The reference ends with the prompt, so the pass that was just checked stands in for it.
    whole = [
        llm.logits(row.prompt_tokens + row.tokens)[len(row.prompt_tokens) - 1 : -1] for row in rows
    ]
    later = jax.nn.log_softmax(np.concatenate(whole))
    yield "decode", _largest_difference(np.concatenate(cached), later)


def _largest_difference(got: np.ndarray, expected: jax.Array | np.ndarray) -> float:
    return float(np.abs(got - np.asarray(expected)).max())
