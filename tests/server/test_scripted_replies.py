"""Each chat route's replies and streams, for a model whose words are given, in this process."""

import contextlib
import dataclasses
import functools
import importlib
import json
import types

import anthropic
import jiter
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from served import CHAT, HELLO, MESSAGES, RESPONSES, SCHEMA, asking
from starlette.testclient import TestClient

from jaxllama import Chunk
from jaxllama.errors import NumericalError
from jaxllama.server import store
from jaxllama.server.app import make_app
from jaxllama.server.listening import ServerLimits
from jaxllama.server.reply import spoiling_end
from jaxllama.server.service import Service
from jaxllama.tokenizer import ToolCall, ToolCallDelta

OSLO = {"city": "Oslo"}
CALLS = [
    {"tool_calls": [ToolCallDelta(0, "weather", '{"city": ')]},
    {"tool_calls": [ToolCallDelta(0, "", '"Oslo"}'), ToolCallDelta(1, "time", "{")]},
    {"tool_calls": [ToolCallDelta(1, "", "}")]},
]
MADE = [ToolCall("weather", OSLO), ToolCall("time", {})]
THOUGHT = [{"reasoning": "Let me"}, {"reasoning": " see."}]
# The chunks of each reply, and its completion's other fields.
SCRIPTS = {
    "text": ([{"text": " "}, {"text": "Hi"}, {}, {"text": " there"}], {}),
    "empty": ([{}], {}),
    "all": ([*THOUGHT, {"text": "Wait."}, *CALLS], {"tool_calls": MADE}),
    "calls": ([{"text": "\n"}, *CALLS], {"tool_calls": MADE}),
    "cut thought": (THOUGHT, {"finish_reason": "length"}),
    "cut call": (CALLS[:1], {"finish_reason": "length"}),
}
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (Message, RawMessageStreamEvent),
}


class Scripted:
    """The model checks and tokenizes each request, and the reply comes from `script`."""

    def __init__(self, llm):
        self._llm, self.script, self.fault = llm, SCRIPTS["text"], None

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def astream(self, prompts, **options):
        self.messages, self.options = prompts[0]["messages"], options
        return self._chunks(self._llm.generate(prompts[0], **options | {"max_gen_len": 1}))

    async def _chunks(self, done):
        steps, ending = self.script
        whole = {key: "".join(s.get(key, "") for s in steps) for key in ("text", "reasoning")}
        whole |= {"finish_reason": "stop", "tokens": [5] * len(steps), "tool_calls": [], **ending}
        blank = dict.fromkeys(("top_logprobs", "full_logprobs", "completion"))
        blank |= {"text": "", "tokens": [5], "logprobs": [0], "prompt_tokens": done.prompt_tokens}
        for step in steps:
            if step is steps[-1]:
                if self.fault:
                    raise self.fault
                step = step | {"completion": dataclasses.replace(done, **whole)}
            yield Chunk(index=0, **blank | step)


@contextlib.contextmanager
def scripted(twin, **limits):
    model = Scripted(twin)
    with TestClient(make_app(Service(model, "tiny", {}, ServerLimits(**limits)), None)) as http:
        own = {"api_key": "k", "http_client": http, "max_retries": 0}
        yield types.SimpleNamespace(
            model=model,
            http=http,
            openai=openai.OpenAI(base_url=f"{http.base_url}/v1", **own),
            anthropic=anthropic.Anthropic(base_url=str(http.base_url), **own),
        )


@pytest.fixture
def app(twin):
    with scripted(twin) as own:
        yield own


@functools.cache
def validator(kind):
    return functools.partial(pydantic.TypeAdapter(kind).validate_python, strict=True)


def events_of(response):
    """Each has the name of its type, if it has one."""
    for block in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        lines = dict(line.split(": ", 1) for line in block.split("\n"))
        event = json.loads(lines["data"])
        assert lines.get("event") == event.get("type")
        yield event


@pytest.mark.parametrize("path", TYPES)
def test_every_reply_and_event_has_the_clients_type(app, path):
    whole, streamed = map(validator, TYPES[path])
    for app.model.script in SCRIPTS.values():
        whole(app.http.post(path, json=asking(path)).json())
        events = list(events_of(app.http.post(path, json=asking(path, stream=True))))
        assert len(list(map(streamed, events))) > 1
        if path == RESPONSES:
            assert [event["sequence_number"] for event in events] == list(range(len(events)))


