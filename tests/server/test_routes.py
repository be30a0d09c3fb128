"""/v1/responses, /v1/messages and the smaller routes, against the same model called in Python."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import pytest
from openai.types import CreateEmbeddingResponse
from served import (
    CHAT,
    CONTEXT,
    DEFAULTS,
    HELLO,
    KEY,
    MESSAGES,
    MOST_BYTES,
    ORIGIN,
    RESPONSES,
    SCHEMA,
    answer,
    anthropic_client_of,
    asking,
    post,
)
from support import assert_close, load

COUNT, EMBEDDINGS = "/v1/messages/count_tokens", "/v1/embeddings"
SEEDED = {"model": "tiny", "extra_body": {"seed": 3}}
BRIEF = [{"role": "system", "content": "Be brief."}, *HELLO]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def test_a_response_is_what_chat_gives(client, twin):
    done = twin.chat(BRIEF, seed=3, max_gen_len=12, **DEFAULTS)
    request = {**SEEDED, "input": "Hello", "instructions": "Be brief.", "max_output_tokens": 12}
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
    texts = [event.snapshot for event in events if event.type == "response.output_text.delta"]
    assert whole.output_text == texts[-1] == events[-1].response.output_text == done.text
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len(done.prompt_tokens), 12)


def test_a_response_calls_a_tool_and_the_next_answers_in_a_format(client):
    tools = [{"type": "function", **TOOL["function"]}]
    wanted = {"type": "function", "name": "weather"}
    with client.responses.stream(
        **SEEDED, input="Hello", tools=tools, tool_choice=wanted
    ) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    second = client.responses.create(
        **SEEDED,
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": "12"}],
        previous_response_id=first.id,
        text={"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    )
    jsonschema.validate(json.loads(second.output_text), SCHEMA)


def test_a_message_is_what_chat_gives(claude, twin):
    system, begun = "Be brief. " * 9, {"role": "assistant", "content": "Good"}
    turns = [{"role": "system", "content": system}, *HELLO, begun]
    done = twin.chat(turns, seed=3, max_gen_len=30, continue_final_message=True, **DEFAULTS)
    request = {**SEEDED, "system": system, "messages": turns[1:]}
    whole = claude.messages.create(**request, max_tokens=30)
    assert (whole.content[0].text, whole.stop_reason) == (done.text, "max_tokens")

    stop = done.text[-6:-3]
    with claude.messages.stream(**request, max_tokens=16384, stop_sequences=[stop]) as stream:
        start, last = next(stream).message.usage.model_copy(), stream.get_final_message()
    assert last.content[0].text == done.text.partition(stop)[0]
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", stop)
    count = claude.messages.count_tokens(**request).input_tokens
    for usage in (start, last.usage):
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == count == len(done.prompt_tokens)
        )
        assert usage.cache_read_input_tokens >= 16


def test_a_message_calls_a_tool_and_the_next_answers_in_a_format(claude):
    request = {**SEEDED, "max_tokens": 200}
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    wanted = {"type": "tool", "name": "weather"}
    with claude.messages.stream(**request, messages=HELLO, tools=tools, tool_choice=wanted) as own:
        (call,) = own.get_final_message().content
    jsonschema.validate(call.input, SCHEMA)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "12"}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    reply = claude.messages.create(**request, messages=HELLO + turns, output_config=config)
    jsonschema.validate(json.loads(reply.content[0].text), SCHEMA)


def test_anthropics_client_has_its_key_its_models_and_its_errors(server, claude):
    card, *_ = claude.models.list()
    assert anthropic.types.ModelInfo.model_validate(card.to_dict()).max_input_tokens == CONTEXT
    with anthropic_client_of(server, "wrong") as stranger:
        for call in (stranger.models.list, lambda: stranger.post(COUNT, cast_to=object)):
            with pytest.raises(anthropic.AuthenticationError) as refusal:
                call()
            assert refusal.value.body["error"]["type"] == "authentication_error"
    for connection, status, kind in [
        (post(server, asking(MESSAGES, model="other"), MESSAGES), 404, "not_found_error"),
        (post(server, {}, f"{MESSAGES}/batches"), 404, "not_found_error"),
        (post(server, b" " * (MOST_BYTES + 1), MESSAGES), 413, "request_too_large"),
        (post(server, b"{", COUNT), 400, "invalid_request_error"),
    ]:
        got, body = answer(connection)
        assert (got, body["type"], body["error"]["type"]) == (status, "error", kind)
    _, body = answer(post(server, asking(MESSAGES, thread={"type": "create"}), MESSAGES))
    assert body["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_each_key_has_its_own_cache(server):
    def cached(key):
        body = asking(MESSAGES, 1, "The dog ran. " * 9)
        _, reply = answer(post(server, body, MESSAGES, {"x-api-key": key}))
        return reply["usage"]["cache_read_input_tokens"] > 0

    assert [cached(key) for key in "abab"] == [False, False, True, True]


PICTURE = {"role": "user", "content": [{"type": "image"}]}
CALL_BY_USER = {"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}
NO_SCHEMA = {"type": "json_schema", "schema": {"type": "date"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [PICTURE]}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input[0]"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPONSES, {"tools": [TOOL]}, "tools[0].name"),
        (RESPONSES, {"tool_choice": "any"}, "tool_choice"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        (RESPONSES, {"max_output_tokens": 2**70}, "max_output_tokens"),
        (RESPONSES, {"text": {"format": NO_SCHEMA}}, "text.format"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [PICTURE]}, "messages[0].content[0]"),
        (MESSAGES, {"messages": [CALL_BY_USER]}, "messages[0].content[0]"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"output_config": {"format": NO_SCHEMA}}, "output_config.format"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (EMBEDDINGS, {"input": ["a", ""]}, "input"),
        (EMBEDDINGS, {"input": [10**6]}, "input"),
        (EMBEDDINGS, {"dimensions": 3}, "dimensions"),
        ("/tokenize", {"messages": HELLO}, "prompt"),
        ("/tokenize", {"tools": [TOOL]}, "tools"),
        (
            "/tokenize",
            {"prompt": None, "messages": [{"role": "user", "content": "\ud800"}]},
            "messages",
        ),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, param):
    status, body = answer(post(server, asking(path, **fields), path))
    assert status == 400, body
    if path == MESSAGES:
        assert body["error"]["message"].startswith(param)
    else:
        assert body["error"]["param"] == param, body


ODD = [None, True, -1, 1.5, 2**70, "", "x", "\ud800", "user", [], [[]], [{}], {}, {"type": []}]
TEXT = {"type": "text", "text": "Hi"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FULL = {
    RESPONSES: {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "12"},
        ],
        "tools": [{"type": "function", **TOOL["function"]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "weather"}]},
        "text": {"format": FORMAT},
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, TEXT]},
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": FORMAT},
    },
}


def places_in(value):
    """Each is a list or an object, with one of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@pytest.mark.parametrize("path", FULL)
