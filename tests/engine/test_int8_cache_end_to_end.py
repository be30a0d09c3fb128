"""`cache_dtype="int8"`, from `load` and the command line."""

import json

import jax
import numpy as np
import pytest
from support import TINY, load, log_softmax, random_ids, run_command

import jaxllama

PROMPTS = [random_ids(3), random_ids(40)]
GREEDY = {"temperature": 0, "max_gen_len": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm():
    return load(cache_dtype="int8")


def test_logits_move_by_about_a_step_of_the_codes(llm):
    exact, rounded = (model.logits(PROMPTS[1]) for model in (load(), llm))
    # Each key and value is off by up to 1/254 of its head's largest, in each of two layers.
    assert 1e-4 < np.std(rounded - exact) / np.std(exact) < 8 / 254


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "kernels"),
    [({"mesh": "stage=2,tensor=3"}, ""), ({"draft": TINY}, ""), ({}, "none")],
    ids=["mesh", "draft", "twin"],
)
def test_other_ways_to_run_give_the_same_tokens(llm, settings, kernels, monkeypatch):
    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", kernels)
    other = load(cache_dtype=np.int8, **settings)
    for got, wanted in zip(*(m.generate(PROMPTS, **GREEDY) for m in (other, llm)), strict=True):
        assert got.tokens == wanted.tokens


def test_every_call_rounds_alike(llm):
    prompt = PROMPTS[1]
    done = llm.generate(prompt, **GREEDY)
    draft = llm.superpose(prompt, n_drafts=1, max_gen_len=8).alive[0]
    assert draft.tokens == done.tokens[:8]
    row = prompt + done.tokens
    uncached = log_softmax(llm.logits(row))[np.arange(len(row) - 1), row[1:]]
    # A value at a tie may take either code, so a few positions can differ by more than rounding.
    for cached in (done.logprobs, llm.score(row).logprobs[-20:]):
        assert np.median(np.abs(uncached[-20:] - cached)) < 1e-4


def test_it_takes_the_memory_that_was_planned(capsys):
    llm = load(cache_dtype="int8", cache_tokens=256)
    llm.generate([1, 5], max_gen_len=1)
    flags = f"--model={TINY}", "--devices=1", "--max_seq_len=256", "--cache_dtype=int8", "--json"
    plan = json.loads(run_command(capsys, "plan", *flags)[1])
    taken = sum(x.nbytes for x in jax.tree.leaves(llm._engine.runner.kv_cache))
    assert taken == 256 * 2 * 2 * 2 * (8 + 4)  # tokens, layers, keys and values, heads, bytes
    assert plan["meshes"][0]["cache_bytes"] == taken


@pytest.mark.parametrize("bad", ["int4", "uint8", "float16", "", 8, ["int8"]])
def test_another_dtype_is_refused(bad):
    with pytest.raises(jaxllama.Error, match=r"cache_dtype=.* Use int8, or leave it out"):
        load(cache_dtype=bad)
