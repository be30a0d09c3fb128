"""Constraints, tools, penalties and scores, through the server."""

import json

import jsonschema
import openai
import pytest
from served import CONTEXT, DEFAULTS, HELLO, SCHEMA
from support import assert_close

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, seed=3, **fields)


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"logit_bias": {"300": 100}}, {"logit_bias": {300: 100}}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -2}, {"frequency_penalty": -2}),
        (
            {"min_tokens": 5, "logit_bias": {"2": 100}},
            {"min_gen_len": 5, "logit_bias": {2: 100}},
        ),
        ({"choices": ["yes", "no"]}, {"choices": ["yes", "no"]}),
        ({"regex": "[0-9]{3}"}, {"regex": "[0-9]{3}"}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"chat_template_kwargs": {"mood": "Gladly"}}, {"template_args": {"mood": "Gladly"}}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_field_gives_what_its_option_gives(server, client, twin, fields, options):
    compiled = server.metric("jaxllama_compile_seconds")
    reply = chat(client, max_tokens=24, extra_body=fields)
    plain, done = (twin.chat(HELLO, seed=3, max_gen_len=24, **DEFAULTS, **o) for o in ({}, options))
    assert reply.choices[0].message.content == done.text != plain.text
    assert server.metric("jaxllama_compile_seconds") == compiled


def test_a_last_turn_can_be_continued(client, twin):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    reply = chat(client, messages, max_tokens=8, extra_body={"continue_final_message": True})
    done = twin.chat(messages, seed=3, max_gen_len=8, continue_final_message=True, **DEFAULTS)
    assert reply.choices[0].message.content == done.text
    assert reply.usage.prompt_tokens == len(done.prompt_tokens)


def test_every_choice_fits_the_schema(client):
    for choice in chat(client, n=4, temperature=2, response_format=formatted(SCHEMA)).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize("stream", [False, True])
def test_an_impossible_schema_or_one_that_names_a_file_is_refused(client, tmp_path, stream):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    impossible = {"type": "integer", "minimum": 5, "maximum": 1}
    for schema in (impossible, {"$ref": (tmp_path / "schema.json").as_uri()}):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, response_format=formatted(schema), stream=stream)
        assert refusal.value.param == "response_format"
        assert "no option" not in refusal.value.message


@pytest.mark.parametrize(
    "wanted",
    ["required", {"type": "function", "function": {"name": "weather"}}],
    ids=["any", "one"],
)
def test_a_tool_is_called_and_its_result_goes_back(client, twin, wanted):
    request = {"tools": TOOLS, "tool_choice": wanted, "parallel_tool_calls": False}
    (choice,) = chat(client, **request).choices
    (call,) = choice.message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(arguments, SCHEMA)

    pieces = [event.choices[0] for event in chat(client, **request, stream=True)]
    streamed = [own for piece in pieces for own in piece.delta.tool_calls or []]
    assert [(own.index, own.function.name) for own in streamed if own.id] == [(0, "weather")]
    assert json.loads("".join(own.function.arguments for own in streamed)) == arguments
    assert pieces[-1].finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "12 degrees"}
    reply = chat(client, [*HELLO, choice.message, result], tools=TOOLS, max_tokens=8)
    made = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [made]}, result]
    done = twin.chat(messages, tools=TOOLS, seed=3, max_gen_len=8, **DEFAULTS)
    assert reply.usage.prompt_tokens == len(done.prompt_tokens)
    assert reply.choices[0].message.content == done.text


def test_a_strict_tool_needs_a_schema_that_can_be_enforced(client):
    unsupported = SCHEMA | {"$dynamicRef": "#city"}
    function = {"name": "weather", "parameters": unsupported}
    chat(client, tools=[{"type": "function", "function": function}], max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="dynamicRef") as refusal:
        chat(client, tools=[{"type": "function", "function": function | {"strict": True}}])
    assert refusal.value.param == "tools"


def test_an_echo_has_the_prompts_best_tokens(client, twin):
    reply = client.completions.create(model="tiny", prompt="The cat", echo=True, logprobs=3)
    expected = twin.score("The cat", top_logprobs=3).top_logprobs
    tops = reply.choices[0].logprobs.top_logprobs[1 : 1 + len(expected)]
    assert_close([max(top.values()) for top in tops], [max(top.values()) for top in expected])


@pytest.mark.slow
def test_local_completions_gives_the_scores_of_our_own_class(server, served_folder, twin):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from jaxllama.evaluation.harness import HarnessModel

    remote = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model="tiny",
        header=server.headers,
        tokenizer=str(served_folder),
        tokenizer_backend="huggingface",
        add_bos_token=True,
        max_length=CONTEXT,
        batch_size=4,
        max_retries=1,
    )
    own = HarnessModel(twin)

    def requests(kind, *arguments):
        return [Instance(kind, {}, each, i) for i, each in enumerate(arguments)]

    pairs = [
        (f"The {who}", f" {what}") for who in ("cat", "old dog") for what in ("sat", "ran off")
    ]
    asked = requests("loglikelihood", *pairs)
    (got, got_greedy), (scores, greedy) = (
        zip(*model.loglikelihood(asked), strict=True) for model in (remote, own)
    )
    assert_close(got, scores)
    assert got_greedy == greedy

    done = twin.generate("The cat", temperature=0, max_gen_len=4)
    its_own = [(None, done.prompt_tokens, done.tokens)]
    assert remote._loglikelihood_tokens(its_own) == [
        (pytest.approx(sum(done.logprobs), abs=1e-4), True)
    ]

    asked = requests("generate_until", ("The cat", {"until": ["\n"], "max_gen_toks": 12}))
    assert remote.generate_until(asked) == own.generate_until(asked)