def test_any_value_in_any_place_is_taken_or_refused_by_a_fields_name(server, path):
    draw, statuses = random.Random(0), set()
    for _ in range(120):
        fields = json.loads(json.dumps(FULL[path]))
        holder, key = draw.choice(places_in(fields))
        holder[key] = draw.choice(ODD)
        status, body = answer(post(server, asking(path, 1, **fields), path))
        statuses.add(status)
        if error := body.get("error"):
            assert error.get("param", error["message"]).startswith(tuple(fields)), (fields, error)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("path", "param"),
    [
        (CHAT, "messages"),
        ("/v1/completions", "prompt"),
        (RESPONSES, "input"),
        (EMBEDDINGS, "input"),
    ],
)
def test_an_overlong_prompt_has_its_code(server, path, param):
    status, body = answer(post(server, asking(path, words="a b " * CONTEXT), path))
    error = body["error"]
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert "prompt is too long" in error["message"]


def test_an_overlong_prompt_has_anthropics_words(claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="tiny", **asking(MESSAGES, words="a b " * CONTEXT))


@pytest.mark.parametrize(
    ("path", "idle"),
    [
        (CHAT, {"verbosity": "low", "audio": None, "modalities": ["text"], "functions": []}),
        (RESPONSES, {"background": False, "truncation": "auto", "text": {"verbosity": "low"}}),
        (RESPONSES, {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}),
        (MESSAGES, {"metadata": {"user_id": "me"}, "speed": "fast", "mcp_servers": []}),
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "titles", "block_binding": {}}}),
        (COUNT, {"max_tokens": 9, "fallbacks": [{"model": "other"}]}),
    ],
)
def test_fields_that_change_nothing_are_taken(server, path, idle):
    assert answer(post(server, asking(path, **idle), path))[0] == 200


