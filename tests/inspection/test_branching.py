"""Scoring rows that share beginnings, against each row's own logits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, load, log_softmax, random_ids, slow

from jaxllama.engine.input_batch import BatchShape
from jaxllama.frontend import branching


@pytest.fixture(scope="module")
def plain():
    return load(max_seq_len=1024)


def prefix(row, at):
    return row.group, row.tokens[: at + 1]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6), min_size=1, max_size=40),
    st.sampled_from([0, 7, 256]),
)
def test_every_piece_finds_its_rows_tokens_in_its_slots(stems, spare):
    rows = sorted(
        {branching._Row(group, tuple(np.repeat(stem, 37).tolist())) for group, *stem in stems}
    )
    held, fed, ended = {}, 0, []
    shape = BatchShape(tokens=256, rows=4, pages=512)
    for step in branching._steps(rows, list(range(1000, 1000 + 5 * 37 + spare)), shape):
        assert len(step) <= shape.rows
        assert 0 < sum(len(piece.tokens) for _, piece in step) <= shape.tokens
        for row, (tokens, start, slots, *_) in step:
            assert tokens == row.tokens[start : len(slots)]
            held |= {slots[at]: prefix(row, at) for at in range(start, len(slots))}
            fed += len(tokens)
        for row, (_, _, slots, *_) in step:
            assert [held[slot] for slot in slots] == [prefix(row, at) for at in range(len(slots))]
            ended += [row] * (len(slots) == len(row.tokens))
    assert ended == rows
    assert fed == len({prefix(row, at) for row in rows for at in range(len(row.tokens))})


@pytest.mark.parametrize(
    ("mesh", "kernels"),
    [("tensor=1", ""), slow("tensor=1", "none"), slow("data=2,stage=2,tensor=2", "")],
)
def test_choices_score_as_they_do_alone(plain, mesh, kernels, monkeypatch):
    examples = random_ids(530)  # longer than a pass
    questions = [examples + random_ids(n) for n in (1, 20, 45)] + [random_ids(33), [1]]
    choices = [[], [7], [8], random_ids(5), random_ids(5), random_ids(40)]
    pairs = [(q, choice) for choice in choices for q in questions]
    hooks = {"blocks.0": lambda x: x + 0.1}
    logits = plain.logits([q + choice for q, choice in pairs], hooks=hooks)

    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", kernels)
    monkeypatch.setattr("jaxllama.frontend.passes.whole_rows", None)
    scores = load(mesh=mesh, max_seq_len=1024).score(*zip(*pairs, strict=True), hooks=hooks)

    for (question, choice), score, own in zip(pairs, scores, logits, strict=True):
        expected = log_softmax(own)[len(question) - 1 : -1]
        assert score.tokens == choice
        assert_close(score.logprobs, expected[np.arange(len(choice)), choice])
