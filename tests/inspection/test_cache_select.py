"""Choosing rows of a cache of one's own."""

import re

import numpy as np
import pytest
from support import ROOT, assert_close, load, random_ids, slow
from torch_models import random_model

import jaxllama

ROWS = np.array([random_ids(70, seed) for seed in range(3)])


@pytest.mark.parametrize(
    "settings", [{}, slow({"mesh": "data=2,stage=2,tensor=2", "cache_dtype": "int8"})], ids=str
)
def test_selected_rows_go_on_as_their_sources_would(settings):
    llm, chosen = load(**settings), [2, 0, 2, 2, 1]
    _, cache = llm.step(ROWS, llm.new_cache(3))
    copies = cache.select(np.array(chosen))
    assert copies.lengths == (70,) * 5
    logits, _ = llm.step([[9], [9], [8], [9], [9]], copies)
    eights, _ = llm.step([[8]] * 5, cache.select(chosen))
    nines, _ = llm.step([[9]] * 3, cache)
    assert_close(np.asarray(logits)[[0, 1, 3, 4]], np.asarray(nines)[[2, 0, 2, 1]])
    assert_close(logits[2], eights[2])
    if not settings:
        assert_close(logits[2, 0], llm.logits([*ROWS[2], 8])[-1])


def test_bad_rows_and_a_used_cache_are_refused():
    llm = load()
    cache = llm.new_cache(3)
    for rows in ([], 1, [3], [-1], [0.5], [True, False], [[0]]):
        with pytest.raises(jaxllama.Error, match="row"):
            cache.select(rows)
    llm.step(ROWS, cache)
    with pytest.raises(jaxllama.Error, match="donated"):
        cache.select([0])


@pytest.mark.slow
def test_the_manuals_beam_search_equals_transformers(tmp_path):
    import torch

    page, names = (ROOT / "docs" / "migrating.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    model, prompt = random_model(tmp_path / "model", {}), random_ids(14)
    theirs = model.generate(
        torch.tensor([prompt]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=6,
        length_penalty=0,
        eos_token_id=None,
        output_scores=True,
        return_dict_in_generate=True,
    )
    beams, totals = names["beam_search"](load(tmp_path / "model", max_seq_len=128), prompt, 4, 6)
    assert beams.tolist() == theirs.sequences[:, 14:].tolist()
    assert_close(totals, theirs.sequences_scores)
