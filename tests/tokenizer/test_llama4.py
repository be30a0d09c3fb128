"""Llama 4's tokenizer, its chat format and its tool calls."""

import hashlib
import json
import random

import pytest
from chat_formats import learnt, spelled
from hypothesis import given, settings
from hypothesis import strategies as st
from test_constrained_text import fits, texts
from test_conversations import STRICT, WIPE, WIPE_D, parsed
from tokenizer_samples import HI, sample, write_json, write_small
from tool_samples import ADD, NOW, styled

from jaxllama.structured.tool_grammar import tool_constraint
from jaxllama.tokenizer import ToolCall, export_for_transformers, load_tokenizer

TAGS = ["<|python_start|>", "<|python_end|>"]
CALLS = [ToolCall("add", {"a": 1, "b": ['é"', {"k": None}, True, 0.5]}), ToolCall("now", {})]
WRITTEN = r"""[add(a=1, b=["é\"", {"k": None}, True, 0.5]), now()]"""
LOOP = [
    {"role": "system", "content": "Be brief. "},
    *HI,
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "Again.", "tool_calls": CALLS[1:]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": " It is 5."},
]
# From Meta's own code, in meta-llama/llama-models a9c89c4.
GOLDEN = {
    "camelCase HTTPServer's": [199440, 7508, 17615, 7317, 948],
    "12345": [7235, 2127],
    "a.\n/b": [77, 146935, 78],
    "नमस्ते 🦙": [1479, 2511, 23194, 790, 9522, 112, 247],
    "<|eot|>": [40, 104, 81, 359, 159276],
}
# Of its special tokens' names, in order, with a space between them.
NAMES_SHA256 = "18983f8f9866b0145efc5b77300f008c0542aa635920b4bb992f5fb9e058d011"


def turn(role, text, end="<|eot|>"):
    return f"<|header_start|>{role}<|header_end|>\n\n{text}{end}"


def test_the_ids_are_metas(request):
    tokenizer = sample("llama4", request).tokenizer
    assert {text: tokenizer.encode(text, bos=False) for text in GOLDEN} == GOLDEN
    user, assistant = [200005, 1556, 200006, 368], [200005, 140680, 200006, 368]
    ids = tokenizer.encode_chat([{"role": "user", "content": "\nHi"}])
    assert ids == [200000, *user, 198, 25181, 200008, *assistant]


def test_the_special_tokens_are_metas():
    tokenizer = styled("llama4")
    names = " ".join(sorted(tokenizer.special_ids, key=tokenizer.special_ids.get))
    assert hashlib.sha256(names.encode()).hexdigest() == NAMES_SHA256
    assert [token - tokenizer.bos_id for token in tokenizer.eos_ids] == [1, 7, 8]
    assert tokenizer.vocab_size == tokenizer.bos_id + 2048


@pytest.mark.slow
def test_the_real_vocabulary_takes_long_runs_and_constraints(request):
    tokenizer = sample("llama4", request).tokenizer
    for text in (character * 60_000 for character in " a鸵"):
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert set(texts(tokenizer, choices=["né", "🦙"])) == {"né", "🦙"}


def test_version_3_of_the_stored_format_opens(tmp_path):
    stored = """{"format_version": 3, "bos_id": 265, "add_bos": true, "eos_ids": [266, 272, 273],
        "chat_format": "llama4", "added_tokens": [], "space_prefix": "always",
        "named_tokens": {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}}"""
    write_json(write_small("llama4_like", tmp_path), jaxllama_tokenizer=json.loads(stored))
    assert load_tokenizer(tmp_path).settings == styled("llama4").settings