def said(turn):
    calls = [call["function"] for call in turn.get("tool_calls", [])]
    arguments = [c["arguments"] for c in calls]
    with contextlib.suppress(ValueError):
        arguments = [json.loads(each) if isinstance(each, str) else each for each in arguments]
    reasoning, text = turn.get("reasoning") or "", (turn["content"] or "").strip()
    return turn["role"], reasoning, text, [c["name"] for c in calls], arguments


def chat_round(app, stream, dump):
    create = functools.partial(app.openai.chat.completions.create, model="tiny")
    reply = create(messages=HELLO, stream=stream)
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for event in reply:
            state.handle_chunk(event)
        reply = state.current_completion_snapshot
    turn = reply.choices[0].message
    ids = [call.id for call in turn.tool_calls or []]
    results = [{"role": "tool", "tool_call_id": id_, "content": "12"} for id_ in ids]
    create(messages=[*HELLO, dump(turn), *results, *HELLO])
    return reply.choices[0].finish_reason


def responses_round(app, stream, dump):
    create = functools.partial(app.openai.responses.create, model="tiny")
    if stream:
        with app.openai.responses.stream(model="tiny", input="Hello") as events:
            *earlier, last = events
        reply = last.response
        done = [event.item.id for event in earlier if event.type == "response.output_item.done"]
        assert done == [item.id for item in reply.output]
    else:
        reply = create(input="Hello")
    ids = [item.call_id for item in reply.output if item.type == "function_call"]
    news = [*({"type": "function_call_output", "call_id": i, "output": "12"} for i in ids), *HELLO]
    create(input=news, previous_response_id=reply.id)
    chained = app.model.messages
    create(input=[*HELLO, *({"id": item.id} for item in reply.output), *news])
    assert app.model.messages == chained
    create(input=[*HELLO, *map(dump, reply.output), *news])
    assert app.model.messages == chained
    return reply.status


def messages_round(app, stream, dump):
    request = {"model": "tiny", "max_tokens": len(app.model.script[0])}
    if stream:
        with app.anthropic.messages.stream(**request, messages=HELLO) as events:
            reply = events.get_final_message()
    else:
        reply = app.anthropic.messages.create(**request, messages=HELLO)
    ids = [block.id for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "12"} for id_ in ids]
    turns = [
        {"role": "assistant", "content": list(map(dump, reply.content))},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}, *results]},
    ]
    app.anthropic.messages.create(**request, messages=[*HELLO, *turns])
    return reply.stop_reason


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("converse", "endings"),
    [
        (chat_round, ("stop", "tool_calls", "length")),
        (responses_round, ("completed", "completed", "incomplete")),
        (messages_round, ("end_turn", "tool_use", "max_tokens")),
    ],
)
def test_a_reply_comes_back_as_the_turn_that_it_was(app, converse, endings, stream):
    stopped, called, cut = endings
    expected = {
        "text": (stopped, "", "Hi there", [], []),
        "empty": (stopped, "", "", [], []),
        "all": (called, "Let me see.", "Wait.", ["weather", "time"], [OSLO, {}]),
        "calls": (called, "", "", ["weather", "time"], [OSLO, {}]),
        "cut thought": (cut, "Let me see.", "", [], []),
        "cut call": (cut, "", "", ["weather"] * stream),
    }
    for name, (ending, *turn) in expected.items():
        app.model.script = SCRIPTS[name]
        dump = (lambda own: own.model_dump(warnings=False)) if name != "calls" else lambda own: own
        assert converse(app, stream, dump) == ending
        first, reply, *results, last = app.model.messages
        assert [first, last] == HELLO * 2
        assert list(said(reply)[: 1 + len(turn)]) == ["assistant", *turn]
        ids = [call["id"] for call in reply.get("tool_calls", [])]
        assert [result["tool_call_id"] for result in results] == ids


def lenient_readers():
    yield lambda text: jiter.from_json(text.encode(), partial_mode=True)  # Anthropic's client's
    with contextlib.suppress(ImportError):  # only the slow tier's environment has it
        yield importlib.import_module("langchain_core.utils.json").parse_partial_json


