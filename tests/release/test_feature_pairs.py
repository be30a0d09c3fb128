"""Every pair of features, against one device with its weights rounded and merged in NumPy."""

import itertools

import numpy as np
import pytest
from support import REFERENCE, TINY, assert_close, load, log_softmax, random_ids
from training.adapter_files import dequantized, merged_model, write_peft

import jaxllama

pytestmark = pytest.mark.slow

AXES = ("data", "stage", "tensor")
LOADED = (*AXES, "quantisation", "adapter", "draft", "olmo")
# Each of these is loaded and then batched, streamed and superposed. Loading is what takes time,
# so features come in threes, chosen so that every two meet.
SETS = [
    ("data", "stage", "quantisation"),
    ("stage", "tensor", "adapter"),
    ("tensor", "quantisation", "draft"),
    ("quantisation", "adapter", "olmo"),
    ("adapter", "draft", "data"),
    ("draft", "olmo", "stage"),
    ("olmo", "data", "tensor"),
]
PROMPTS = [random_ids(length) for length in (3, 17, 9)]


def test_every_two_features_meet():
    met = {frozenset(pair) for features in SETS for pair in itertools.combinations(features, 2)}
    assert met == set(map(frozenset, itertools.combinations(LOADED, 2)))


@pytest.mark.parametrize("features", SETS, ids="-".join)
def test_batches_streams_and_drafts_are_right(features, tmp_path, monkeypatch):
    base = REFERENCE / "olmo-clipped" if "olmo" in features else TINY
    quantize = "int4" if "quantisation" in features else None
    products = write_peft(tmp_path, base) if "adapter" in features else {}
    reference = merged_model(products, lambda _: 2, base, quantize and dequantized(base, quantize))
    monkeypatch.setattr(
        "jaxllama.engine.speculation.worthwhile", lambda *_: 3
    )  # though the draft is no smaller
    llm = load(
        base,
        mesh=",".join(f"{axis}={1 + (axis in features)}" for axis in AXES),
        quantize=quantize,
        adapter=tmp_path if products else None,
        draft=base if "draft" in features else None,
    )

    def logprobs(ids):
        return log_softmax(reference(np.pad(ids, (0, 32 - len(ids)))[None])[0, : len(ids)])

    chunks = list(llm.stream(PROMPTS, temperature=0, max_gen_len=8, ignore_eos=True))
    for index, prompt in enumerate(PROMPTS):
        own = [chunk for chunk in chunks if chunk.index == index]
        done = own[-1].completion
        assert [token for chunk in own for token in chunk.tokens] == done.tokens
        assert "".join(chunk.text for chunk in own) == done.text
        expected = logprobs(prompt + done.tokens)[len(prompt) - 1 : -1]
        assert done.tokens == expected[:, : llm.tokenizer.vocab_size].argmax(-1).tolist()
        assert_close(done.logprobs, expected[np.arange(8), done.tokens])
        assert bool(done.timing.guessed_tokens) == ("draft" in features)

    if "draft" in features:
        with pytest.raises(jaxllama.Error, match=r"Superposed.*draft"):
            llm.superpose(PROMPTS)
        return
    with load(base) as one:
        monkeypatch.setattr(one._engine.programs, "model", reference)
        expected = one.superpose(PROMPTS, max_gen_len=4, temperature=1)
    found = llm.superpose(PROMPTS, max_gen_len=4, temperature=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert [draft.tokens for draft in ours.alive] == [draft.tokens for draft in theirs.alive]
        assert_close([d.score for d in ours.alive], [d.score for d in theirs.alive])


def test_streaming_superposed_drafts_is_refused_by_name():
    with pytest.raises(jaxllama.Error, match="superpose, which cannot stream"):
        load().stream("a", n_drafts=3)
