"""Speculative decoding gives the tokens of plain decoding, in fewer steps."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, SMOL, TINY, assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama.engine.request import DraftState
from jaxllama.engine.shapes import MAX_DRAFT_TOKENS
from jaxllama.engine.speculation import look_up


@pytest.fixture(scope="module")
def plain(family):
    return load(family[0], max_seq_len=400)


@pytest.fixture(scope="module", params=["model", "lookup"])
def speculative(request, family):
    draft = family[1] if request.param == "model" else "lookup"
    return load(family[0], draft=draft, max_seq_len=400, max_batch_size=2, cache_tokens=400)


def looping(llm, length, seed=0):
    """A prompt whose greedy continuation soon repeats it."""
    start = random_ids(length, seed)
    return start + llm.generate(start, temperature=0, max_gen_len=60, ignore_eos=True).tokens


def same(got, expected):
    assert (got.tokens, got.text) == (expected.tokens, expected.text)
    assert got.finish_reason == expected.finish_reason
    assert_close(got.logprobs, expected.logprobs)


@pytest.mark.parametrize("length", [3, slow(270)])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.05, "top_k": 5}])
def test_tokens_and_logprobs_are_those_of_plain_decoding(plain, speculative, sampling, length):
    options = {"max_gen_len": 60, "seed": 1, "ignore_eos": True, **sampling}
    prompt = looping(plain, length)
    chunks = list(speculative.stream(prompt, **options))
    got = chunks[-1].completion
    same(got, plain.generate(prompt, **options))
    assert "".join(chunk.text for chunk in chunks) == got.text
    accepted = round(got.timing.acceptance_rate * got.timing.guessed_tokens)
    assert len(chunks) == 60 - accepted < 60


@pytest.mark.slow
def test_a_draft_that_is_its_target_is_always_right(monkeypatch):
    """A wrong position or cache in the draft would change no token, and only cost speed."""
    monkeypatch.setattr("jaxllama.engine.speculation.worthwhile", lambda *_: 3)
    done = load(draft=TINY).generate(random_ids(9), seed=0, max_gen_len=30, ignore_eos=True)
    assert (done.timing.guessed_tokens > 15, done.timing.acceptance_rate) == (True, 1)


def test_stops_and_limits_inside_a_run_of_draft_tokens(plain, speculative):
    prompt, greedy = looping(plain, 3), {"temperature": 0, "ignore_eos": True}
    whole = plain.generate(prompt, max_gen_len=30, **greedy)
    ends = [{"max_gen_len": n} for n in range(1, 12)]
    ends += [{"stop_token_ids": [token]} for token in whole.tokens[:12]]
    ends += [{"stop": whole.text[at : at + 3]} for at in range(0, 20, 4)]
    for end in ends:
        same(speculative.generate(prompt, **greedy, **end), plain.generate(prompt, **greedy, **end))


@pytest.mark.slow
def test_a_crowded_batch_with_a_penalty_and_a_processor(plain, speculative, monkeypatch):
    # At a GPU's cost, guesses pay in a batch.
    monkeypatch.setattr(speculative._engine.loop.core, "_extra_token_cost", 0.03)
    prompts = [looping(plain, 100 + seed, seed) for seed in range(3)]
    options = {
        "temperature": 0,
        "max_gen_len": 70,
        "ignore_eos": True,
        "repetition_penalty": 1.02,
        "top_logprobs": 2,
        # It would see a guess that leaked into the row's padding.
        "logits_processor": lambda logits, ids, n: logits + 9.0 * (ids[n] > 0) * logits,
    }
    results = speculative.generate(prompts, **options)
    for got, expected in zip(results, plain.generate(prompts, **options), strict=True):
        same(got, expected)
        assert [list(top) for top in got.top_logprobs] == [list(t) for t in expected.top_logprobs]
    assert sum(done.timing.guessed_tokens for done in results) > 10


@pytest.mark.slow
def test_on_a_mesh_of_all_three_axes(plain, family):
    llm = load(family[0], draft="lookup", mesh="data=2,stage=2,tensor=2", max_batch_size=2)
    prompts = [looping(plain, 3 + seed, seed) for seed in range(3)]
    options = {"temperature": 0, "max_gen_len": 40, "ignore_eos": True}
    results = llm.generate(prompts, **options)
    for got, prompt in zip(results, prompts, strict=True):
        same(got, plain.generate(prompt, **options))
    assert any(done.timing.acceptance_rate for done in results)


@pytest.mark.slow
def test_sampled_frequencies_pass_a_chi_square_test(plain, speculative):
    prompt, steps, draws = looping(plain, 3), 4, 500
    exact = {(): 1.0}
    for _ in range(steps):
        longer = {}
        for tokens, chance in exact.items():
            logits = plain.logits([*prompt, *tokens])[-1]
            best = np.argsort(-logits)[:2].tolist()
            for token, p in zip(best, np.exp(log_softmax(logits[best] / 0.5)), strict=True):
                longer[*tokens, token] = chance * p
        exact = longer

    options = {"temperature": 0.5, "top_k": 2, "top_p": 1, "max_gen_len": steps, "ignore_eos": True}
    results = [speculative.generate(prompt, seed=seed, **options) for seed in range(draws)]
    counts = collections.Counter(tuple(done.tokens) for done in results)
    assert counts.keys() <= exact.keys()
    assert {0.0, 1.0} <= {done.timing.acceptance_rate for done in results}
    statistic = sum((counts[t] - draws * p) ** 2 / (draws * p) for t, p in exact.items())
    assert statistic < 37.7  # the 99.9th percentile with 15 degrees of freedom


@pytest.mark.slow
def test_it_backs_off_from_a_draft_that_is_always_wrong(family):
    llm = load(family[0], draft=family[1])
    draft = llm._engine.proposer.programs.model
    draft.unembed.weight[...] *= -1
    timing = llm.generate([1, 5], temperature=0, max_gen_len=200, ignore_eos=True).timing
    assert timing.acceptance_rate == 0
    assert 1 < timing.guessed_tokens < 10


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(0, 30))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, seen_before):
    index = DraftState()
    look_up(index, tokens[:seen_before])
    matches = [
        (size, end)
        for size, end in itertools.product((2, 3, 6), range(len(tokens)))
        if end >= size and tokens[end - size : end] == tokens[-size:]
    ]
    size, end = max(matches, default=(0, len(tokens)))
    expected = list(itertools.islice(itertools.cycle(tokens[end:]), MAX_DRAFT_TOKENS))
    assert look_up(index, tokens) == (expected, size)


@pytest.mark.parametrize(
    ("draft", "message"),
    [(REFERENCE / "olmo-tied", "draft: .* another vocabulary"), ("nowhere", "draft: .*nowhere")],
)
def test_a_bad_draft_is_refused(draft, message):
    with pytest.raises(jaxllama.Error, match=message):
        load(draft=draft)


@pytest.mark.slow
def test_a_real_model_copies_with_lookup():
    prompt = "def area(width, height):\n    return width * height\n\n" * 2 + "def area("
    options = {"temperature": 0, "max_gen_len": 24}
    with load(SMOL, max_batch_size=1) as llm:
        expected = llm.generate(prompt, **options)
    with load(SMOL, max_batch_size=1, draft="lookup") as llm:
        got = llm.generate(prompt, **options)
    assert got.tokens == expected.tokens
    assert got.timing.acceptance_rate > 0.5