def test_no_start_of_a_call_can_be_completed_after_its_spoiling_end():
    whole = json.dumps({"a": 'x]"\\é', "b": [[1.5, True], {"c": [None]}], "d": {}, "e": 10})
    assert spoiling_end(whole) == ""
    for read in lenient_readers():
        assert read(whole[:-2])["e"] == 1  # which is the danger
        for start in (whole[:n] for n in range(1, len(whole))):
            with contextlib.suppress(ValueError):
                assert read(start + spoiling_end(start)) is None, start


def test_a_streamed_call_that_is_left_open_is_spoiled(app):
    start, good = '{"city": "Os', ToolCallDelta(1, "time", "{}")
    begun = {"tool_calls": [ToolCallDelta(0, "weather", start)]}
    cut = [begun], {"finish_reason": "length"}
    malformed = [begun, {"tool_calls": [good]}], {"tool_calls": MADE[1:]}

    def streamed(path):
        return list(events_of(app.http.post(path, json=asking(path, stream=True))))

    for app.model.script in (cut, ([begun], {}), malformed):
        expected = start + spoiling_end(start) + "{}" * (app.model.script is malformed)
        deltas = [event["choices"][0]["delta"] for event in streamed(CHAT)]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
        assert "".join(call["arguments"] for call in calls) == expected
        assert "".join(event.get("delta", "") for event in streamed(RESPONSES)) == expected

    # Anthropic's tool runner would go on to run both calls.
    with (
        app.anthropic.messages.stream(model="tiny", **asking(MESSAGES)) as events,
        pytest.raises(ValueError, match="Unable to parse tool parameter"),
    ):
        events.get_final_message()
    app.model.script = cut
    tools = [function("weather", strict=True)]
    with (
        app.openai.chat.completions.stream(model="tiny", messages=HELLO, tools=tools) as events,
        pytest.raises(openai.LengthFinishReasonError),
    ):
        events.get_final_completion()


def test_white_space_beside_calls_is_no_text_for_a_client_to_parse(app):
    app.model.script = SCRIPTS["calls"]
    post = functools.partial(lambda path: app.http.post(path, json=asking(path)).json())
    assert post(CHAT)["choices"][0]["message"]["content"] is None
    assert {item["type"] for item in post(RESPONSES)["output"]} == {"function_call"}
    assert {block["type"] for block in post(MESSAGES)["content"]} == {"tool_use"}


def test_an_error_in_a_stream_is_raised_by_each_client(app):
    app.model.fault = NumericalError("The logits are NaN.")
    common = {"model": "tiny", "stream": True}
    with pytest.raises(openai.APIError, match="are NaN"):
        list(app.openai.chat.completions.create(**common, messages=HELLO))
    with pytest.raises(openai.APIError, match="are NaN"):
        list(app.openai.responses.create(**common, input="Hi"))
    with pytest.raises(anthropic.APIStatusError, match="are NaN"):
        list(app.anthropic.messages.create(**common, messages=HELLO, max_tokens=9))
    events = events_of(app.http.post(RESPONSES, json=asking(RESPONSES, stream=True)))
    *_, error, failed = map(validator(ResponseStreamEvent), events)
    assert (error.type, failed.response.status) == ("error", "failed")


FLAT = {"type": "function", "name": "f", "parameters": SCHEMA}
LOOSE = FLAT | {"name": "g", "parameters": {"type": "object", "$ref": "other.json"}}
THEIRS = {"name": "f", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}


