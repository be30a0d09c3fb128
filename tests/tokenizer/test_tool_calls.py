"""Reading calls out of a reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_samples import HI
from tool_samples import STYLES, TOOLS, reply_ids, styled, written

from jaxllama.tokenizer import ToolCall
from jaxllama.utils.text import any_of

CALL = '{"name": "add", "arguments": {"a": 1}}'
ONE = [ToolCall("add", {"a": 1})]
words = st.lists(st.sampled_from(["a", " ", "\n", "é", "🦙", '"', "\\", "}", "<", ";"])).map(
    "".join
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
calls = st.builds(
    ToolCall, st.sampled_from(["add", "now"]), st.dictionaries(words, values, max_size=2)
)


def parsed(style, text, **options):
    tokenizer = styled(style)
    prompt = tokenizer.encode("the")
    return tokenizer.parse_calls(reply_ids(tokenizer, text), TOOLS, prompt=prompt, **options)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=20)
@given(said=words, made=st.lists(calls, min_size=1, max_size=3))
def test_what_a_model_writes_is_read_back(style, said, made):
    said = "" if style == "plain" else said
    assert parsed(style, said + written(style, made)) == (said.rstrip(), made)


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", "[TOOL_CALLS]", "<|python_tag|>", " ", "\n"]
FRAGMENTS += ["{", "[", "]", "a", "é", CALL.replace("add", "no name"), CALL[:-2], "[" * 2000]


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=30)
@given(text=st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
def test_a_reply_without_a_whole_call_stays_text(style, text):
    without_specials = any_of(styled(style).special_ids).sub("", text)
    assert parsed(style, text) == (without_specials, [])


@pytest.mark.parametrize(
    ("style", "text", "content", "found"),
    [
        ("llama3", ' {"name": "add", "parameters": {"a": 1}}<|eot_id|>', "", ONE),
        ("llama3", '{"type": "function", "name": "add", "parameters": "{\\"a\\": 1}"}', "", ONE),
        ("llama3", f"Write {CALL}", f"Write {CALL}", []),
        ("llama3", "<|python_tag|>print(1)<|eom_id|>", "print(1)", []),
        ("plain", '{"name": "add", "arguments": {"a": NaN}}', None, []),
        ("plain", '{"name": "add", "arguments": {"a": 1e999}}', None, []),
        ("plain", '{"name": "add", "arguments": [1]}', None, []),
        ("plain", '{"name": "add", "arguments": {}, "age": 3}', None, []),
        ("hermes", CALL, None, []),
        ("hermes", f"<tool_call>{CALL}", "", ONE),
        ("hermes", f"<tool_call>{CALL} or", None, []),
        (
            "hermes",
            f"<tool_call>?\n<tool_call>{CALL}</tool_call> Done.\n",
            "<tool_call>? Done.",
            ONE,
        ),
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "123456789"}}]', "", ONE),
        ("mistral", '[TOOL_CALLS][{"name": "add", "arguments": {"a": "[TOOL_CALLS]"}}]', ..., []),
    ],
)
def test_edges(style, text, content, found):
    expected = {None: text, ...: text.replace("[TOOL_CALLS]", "")}.get(content, content)
    assert parsed(style, text) == (expected, found)


def test_only_the_chosen_tools_are_called():
    named = {"type": "function", "function": {"name": "now"}}
    for choice in ("none", named):
        assert parsed("plain", CALL, tool_choice=choice) == (CALL, [])


def test_a_special_tag_that_is_only_spelled_opens_no_call():
    tokenizer, text = styled("mistral"), f"[TOOL_CALLS][{CALL}]"
    ids = [token for letter in text for token in reply_ids(tokenizer, letter)]
    assert tokenizer.parse_calls(ids, TOOLS, prompt=tokenizer.encode_chat(HI)) == (text, [])


def test_content_is_passed_on_as_soon_as_it_is_certain():
    reader = styled("hermes_text").call_reader(TOOLS)
    pieces = ["Let", " me <", "b> see. ", "<tool", "_call>", CALL, "</tool_call>"]
    assert [reader.push(0, piece) for piece in pieces] == ["Let", " me", " <b> see.", *[""] * 4]
    assert (reader.finish(), reader.calls) == ("", ONE)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("add(a=1)", [{"a": 1}]),
        ("\nadd()\nadd(a = -1.5e3, from=null,)\n", [{}, {"a": -1500.0, "from": None}]),
        (r'add(a="x) b=\"True\" é")', [{"a": 'x) b="True" é'}]),
        (
            r"""add(a={'k': [True, None]}, b='it\'s "')""",
            [{"a": {"k": [True, None]}, "b": "it's \""}],
        ),
        ("add(1)", []),
        ("add(a=b)", []),
        ("add(a=1+1)", []),
        ("add(a=NaN)", []),
        ("add(a='x)", []),
        ("add(a=1)\nadd(", []),
    ],
)
def test_olmo_3s_calls_are_read_in_pythons_notation(text, arguments):
    reply = f"Well. <function_calls>{text}</function_calls>"
    found = [ToolCall("add", each) for each in arguments]
    assert parsed("olmo3", reply) == ("Well." if found else reply, found)
