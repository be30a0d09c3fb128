"""Which tokens of an example the loss covers."""

import dataclasses
import itertools

import pytest
from support import REFERENCE, SMOL, TINY

import jaxllama
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.loading import prepare
from jaxllama.training.conversations import encode_conversation
from jaxllama.training.examples import encode_all, numbered

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Red"},
    {"role": "user", "content": "And a box?"},
    {"role": "assistant", "content": "A box"},
]


def reader_of(source):
    return prepare(source, mesh="tensor=1").input_processor


def saved_by_transformers(folder, template, **special_tokens):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(REFERENCE / "olmo-tied" / "tokenizer.json"),
        chat_template=template.read_text(),
        **special_tokens,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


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
        ({"prompt": TURNS[:2], "completion": "a"}, "goes under messages"),
        ({"messages": [*TURNS[:4], {"role": "Assistant", "content": "a"}]}, r"\[4\].*Assistant"),
        ({"text": 3}, "must be a string"),
        ("plain", "Expected"),
    ],
)
def test_a_broken_example_is_named(example, message):
    with pytest.raises(jaxllama.Error, match=f"Example 0: .*{message}"):
        taught_runs(reader_of(TINY), example)


@pytest.mark.slow
def test_a_tool_call_that_the_template_would_drop_is_learnt_as_json():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "look"}]}
    reader = reader_of(SMOL)
    ids, [span], _ = encode_conversation(reader, [TURNS[1], call])
    learnt = reader.tokenizer.decode(ids[span.start : span.stop])
    assert learnt == '{"name": "look", "arguments": {}}'


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["Hello", "<think>\nhmm\n</think>\n\nHello"])
def test_qwen3s_last_reply_is_learnt_as_transformers_lays_it_out(licensed_data, reply, tmp_path):
    theirs = saved_by_transformers(
        tmp_path,
        licensed_data / "templates" / "Qwen-Qwen3-0.6B.jinja",
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
    )
    texts = zip(["user", "assistant"] * 2, ["Hi", "Yes", "And?", reply], strict=True)
    messages = [{"role": role, "content": text} for role, text in texts]
    reader = InputProcessor(PRESETS["qwen3-8b"], jaxllama.load_tokenizer(tmp_path), 256)
    ids, spans, shortened = encode_conversation(reader, messages)
    assert ids == theirs.apply_chat_template(messages, return_dict=False)[:-1]  # the line's end
    last = reply if "think" in reply else f"<think>\n\n</think>\n\n{reply}"
    learnt = [theirs.decode(ids[span.start : span.stop]) for span in spans]
    assert (learnt, shortened) == (["Yes<|im_end|>", f"{last}<|im_end|>"], [])


@pytest.mark.slow
@pytest.mark.parametrize("turns", [2, 4])
def test_mistrals_calls_are_learnt_as_transformers_lays_them_out(licensed_data, turns, tmp_path):
    theirs = saved_by_transformers(
        tmp_path,
        licensed_data / "templates" / "mistralai-Mistral-Nemo-Instruct-2407.jinja",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["[INST]", "[/INST]", "[TOOL_CALLS]"],
    )
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": "What is there?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "Seven"},
    ][:turns]
    reader = InputProcessor(PRESETS["ministral-8b"], jaxllama.load_tokenizer(tmp_path), 256)
    ids, spans, shortened = encode_conversation(reader, messages)
    assert ids == theirs.apply_chat_template(messages, return_dict=False)
    replies = ['[TOOL_CALLS][{"name": "look", "arguments": {}, "id": "abcdefghi"}]', "Seven"]
    learnt = [theirs.decode(ids[span.start : span.stop]) for span in spans]
    assert (learnt, shortened) == ([f"{reply}</s>" for reply in replies[: turns // 2]], [])
