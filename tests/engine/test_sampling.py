"""Sampled frequencies against distributions worked out by sorting, in float64."""

import jax
import numpy as np
import pytest
from support import load, pairs_first

from jaxllama.ops.backend import Backend
from jaxllama.sampling.options import Options
from jaxllama.sampling.sampler import SamplingTensors

DRAWS = 20_000
LOGITS = np.random.default_rng(0).normal(0, 1.5, 43).astype(np.float32)


@pytest.fixture(scope="module")
def sample(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setenv("JAXLLAMA_CPU_KERNELS", "none")
        backend = load().model.backend
    assert request.param == "kernels" or type(backend) is Backend
    logits = np.tile(LOGITS, (DRAWS, 1))
    return jax.jit(lambda sampling, at: backend.sample(logits, logits, sampling.at(at))[0])


def exact(options):
    order = np.argsort(-LOGITS)
    p = np.exp(LOGITS[order].astype(np.float64) / options.temperature)
    p[options.top_k or len(p) :] = 0
    p[1:][np.cumsum(p)[:-1] / p.sum() >= options.top_p] = 0
    p[p < options.min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


SETTINGS = [
    {"temperature": 1.0, "top_p": 1.0},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.5, "top_p": 1.0, "top_k": 5},
    {"temperature": 1.0, "top_p": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_p": 0.8, "top_k": 20, "min_p": 0.3},
    {"temperature": 2.0, "top_p": 0.6, "top_k": 10},
]
CASES = pairs_first(["kernels", "reference"], SETTINGS, ["seed", "position"])


@pytest.mark.parametrize(
    ("sample", "settings", "varied"), CASES, indirect=["sample"], scope="module", ids=str
)
def test_frequencies_match_the_exact_distribution(sample, settings, varied):
    options, counter, fixed = Options(**settings), np.arange(DRAWS), np.full(DRAWS, 7)
    seeds, positions = (counter, fixed) if varied == "seed" else (fixed, counter)
    tokens = sample(SamplingTensors.of([(options, seed) for seed in seeds.tolist()]), positions)

    counts, p = np.bincount(tokens, minlength=len(LOGITS)), exact(options)
    # Four and a half standard deviations, which for a filtered token is nothing.
    assert np.all(np.abs(counts - DRAWS * p) <= 4.5 * np.sqrt(DRAWS * p * (1 - p))), counts
