"""Which tokens of an example the loss covers."""

import dataclasses
import functools
import itertools
import re

import numpy as np
import pytest
from support import SMOL, TINY

import jaxllama
from jaxllama.loading import prepare
from jaxllama.training.examples import count_targets, encode_all, numbered, padded, with_references

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Red"},
    {"role": "user", "content": "And a box?"},
    {"role": "assistant", "content": "A box"},
]


@functools.cache
def reader_of(source):
    return prepare(source, mesh="tensor=1").input_processor


def taught_runs(reader, example):
    (encoded,) = encode_all(reader, numbered([example], "Example"), 256)
    runs = itertools.groupby(
        zip(encoded.loss_mask, encoded.ids.tolist(), strict=True), lambda x: x[0]
    )
    return encoded.ids.tolist(), [[token for _, token in run] for taught, run in runs if taught]


@pytest.mark.parametrize("source", [TINY, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_a_conversation_teaches_each_reply_and_its_end(source):
    reader = reader_of(source)
    ids, runs = taught_runs(reader, {"messages": TURNS})
    assert [reader.tokenizer.decode(run).strip() for run in runs] == ["Red", "A box"]
    assert all(run[-1] in reader.eos_ids for run in runs)
    assert ids == reader.tokenizer.encode_chat(TURNS[:-1]) + runs[-1]


def test_a_text_teaches_all_and_a_pair_its_completion():
    reader = reader_of(TINY)
    ids, runs = taught_runs(reader, {"text": "the cat sat"})
    assert (ids, runs) == (reader.tokenizer.encode("the cat sat", eos=True), [ids[1:]])
    assert taught_runs(reader, {"prompt": "the cat", "completion": " sat"}) == (
        ids,
        [ids[len(reader.tokenizer.encode("the cat")) :]],
    )


def test_no_example_is_cut_unless_max_length_asks_for_it():
    given = numbered([{"prompt": [5], "completion": [6] * n} for n in (254, 255)], "Example")
    reader = dataclasses.replace(reader_of(TINY), max_seq_len=256)
    assert len(encode_all(reader, given[:1], None)[0].ids) == 256
    with pytest.raises(jaxllama.Error, match=r"Example 1: It has 257 tokens.*max_length=256"):
        encode_all(reader, given, None)


def test_truncated_examples_are_counted_aloud():
    given = [{"prompt": [5] * p, "completion": [6] * c} for p, c in ((2, 2), (4, 9), (9, 2))]
    with pytest.warns(UserWarning, match=r"2 of 3 .* 8 tokens \(first: Example 1\), and 1 of them"):
        kept = encode_all(reader_of(TINY), numbered(given, "Example"), 8)
    assert [example.ids.tolist() for example in kept] == [[5, 5, 6, 6, 2], [5] * 4 + [6] * 4]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"messages": TURNS[:2]}, "no reply to learn"),
        ({"messages": [TURNS[1], {"role": "assistant", "content": " "}]}, "empty reply"),
        ({"prompt": "a", "completion": ""}, "completion is empty"),
        ({"prompt": 3, "completion": "a"}, "prompt must be a string"),
        ({"messages": [TURNS[1], TURNS[2] | {"reasoning": "Hm"}]}, "reasoning, for which"),
        ({"messages": [*TURNS[:4], {"role": "Assistant", "content": "a"}]}, r"\[4\].*Assistant"),
        ({"text": 3}, "must be a string"),
        ("plain", "Expected"),
    ],
)
def test_a_broken_example_is_named(example, message):
    with pytest.raises(jaxllama.Error, match=f"Example 0: .*{message}"):
        taught_runs(reader_of(TINY), example)


def encoded(*examples, max_length=None):
    return encode_all(reader_of(TINY), numbered(examples, "Example"), max_length)


def rows_of(*examples, **options):
    """Each row's ids, and those that the loss covers."""
    rows = [row for example in encoded(*examples, **options) for row in example.rows]
    return [(row.ids.tolist(), row.ids[row.loss_mask].tolist()) for row in rows]