def function(name="f", parameters=SCHEMA, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.mark.parametrize(
    ("path", "fields", "options"),
    [
        (
            CHAT,
            {"reasoning_effort": "low", "max_reasoning_len": 7},
            {"reasoning_effort": "low", "max_reasoning_len": 7},
        ),
        (
            CHAT,
            {
                "tools": [function("g"), function(cache_control={}) | {"cache_control": {}}],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [function()]},
                },
                "parallel_tool_calls": False,
            },
            {"tools": [function()], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            RESPONSES,
            {"tools": [FLAT, LOOSE, FLAT | {"name": "h", "strict": False}]},
            {
                "tools": [
                    function(strict=True),
                    function("g", LOOSE["parameters"]),
                    function("h", strict=False),
                ]
            },
        ),
        (
            RESPONSES,
            {
                "tools": [FLAT, LOOSE],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT]},
            },
            {"tools": [function(strict=True)], "tool_choice": "auto"},
        ),
        (
            RESPONSES,
            {"reasoning": {"effort": "high"}, "text": {"format": {"type": "json_object"}}},
            {"reasoning_effort": "high", "json_schema": {"type": "object"}, "max_gen_len": 4},
        ),
        (
            MESSAGES,
            {"tools": [THEIRS], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [function()], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 30}, "stop_sequences": ["a"]},
            {"max_reasoning_len": 30, "stop": ("a",)},
        ),
        (
            MESSAGES,
            {
                "thinking": {"type": "disabled"},
                "output_format": {"type": "json_schema", "schema": SCHEMA},
            },
            {"reasoning_effort": "none", "json_schema": SCHEMA},
        ),
    ],
)
def test_fields_become_options(app, path, fields, options):
    reply = app.http.post(path, json=asking(path, **fields)).json()
    validator(TYPES[path][0])(reply)
    assert {name: app.model.options.get(name) for name in options} == options


def test_anthropics_blocks_become_turns(app):
    app.model.script = SCRIPTS["all"]
    request = {"model": "tiny", "max_tokens": 9}
    hidden = {"type": "adaptive", "display": "omitted"}
    reply = app.anthropic.beta.messages.create(**request, messages=HELLO, thinking=hidden)
    assert reply.content[0].thinking == ""
    text = {"type": "text", "text": "No map.", "cache_control": {"type": "ephemeral"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": [text], "is_error": True}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [failed]}]
    app.anthropic.messages.create(**request, system=[text, text], messages=HELLO * 2 + turns)
    system, question, past, result = app.model.messages
    assert (system["content"], question["content"]) == ("No map.\nNo map.", "Hello\nHello")
    assert (past["reasoning"], result["content"]) == ("Let me see.", "Error: No map.")


def test_instructions_are_not_inherited_and_a_chain_outlives_its_start(app):
    create = functools.partial(app.openai.responses.create, model="tiny")
    first = create(input="A", instructions="Be brief.")
    second = create(input="B", previous_response_id=first.id)
    assert app.openai.responses.retrieve(first.id) == first
    app.openai.responses.delete(first.id)
    create(input="C", previous_response_id=second.id, instructions="Be kind.")
    texts = [turn["content"] for turn in app.model.messages]
    assert texts == ["Be kind.", "A", " Hi there", "B", " Hi there", "C"]

    stranger = app.openai.with_options(api_key="other").responses
    for lost in (first.id, create(input="A", store=False).id):
        with pytest.raises(openai.BadRequestError, match="not kept") as refusal:
            create(input="B", previous_response_id=lost)
        assert refusal.value.code == "previous_response_not_found"
    for use in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            use(second.id)
    for field in ({"previous_response_id": second.id}, {"input": [{"id": second.output[0].id}]}):
        with pytest.raises(openai.APIStatusError, match="not kept for this API key"):
            stranger.create(model="tiny", **field)


def test_kept_responses_have_a_bound_on_memory_and_on_age(twin, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(store, "time", clock)
    with scripted(twin, max_stored_bytes=5000, store_timeout_s=60) as app:

        def kept(ids):
            headers = {"x-api-key": "k"}
            return [app.http.get(f"{RESPONSES}/{i}", headers=headers).is_success for i in ids]

        create = functools.partial(app.openai.responses.create, model="tiny")
        ids = [create(input="Hi").id for _ in range(5)]
        large = create(input="Hi", metadata={"a": "b" * 5000})
        assert (large.store, kept([*ids, large.id])) == (False, [0, 0, 1, 1, 1, 0])
        clock.monotonic = lambda: 60
        assert not any(kept(ids))
        assert "jaxllama_stored_bytes 0.0" in app.http.get("/metrics").text


def test_a_text_far_too_long_for_the_context_is_not_tokenized(app):
    error = app.http.post("/tokenize", json={"prompt": "a " * 10**6}).json()["error"]
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")


def test_cors_is_off_by_default(app):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    response = app.http.options(CHAT, headers=headers)
    assert (response.status_code, response.headers.get("access-control-allow-origin")) == (
        405,
        None,
    )