def test_metas_format_and_its_export(tmp_path):
    tokenizer = styled("llama4")
    offer = (
        "Here is a list of functions in JSON format that you can invoke:\n"
        '[\n    {\n        "name": "now"\n    }\n]\n\n'
        "Should you decide to return the function call(s), put them in the format of "
        "[func1(params_name=params_value, params_name2=params_value2...), func2(params)]\n\n"
        "You SHOULD NOT include any other text in the response."
    )
    ids = tokenizer.encode_chat(LOOP, tools=[NOW])
    assert spelled(tokenizer, ids) == (
        "<|begin_of_text|>"
        + turn("system", f"Be brief. \n\n{offer}")
        + turn("user", "Hi")
        + turn("assistant", WRITTEN, "<|eom|>")
        + turn("ipython", "4", "<|eom|>")
        + turn("assistant", "Again.<|python_start|>[now()]<|python_end|>", "<|eom|>")
        + turn("ipython", "5", "<|eom|>")
        + turn("assistant", " It is 5.")
        + turn("assistant", "", "")
    )
    export_for_transformers(tokenizer, tmp_path)
    exported = load_tokenizer(tmp_path)
    assert exported.encode_chat(LOOP, tools=[NOW]) == ids
    assert exported.chat_format.tool_formats == tokenizer.chat_format.tool_formats
    assert exported.chat_format.call_end_ids == (tokenizer.special_ids["<|eom|>"],)


def test_fine_tuning_learns_each_reply_with_its_end_token():
    assert learnt(styled("llama4"), LOOP) == [
        f"{WRITTEN}<|eom|>",
        "Again.<|python_start|>[now()]<|python_end|><|eom|>",
        " It is 5.<|eot|>",
    ]


def test_the_end_tokens_of_a_nested_config_count(tmp_path):
    nested = {"text_config": {"eos_token_id": [7, 8]}}
    write_json(write_small("byte_level", tmp_path), config=nested)
    assert load_tokenizer(tmp_path).eos_ids == (7, 8)


words = st.lists(
    st.sampled_from([*"a é🦙\n\"'\\)],=\0", "True", "null", "<function=", "f(a=1)"]), max_size=4
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
arguments = st.dictionaries(st.sampled_from(["a", "from", "b-c"]), values, max_size=2)
calls = st.lists(
    st.builds(ToolCall, st.sampled_from(["wipe", "a.b"]), arguments), min_size=1, max_size=2
)


@settings(max_examples=40)
@given(made=calls, write=st.sampled_from([repr, json.dumps]), seed=st.integers(0, 99))
def test_a_python_list_is_read_back_from_a_stream_cut_anywhere(made, write, seed):
    def one(call):
        return f"{call.name}({', '.join(f'{k}={write(v)}' for k, v in call.arguments.items())})"

    rng = random.Random(seed)
    before, after = rng.choice([("", ""), ("\n", " "), (TAGS[0], ""), TAGS])
    reply = f"{before}[{', '.join(map(one, made))}]{after}"
    assert repr(parsed(styled("llama4"), reply, rng)) == repr(("", "", made))


@settings(max_examples=25)
@given(made=calls, said=st.sampled_from(["", "Let me."]))
def test_an_earlier_turn_is_written_as_it_would_be_read(made, said):
    tokenizer = styled("llama4")
    ids = tokenizer.encode_chat([*HI, {"role": "assistant", "content": said, "tool_calls": made}])
    reply = ids[len(tokenizer.encode_chat(HI)) : ids.index(tokenizer.special_ids["<|eom|>"])]
    assert repr(tokenizer.parse_calls(reply, [WIPE])) == repr((said, made))


@pytest.mark.parametrize(
    "reply",
    [
        'So <function=wipe>{"disk": "D"}</function>',
        'So <|python_start|>{"type": "function", "name": "wipe", "parameters": {"disk": "D"}}',
        "So <|python_start|>[\n  wipe(\n    disk='D',\n  ),\n]<|python_end|>",
    ],
)
def test_the_other_notations_are_read(reply):
    assert parsed(styled("llama4"), reply) == ("", "So", WIPE_D)


def test_a_json_array_of_calls_is_read_and_held_to_its_schemas():
    tokenizer, call = styled("llama4"), '{"name": "wipe", "parameters": {"disk": "D"}}'
    assert parsed(tokenizer, f"[\n  {call},\n  {call}\n]") == ("", "", WIPE_D * 2)
    constraint = tool_constraint(tokenizer, [STRICT], "auto")
    assert fits(tokenizer, constraint, f"[{call}, {call}]")
    assert not fits(tokenizer, constraint, f'[{call}, {{"name": "wipe", "parameters": {{}}}}]')


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '[{"name": "wipe", "age": 3}]',
        "[1] Smith (2020)",
        "[wipe](docs.md)",
        "[wipe(disk='D')] is how to call it.",
        "Call [wipe(disk='D')]",
        "[wipe(disk='D'), 2]",
        "[wipe(disk='D')",
        "[wipe('D')]",
        "[wipe(disk=str(1))]",
        "[wipe(disk='D' * 2)]",
        "[wipe(disk=f'{1}')]",
        "[wipe(disk=[x for x in 'D'])]",
        "[wipe(disk={1, 2})]",
        "[wipe(disk=1e999)]",
        "[wipe(**{'disk': 'D'})]",
        pytest.param(f"[wipe(disk={'[' * 2000}{']' * 2000})]", id="too deep"),
    ],
)
def test_what_is_no_list_of_calls_with_literals_stays_text(text):
    assert parsed(styled("llama4"), text) == ("", text, [])


