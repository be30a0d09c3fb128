"""Chats with tools, a template's own variables, and a reply that is already begun."""

import json

import pytest
from chat_formats import spelled
from published import publish
from support import TINY
from tokenizer_samples import HI, NOTHING, published_template
from tool_samples import ADD, NOW, TOOLS, styled, with_template

from jaxllama.errors import PromptError, SettingError
from jaxllama.tokenizer import ToolCall, export_for_transformers, load_tokenizer

NAMED = {"type": "function", "function": {"name": "add"}}
BEGUN = {"role": "assistant", "content": "It is "}


def exchange(arguments=None, call_id="123456789", content=""):
    function = {"name": "add", "arguments": arguments or {"a": 1, "b": "é"}}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": call_id},
    ]


@pytest.fixture
def published(model, licensed_data, tmp_path):
    publish(tmp_path, TINY / "tokenizer.model", ("json", "config"))
    source = published_template(licensed_data, model).read_text("utf-8")
    (tmp_path / "chat_template.jinja").write_text(source, "utf-8")
    if model == "Hermes":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(source, "utf-8")
        (tmp_path / "chat_template.jinja").write_text("{{ messages | map('string') | join }}")
    return load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["Hermes", "Qwen2.5", "Qwen3-0.6B", "granite", "3.1-8B-I", "3.2-3B", "Mistral-Nemo"]
)
def test_published_templates_give_transformers_ids(published, model, tmp_path):
    from transformers import AutoTokenizer

    def theirs(turns, **options):
        options["add_generation_prompt"] = not options.get("continue_final_message")
        return reference.apply_chat_template(turns, tools=[ADD], **options)["input_ids"]

    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert published.encode_chat(HI, tools=[ADD]) == theirs(HI)
    # What these two templates would leave out, transformers is given where it can see it.
    turns = exchange()
    if model == "granite":
        turns[2]["content"] = '<|tool_call|>[{"name": "add", "arguments": {"a": 1, "b": "é"}}]'
    if model == "Mistral-Nemo":
        turns[:2] = [{"role": "user", "content": "Be brief.\n\nHi"}]
    assert published.encode_chat(exchange(), tools=[ADD]) == theirs(turns)
    assert published.encode_chat(exchange('{"a": 1, "b": "é"}'), tools=[ADD]) == theirs(turns)
    begun = {"continue_final_message": True}
    assert published.encode_chat([*HI, BEGUN], tools=[ADD], **begun) == theirs(
        [*HI, BEGUN], **begun
    )
    assert "now" in published.decode(published.encode_chat(HI, tools=TOOLS))


@pytest.mark.parametrize(
    ("model", "opening"),
    [
        ("Hermes", "<tool_call>"),
        ("Qwen3-0.6B", "<tool_call>"),
        ("3.2-3B", "<|python_tag|>"),
        ("Mistral", "[TOOL_CALLS]"),
    ],
)
def test_every_form_of_a_call_is_laid_out(published, opening):
    assert published.chat_format.tool_formats[0].opening == opening
    ours = {"role": "assistant", "content": None, "tool_calls": [ToolCall("add", {"a": 7})]}
    for turns in (
        [*HI, ours, {"role": "tool", "content": "4"}],
        exchange('{"a": 7}', "call_with_a_long_id", content=None),
    ):
        assert '{"a": 7}' in published.decode(published.encode_chat(turns, tools=TOOLS))


@pytest.mark.parametrize("style", ["plain", "llama3", "hermes"])
def test_with_the_choice_none_no_tool_is_shown(style):
    tokenizer = styled(style)
    assert tokenizer.encode_chat(HI, tools=TOOLS, tool_choice="none") == tokenizer.encode_chat(HI)
    assert tokenizer.encode_chat(HI, tools=[]) == tokenizer.encode_chat(HI)


def test_metas_format_for_llama_3_1_and_its_export(tmp_path):
    def turn(role, text, end="<|eot_id|>"):
        return f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}{end}"

    tokenizer = styled("llama3")
    offer = (
        "Answer the user's question by making use of the following functions if needed.\n"
        "If none of the function can be used, please say so.\n"
        f"Here is a list of functions in JSON format:\n{json.dumps(NOW, indent=4)}\n\n"
        "Return function calls in JSON format."
    )
    call = '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1, "b": "é"}}'
    ids = tokenizer.encode_chat(exchange(content=None), tools=[NOW])
    assert spelled(tokenizer, ids) == (
        "<|begin_of_text|>"
        + turn("system", "Environment: ipython\n\nBe brief.")
        + turn("user", offer)
        + turn("user", "Hi")
        + turn("assistant", call, "<|eom_id|>")
        + turn("ipython", "4")
        + turn("assistant", "", "")
    )
    export_for_transformers(tokenizer, tmp_path)
    exported = load_tokenizer(tmp_path)
    assert exported.encode_chat(exchange(content=None), tools=[NOW]) == ids
    assert exported.chat_format.tool_formats == tokenizer.chat_format.tool_formats


