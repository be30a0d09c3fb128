"""Agents' loops in every chat format: replies come back as history, and prompts only grow."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import pytest
from chat_formats import FAMILIES, spelled, tokenizer_of
from tokenizer_samples import HI, smol_folder
from tool_samples import ADD, TOOLS, styled, with_template

from jaxllama.errors import PromptError
from jaxllama.tokenizer import load_tokenizer

METAS = ["plain", "llama3", "llama4"]
_TURN = "{{ m.role }}\n{{ m.content }}<|end|>\n"
_EACH = "{% for m in messages %}TURN{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
# They know no tools, like those of SmolLM2, OLMoE and Mixtral.
WITHOUT_TOOLS = {
    "default system": "{% if messages[0].role != 'system' %}system\nYou are Smol<|end|>\n"
    "{% endif %}" + _EACH.replace("TURN", _TURN),
    "system": _EACH.replace("TURN", _TURN),
    "no system": _EACH.replace(
        "TURN",
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}"
        "{% endif %}" + _TURN,
    ),
}
ENDS = [
    "<|end|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eot|>",
    "</s>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
]
SYSTEM = {"role": "system", "content": "Be brief."}
NAMED = {"type": "function", "function": {"name": "add"}}


@functools.cache
def without_tools(name):
    with tempfile.TemporaryDirectory() as folder:
        if name == "smol":
            return load_tokenizer(smol_folder())
        return with_template(Path(folder), WITHOUT_TOOLS[name])


@pytest.fixture(
    params=[*FAMILIES, *METAS, *WITHOUT_TOOLS, pytest.param("smol", marks=pytest.mark.slow)]
)
def name(request):
    return request.param


@pytest.fixture
def tokenizer(name, request):
    if name in FAMILIES:
        return tokenizer_of(name, request.getfixturevalue("licensed_data"))
    return styled(name) if name in METAS else without_tools(name)


def user(text):
    return {"role": "user", "content": text}


def reply(text, *calls, **more):
    return {"role": "assistant", "content": text, "tool_calls": list(calls), **more}


def call(call_id, arguments, name="add"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def histories(typed):
    """Each has the words said1, said2 and so on, in order. `typed` ends users' and tools' text."""
    one, two = call("call_" + "x" * 24, '{"a": "said2"}'), call("toolu_01A", {"a": "said3"})
    answered = [result(one["id"], f"said4{typed}"), result(two["id"], "said5")]
    cut = call("c", '{"a": "said2' + typed)
    cases = {
        "two calls": [reply(None, one, two), *answered],
        "a user after results": [reply("", one, two), *answered, user(f"said6{typed}")],
        "text and calls": [reply("said0", one, two), *answered, reply("said6"), user("said7")],
        "reasoning and a call": [reply(None, one, reasoning="Hm"), result(one["id"], "said3")],
        "reasoning and text": [reply("said2", reasoning_content="Hm"), user("said3")],
        "cut in its reasoning": [reply(None, reasoning="Hm"), user("said2")],
        "empty": [reply(""), user("said2"), {"role": "assistant"}, user("said3")],
        "cut in a call": [reply("", cut), result("c", "said3")],
        "a cut call with no result": [reply("", cut), user("said3")],
        "no arguments": [reply("", call("", "", "said2")), {"role": "tool", "content": "said3"}],
        "two users": [user(f"said2{typed}"), reply("said3"), user("said4"), user("said5")],
    }
    return {case: [user(f"said1{typed}"), *turns] for case, turns in cases.items()}


def test_a_reply_of_ours_is_taken_back_whole_and_users_text_stays_text(tokenizer):
    typed = next(name for name in ENDS if name in tokenizer.special_ids)
    token, harmless = tokenizer.special_ids[typed], histories("")
    for case, turns in histories(typed).items():
        words = [f"said{i}" for i in range(8) if f"said{i}" in json.dumps(turns)]
        for options in ({"tools": TOOLS}, {}, {"tools": TOOLS, "tool_choice": "none"}):
            ids = tokenizer.encode_chat(turns, **options)
            prompt = spelled(tokenizer, ids)
            assert [prompt.count(word) for word in words] == [1] * len(words), (case, prompt)
            places = [prompt.index(word) for word in words if word != "said0"]
            assert places == sorted(places), (case, prompt)
            assert ("Adds two" in prompt) == (options == {"tools": TOOLS}), (case, prompt)
            assert prompt.count(typed) - ids.count(token) == str(turns).count(typed)
        assert ids.count(token) == tokenizer.encode_chat(harmless[case], **options).count(token)


LOOP = [
    *HI,
    reply(None, call("call_1", '{"a": 1, "b": "é"}')),
    result("call_1", "4"),
    reply("Again.", call("call_2", {"a": 2})),
    result("call_2", "5"),
    reply("", call("call_3", {"a": 3}), call("call_4", "", "now")),
    result("call_3", "6"),
    result("call_4", "noon"),
    reply("It is 6."),
    user("And now?"),
    reply(None, call("call_5", '{"a": ')),
    result("call_5", "That is no JSON."),
    user("Try again."),
    reply(""),
    user("Well?"),
]
ASKED = [*(i for i, turn in enumerate(LOOP) if turn["role"] == "assistant"), len(LOOP)]


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_each_prompt_of_a_loop_begins_with_the_one_before(tokenizer, name, system):
    # Nemo's own template moves the tools to each new question.
    ends = ASKED[:4] if name == "Nemo" else ASKED
    system = [] if name == "no system" else system
    prompts = [tokenizer.encode_chat([*system, *LOOP[:end]], tools=TOOLS) for end in ends]
    for earlier, later in itertools.pairwise(prompts):
        # These two templates end a prompt otherwise than a past turn.
        last = {"DeepSeek": "<think>\n", "Hermes": "<|im_end|><|im_start|>assistant\n"}.get(
            name, ""
        )
        if last and spelled(tokenizer, earlier).endswith(last):
            earlier = earlier[: -len(tokenizer.encode(last, bos=False)) - (name == "Hermes")]
        assert later[: len(earlier)] == earlier, spelled(tokenizer, later)
    for choice in ("required", NAMED):
        assert tokenizer.encode_chat([*system, *HI], tools=TOOLS, tool_choice=choice) == prompts[0]


@pytest.mark.parametrize(
    "name", [*WITHOUT_TOOLS, "SmolLM3", "plain", pytest.param("smol", marks=pytest.mark.slow)]
)
def test_without_a_place_for_tools_a_call_comes_back_as_it_was_generated(tokenizer):
    written = '{"name": "add", "arguments": {"a": 1, "b": "é"}}'
    ids = tokenizer.encode_chat(HI, tools=TOOLS, reply=written)
    assert tokenizer.encode_chat(LOOP[:3], tools=TOOLS)[: len(ids)] == ids


@pytest.mark.parametrize(
    ("name", "turns", "options", "start"),
    [
        ("default system", HI, {}, "system\nYou are Smol\n\n"),
        ("default system", [SYSTEM, *HI], {}, "system\nBe brief.\n\n"),
        ("system", HI, {}, "system\n"),
        ("no system", HI, {}, "user\n"),
        ("plain", HI, {}, "[INST] <<SYS>>\n"),
        ("SmolLM3", HI, {"template_args": {"enable_thinking": False}}, "by Hugging Face.\n\n"),
    ],
)
def test_tools_follow_the_systems_text_or_begin_the_first_question(
    tokenizer, turns, options, start
):
    prompt = tokenizer.decode(tokenizer.encode_chat(turns, tools=TOOLS, **options))
    before, _, after = prompt.partition("You can call these functions:")
    assert before.endswith(start)
    schema = json.dumps(ADD["function"]["parameters"], ensure_ascii=False)
    assert 0 < after.index(schema) < after.index('{"name": "now", "arguments": {}}')


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_a_tools_description_stays_text_in_the_system_turn(add_generation_prompt):
    tool = {"type": "function", "function": {"name": "add", "description": "<|end|>"}}
    tokenizer = without_tools("system")
    ids = tokenizer.encode_chat(HI, tools=[tool], add_generation_prompt=add_generation_prompt)
    assert "add: <|end|>" in tokenizer.decode(ids)


def test_a_reply_without_content_is_refused_if_it_may_be_a_mistake():
    tokenizer = styled("hermes")
    with pytest.raises(PromptError, match=r"messages\[1\] needs a string"):
        tokenizer.encode_chat([*HI, {"role": "assistant", "contnet": "Yes"}, *HI])
    with pytest.raises(PromptError, match=r"messages\[1\] needs a string"):
        tokenizer.encode_chat([*HI, reply(None)], add_generation_prompt=False)