def test_embeddings_are_those_of_embed(server, client, twin):
    texts = [f"The cat {i}" for i in range(17)]
    reply = client.embeddings.create(model="tiny", input=texts)  # which asks for base64
    assert_close([item.embedding for item in reply.data], twin.embed(texts))
    assert reply.usage.total_tokens == sum(len(twin.tokenize(text)) for text in texts)
    own = {"pooling": "last", "normalize": False}
    body = {"input": [1, 7, 9], "dimensions": twin.config.dim, **own}
    reply = CreateEmbeddingResponse.model_validate(answer(post(server, body, EMBEDDINGS))[1])
    assert_close(reply.data[0].embedding, twin.embed([1, 7, 9], **own))


def test_each_adapter_is_a_model_on_every_route(server, client, adapters, served_folder):
    texts = {
        CHAT: lambda reply: reply["choices"][0]["message"]["content"],
        RESPONSES: lambda reply: reply["output"][0]["content"][0]["text"],
        MESSAGES: lambda reply: reply["content"][0]["text"],
    }

    def ask(path, model):
        _, reply = answer(post(server, asking(path, 16, model=model, temperature=0), path))
        return reply["model"], texts[path](reply)

    compiled, models = server.metric("jaxllama_compile_seconds"), ["tiny", *adapters]
    with ThreadPoolExecutor(9) as pool:
        got = list(pool.map(ask, [path for path in texts for _ in models], models * 3))
    assert server.metric("jaxllama_compile_seconds") == compiled

    with load(served_folder, max_seq_len=CONTEXT) as llm:
        for name, path in adapters.items():
            llm.load_adapter(path, name)
        options = {"temperature": 0, "max_gen_len": 16}
        expected = [llm.chat(HELLO, adapter_name=n, **options).text for n in (None, *adapters)]
        vector, score = (use("Hi there", adapter_name="first") for use in (llm.embed, llm.score))
    assert len(set(expected)) == 3
    assert got == list(zip(models, expected, strict=True)) * 3
    assert_close(
        client.embeddings.create(model="first", input="Hi there").data[0].embedding, vector
    )
    echo = {"prompt": "Hi there", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = client.completions.create(model="first", **echo).choices
    assert_close(choice.logprobs.token_logprobs[1:], score.logprobs)
    assert answer(post(server, asking(CHAT, model=str(adapters["first"])), CHAT))[0] == 404


def test_a_trainer_gets_ids(server, client, twin):
    def ask(path, **body):
        return answer(post(server, body, path))[1]

    tokenizer, text = twin.tokenizer, "The café"
    ids = tokenizer.encode(text)
    reply = ask("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["token_strs"][0]) == (ids, len(ids), "<s>")
    assert ask("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    assert ask("/detokenize", tokens=[*ids, 2])["prompt"] == f"<s>{text}</s>"

    for prompts in (True, False):
        own = {"add_generation_prompt": prompts, "tools": [TOOL]}
        ids = tokenizer.encode_chat(HELLO, **own)
        assert ask("/tokenize", messages=HELLO, **own)["tokens"] == ids
        done = twin.generate(ids, seed=3, max_gen_len=6, **DEFAULTS)
        request = {"model": "tiny", "messages": HELLO, "seed": 3, "max_tokens": 6}
        request["extra_body"] = own | {"return_token_ids": True}
        whole = client.chat.completions.create(**request)
        assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (ids, done.tokens)
    first, *events = client.chat.completions.create(**request, stream=True)
    streamed = [i for event in events for i in getattr(event.choices[0], "token_ids", [])]
    assert (first.prompt_token_ids, streamed) == (ids, done.tokens)
    reply = ask("/v1/completions", prompt=ids, seed=3, max_tokens=6, return_token_ids=True)
    (choice,) = reply["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, done.tokens)


def test_only_a_named_page_may_call(server):
    def allowed(method, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        headers = {"Origin": ORIGIN, "Content-Type": "application/json"} | headers
        connection.request(method, MESSAGES, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            response.read()
        connection.close()
        return response.status, response.getheader("Access-Control-Allow-Origin")

    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert allowed("OPTIONS", **asks) == (200, ORIGIN)
    assert allowed("OPTIONS", **asks, Origin="http://localhost:3001") == (400, None)
    assert allowed("POST", asking(MESSAGES)) == (401, ORIGIN)
    assert allowed("POST", asking(MESSAGES, stream=True), **{"x-api-key": KEY}) == (200, ORIGIN)
    assert allowed("GET", **server.headers) == (405, ORIGIN)