def reply(text):
    return {"role": "assistant", "content": text}


def test_each_side_of_a_pair_is_its_prompt_and_completion():
    sides = {"chosen": " sat", "rejected": " ran off"}
    twins = rows_of(*({"prompt": "the cat", "completion": text} for text in sides.values()))
    assert rows_of({"prompt": "the cat", **sides}) == twins
    assert rows_of({side: "the cat" + text for side, text in sides.items()}) == twins
    ids = [([1, 5, 6, 2], [6, 2]), ([1, 5, 7, 8, 2], [7, 8, 2])]
    assert rows_of({"prompt": [1, 5], "chosen": [6, 2], "rejected": [7, 8]}) == ids
    assert rows_of({"chosen": np.array([1, 5, 6]), "rejected": [1, 5, 7, 8]}) == ids


def test_a_token_of_the_prompt_that_joins_one_side_is_scored_in_both():
    encode = reader_of(TINY).tokenizer.encode
    (_, chosen), (_, rejected) = rows_of({"prompt": "a t", "chosen": "he", "rejected": " a"})
    assert (chosen, rejected) == tuple(encode(t, eos=True)[2:] for t in ("a the", "a t a"))


def test_a_pair_of_conversations_teaches_no_reply_of_its_prompt():
    reader, prompt = reader_of(TINY), TURNS[:4]
    rows = rows_of({"prompt": prompt, "chosen": [reply("A box")], "rejected": [reply("No")]})
    for (ids, scored), text in zip(rows, ["A box", "No"], strict=True):
        assert ids == reader.tokenizer.encode_chat(prompt) + scored
        assert (reader.tokenizer.decode(scored).strip(), scored[-1]) == (text, 2)
    assert rows_of({"prompt": prompt, "completion": [reply("No")]}) == rows[1:]


def test_pairs_that_prefer_neither_side_are_left_out_aloud():
    def pair(chosen, rejected, prompt=1):
        return {"prompt": [5] * prompt, "chosen": chosen, "rejected": rejected}

    given = [pair([6], [7] * 9), pair([6], [6, 2]), pair([6] * 9, [6] * 8), pair([6], [7], 4)]
    with pytest.warns(UserWarning, match="of 4") as warned:
        rows = rows_of(*given, max_length=4)
    assert rows == [([5, 6, 2], [6, 2]), ([5, 7, 7, 7], [7, 7, 7])]
    assert re.search(r"1 of 4 pairs .* the same \(first: Example 1\)", str(warned[0].message))
    assert re.search(r"3 of 4 .* truncated .* 2 of them left out", str(warned[1].message))
    for examples, message in [
        (given[1:2], "In every pair, chosen and rejected are the same"),
        ([pair([6], [7] * 9999)], "Example 0: It has 10001 tokens"),
        ([pair([6], [10**6])], "Example 0: rejected: Token id"),
        ([given[0], {"text": "a"}], "Example 1: It is no preference pair, but Example 0 is a pair"),
        ([given[0], pair("a", "b") | {"prompt": "c", "system": "S"}], "1: .* of conversations"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            encoded(*examples)


def test_a_batch_holds_each_pairs_rows_side_by_side_with_their_references():
    pairs = encoded(*({"prompt": [5], "chosen": [6] * n, "rejected": [7] * 4} for n in (1, 9, 5)))
    sums = [batch.targets.clip(0).sum(1) for batch in padded(pairs, 2, 11)]
    scored = with_references(pairs, np.concatenate(sums))
    assert [[row.reference for row in p.rows] for p in scored] == [[8, 30], [56, 30], [32, 30]]
    first, last = padded(scored, 2, 11)
    assert (first.reference.tolist(), last.reference.tolist()) == ([56, 30, 32, 30], [8, 30, 0, 0])
    assert last.targets[:, :3].tolist() == [[6, 2, -1], [7, 7, 7], [-1] * 3, [-1] * 3]
    assert count_targets(pairs) == 3