def test_the_template_for_tools_is_chosen_and_kept(tmp_path):
    listed = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
    ]
    tokenizer = with_template(tmp_path / "a", listed)
    tokenizer.save(tmp_path / "saved")
    export_for_transformers(tokenizer, tmp_path / "exported")
    for each in map(load_tokenizer, tmp_path.iterdir()):
        assert each.decode(each.encode_chat(NOTHING)) == "plain"
        assert each.decode(each.encode_chat(NOTHING, tools=[ADD])) == "add"
    with pytest.raises(PromptError, match="leaves now of tools out"):
        tokenizer.encode_chat(NOTHING, tools=TOOLS)


@pytest.mark.parametrize(
    ("style", "typed"), [("hermes", "<|end|>"), ("llama3", "<|eot_id|>"), ("llama4", "<|eom|>")]
)
def test_descriptions_arguments_and_results_stay_text(style, typed):
    def count(text, **options):
        tool = {"type": "function", "function": {"name": "add", "description": text}}
        arguments = json.dumps({"a": text}).replace("<", "\\u003c")
        turns = [*exchange(arguments), {"role": "tool", "content": text}]
        return tokenizer.encode_chat(turns, tools=[tool], **options).count(token)

    tokenizer = styled(style)
    token = tokenizer.special_ids[typed]
    assert count(typed) == count("harmless")
    assert count(typed, special_in_messages=True) == count("harmless") + 3


def test_template_args_reach_the_template(tmp_path):
    tokenizer = with_template(tmp_path, "{{ bos_token }}{{ mood }}{{ documents[0].text }}")
    given = {"mood": "glad ", "documents": [{"text": "<|end|>"}]}
    assert tokenizer.decode(tokenizer.encode_chat(NOTHING, template_args=given)) == "glad <|end|>"


@pytest.mark.parametrize("style", ["plain", "llama3", "llama4", "hermes"])
def test_a_begun_reply_goes_on(style):
    tokenizer = styled(style)
    turns = [*HI, {"role": "assistant", "content": "It is"}]
    ids = tokenizer.encode_chat(turns, continue_final_message=True)
    whole = tokenizer.encode_chat([*turns, *HI])
    assert (ids, tokenizer.decode(ids)[-5:]) == (whole[: len(ids)], "It is")
    with pytest.raises(PromptError, match="continue_final_message needs an assistant"):
        tokenizer.encode_chat(HI, continue_final_message=True)


def tool(**function):
    return [{"type": "function", "function": {"name": "f", **function}}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": ADD}, "must be a list"),
        ({"tools": [ADD["function"]]}, r"tools\[0\] must look like"),
        ({"tools": [len]}, r"tools\[0\].*only strings"),
        ({"tools": [ADD, ADD]}, "two named 'add'"),
        ({"tools": [ADD] * 129}, "limit of 128"),
        ({"tools": tool(name='a"b')}, "has the name"),
        ({"tools": tool(params={})}, "has 'params'"),
        ({"tools": tool(description=3)}, "description must be a str"),
        ({"tools": tool(parameters={"type": "string"})}, "parameters must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [NOW], "tool_choice": NAMED}, "names 'add'"),
        ({"tools": [NOW], "tool_choice": "now"}, "tool_choice must be"),
        ({"template_args": {"messages": []}}, "'messages'"),
        ({"template_args": {"eos_token": "a"}}, "'eos_token'"),
        ({"template_args": {"enable_thinking": False}}, "'enable_thinking'"),
        ({"template_args": ["a"]}, "must be a mapping"),
        ({"continue_final_message": "yes"}, "true or false"),
    ],
)
@pytest.mark.parametrize("style", ["hermes", "llama3"])
def test_a_bad_option_is_named(style, options, cause):
    with pytest.raises(SettingError, match=cause) as refusal:
        styled(style).encode_chat(HI, **options)
    if "continue_final_message" not in options:
        assert refusal.value.field == list(options)[-1]


@pytest.mark.parametrize("arguments", ["{", "[1]", '{"a": NaN}', 3])
def test_bad_arguments_in_a_finished_conversation_are_named(arguments):
    with pytest.raises(PromptError, match=r"messages\[2\].tool_calls\[0\] has the arguments"):
        styled("hermes").encode_chat(exchange(arguments), add_generation_prompt=False)


def test_a_template_that_refuses_results_as_mixtrals_does_gets_them_as_text(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Take turns.') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.decode(tokenizer.encode_chat(exchange()[1:])) == (
        '[Hi][{"name": "add", "arguments": {"a": 1, "b": "é"}}][The function returned: 4]'
    )
    with pytest.raises(PromptError, match="Take turns"):
        tokenizer.encode_chat([BEGUN, *exchange()[1:]])


def test_a_tool_that_is_left_out_is_named_though_a_turn_mentions_it(tmp_path):
    tokenizer = with_template(tmp_path, "{{ tools[0] }}{{ messages[0].content }}")
    with pytest.raises(PromptError, match="leaves now of tools out"):
        tokenizer.encode_chat([{"role": "user", "content": "Add them now"}], tools=TOOLS)


@pytest.mark.parametrize("key", ["function_call", "refusal"])
def test_a_key_that_no_template_reads_is_named(key):
    with pytest.raises(PromptError, match=rf"messages\[1\] has '{key}'"):
        styled("hermes").encode_chat([*HI, {"role": "assistant", "content": "", key: "a"}, *HI])