def test_text_that_begins_with_a_bracket_is_passed_on_once_it_can_be_no_call():
    reader = styled("llama4").call_reader([WIPE])
    pieces = [" [", "Verse", " ", "1]", " La"]
    assert [reader.push(0, piece) for piece in pieces] == ["", "", "", " [Verse 1]", " La"]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("layout", ["{}", "<|python_start|>{}", "{}".join(TAGS)])
def test_a_list_is_held_to_its_schemas_with_or_without_tags(layout, choice):
    tokenizer = styled("llama4")
    constraint = tool_constraint(tokenizer, [STRICT], choice)
    for passes, is_valid in ((9, True), (10, False)):
        reply = layout.format(f'[wipe(disk="D", quick=True), wipe(disk="E", passes={passes})]')
        assert fits(tokenizer, constraint, reply) == is_valid


@pytest.mark.slow
@pytest.mark.parametrize("special", [True, False])
def test_hugging_faces_template(special, tmp_path):
    from transformers import AutoTokenizer
    from transformers.models.llama4.processing_llama4 import chat_template

    names = ["<|eot|>", "<|eom|>", "<|header_start|>", "<|header_end|>", *TAGS]
    added = {
        500 + i: {"content": name, "special": special or name not in TAGS}
        for i, name in enumerate(names)
    }
    config = {"bos_token": "<|endoftext|>", "eos_token": "<|eot|>", "chat_template": chat_template}
    write_small("byte_level", tmp_path)
    write_json(tmp_path, tokenizer_config=config | {"added_tokens_decoder": added})
    tokenizer, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    turns = [
        each | {"tool_calls": [{"function": vars(call)} for call in each["tool_calls"]]}
        if "tool_calls" in each
        else each
        for each in LOOP
    ]
    expected = theirs.apply_chat_template(turns, tools=[ADD], add_generation_prompt=True)
    assert tokenizer.encode_chat(LOOP, tools=[ADD]) == expected["input_ids"]
    assert tokenizer.chat_format.call_end_ids == (501,)

    # What a model learns from it is read back, and so is what Meta's models write.
    replies = [parsed(tokenizer, reply)[1:] for reply in learnt(tokenizer, LOOP)]
    assert replies == [("", CALLS), ("Again.", CALLS[1:]), (" It is 5.", [])]
    for reply in (WRITTEN, WRITTEN.join(TAGS)):
        assert parsed(tokenizer, reply) == ("", "", CALLS)
    for choice in ("auto", "required"):
        constraint = tool_constraint(tokenizer, [STRICT], choice)
        assert fits(tokenizer, constraint, '{"name": "wipe", "parameters": {"disk": "D"}}')
        assert not fits(tokenizer, constraint, '{"name": "wipe", "parameters": {}}')
    typed = tokenizer.encode_chat([{"role": "user", "content": "".join(names)}])
    assert [i for i in typed if i >= 500] == [i for i in tokenizer.encode_chat(HI) if i >= 500]
