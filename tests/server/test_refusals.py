"""Bad requests, limits and the key."""

import json
import urllib.request

import openai
import pytest
from served import (
    CONTEXT,
    ENDLESS,
    HELLO,
    KEY,
    MESSAGES,
    MOST_BYTES,
    MOST_REQUESTS,
    RESPONSES,
    answer,
    asking,
    client_of,
    post,
    wait_until_idle,
)

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
LARGE = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": "x" * 100_000}}}
BROKEN_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 1}}]}
PICTURE = {"type": "image_url", "image_url": {"url": "picture.png"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": [5] * CONTEXT}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt"),
        ({"prompt": {"prompt": "a", "full_logprobs": True}}, "prompt"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 1e31}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"repetition_penalty": 0, "n": 2}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2**70}, "max_tokens"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"ignore_eos": "yes"}, "ignore_eos"),
        ({"cache_salt": "another client's"}, "cache_salt"),
        ({"defaults": {"grammar": "start: /a/"}}, "defaults"),
        ({"regex": "(", "n": 2}, "regex"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": [""], "stream": True}, "stop"),
        ({"stop_token_ids": [10**6], "n": 2}, "stop_token_ids"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"7": 1, "07": -1}}, "logit_bias"),
        ({"stream": True, "stream_options": 1}, "stream_options"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": LARGE}, "response_format.json_schema.schema"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"adapter": "folder"}, "adapter"),
        ({"logits_processor": "os.getcwd"}, "logits_processor"),
    ],
)
def test_a_completions_bad_field_is_named(server, fields, param):
    status, body = answer(post(server, {"prompt": "Hi"} | fields))
    assert (status, body["error"]["param"]) == (400, param), body
    assert body["error"]["type"] == "invalid_request_error"
    assert "max_gen_len" not in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{**HELLO[0], "images": ["picture.png"]}]}, "messages[0].images"),
        ({"messages": [{"role": "user", "content": "a b " * CONTEXT}]}, "messages"),
        ({"messages": [BROKEN_CALL]}, "messages[0].tool_calls[0].function.arguments"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL] * 2000}, "tools"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"max_reasoning_len": -1}, "max_reasoning_len"),
        ({"adapter_name": "first"}, "adapter_name"),
        ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (
            {"tools": [TOOL], "tool_choice": "required", "add_generation_prompt": False},
            "tool_choice",
        ),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"special_in_messages": True}, "special_in_messages"),
    ],
)
def test_a_chats_bad_field_is_named(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    assert refusal.value.param == param, refusal.value.message


def test_an_image_is_refused_by_name(client):
    turns = [{"role": "user", "content": [PICTURE]}]
    with pytest.raises(openai.BadRequestError, match=r"has image input .*image_url") as refusal:
        client.chat.completions.create(model="tiny", messages=turns)
    assert refusal.value.param == "messages"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (b'{"prompt": "a", "\\ud800": 1}', "unicode"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_plain_json_is_refused(server, data, cause):
    status, body = answer(post(server, data))
    assert status == 400
    assert cause in body["error"]["message"]


def test_a_refusal_uses_the_requests_own_names_and_numbers(server):
    def message(**fields):
        return answer(post(server, {"prompt": "Hi"} | fields))[1]["error"]["message"]

    assert message(min_tokens=-1).startswith("min_tokens must be")
    assert message(stop_token_ids=[10**6], n=2).startswith("stop_token_ids: ")
    assert message(prompt=[[5], [10**6]], n=2).startswith("Prompt 1: ")
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "date"}}}
    assert "json_schema is response_format here" in message(response_format=schema)


def test_fields_that_change_nothing_are_taken(server):
    idle = {"user": "me", "suffix": None, "best_of": 1, "presence_penalty": 0, "logit_bias": {}}
    idle["stream_options"] = {"include_usage": True}
    request = {"prompt": "Hi", "seed": 0}
    plain, dressed = (answer(post(server, body))[1] for body in (request, request | idle))
    assert plain["choices"] == dressed["choices"]


def test_another_model_path_or_type_is_refused(server, client):
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        client.completions.create(model="../other", prompt="Hi")
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        client.models.retrieve("other/model")
    with pytest.raises(openai.NotFoundError, match="/v1/completions"):
        client.moderations.create(model="tiny", input="Hi")
    assert answer(post(server, {"prompt": "Hi"}, headers={"Content-Type": "text/plain"}))[0] == 415


def test_a_body_has_a_size_and_a_time_to_arrive(server):
    fits = json.dumps({"prompt": "Hi", "max_tokens": 1}).ljust(MOST_BYTES).encode()
    assert answer(post(server, fits))[0] == 200
    assert answer(post(server, fits + b" "))[0] == 413
    assert answer(post(server, iter([fits, b" "])))[0] == 413  # which states no length
    assert answer(post(server, b"{", headers={"Content-Length": "2"}))[0] == 408


def test_a_full_queue_refuses_until_it_has_room(server, client):
    wait_until_idle(server)
    connections = [post(server, ENDLESS) for _ in range(MOST_REQUESTS)]
    server.wait_for(lambda: server.metric("jaxllama_open_requests") == MOST_REQUESTS)
    with pytest.raises(openai.RateLimitError, match="max_requests") as refusal:
        client.completions.create(model="tiny", prompt="Hi")
    assert refusal.value.response.headers["Retry-After"] == "1"
    for path in (RESPONSES, "/v1/embeddings", "/tokenize", MESSAGES):
        status, body = answer(post(server, asking(path), path))
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
    for connection in connections:
        connection.close()
    wait_until_idle(server)
    assert client.completions.create(model="tiny", prompt="Hi").choices


def test_only_health_needs_no_key(server):
    for key in ("wrong", KEY[:-1], KEY + "a"):
        with client_of(server, key) as stranger, pytest.raises(openai.AuthenticationError):
            stranger.completions.create(model="tiny", prompt="Hi")
    for path in ("/metrics", "/v1/models", f"{RESPONSES}/resp_1", "/tokenize"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(server.url + path)
    with urllib.request.urlopen(f"{server.url}/health") as response:
        assert json.load(response) == {"status": "ok"}
    assert KEY not in server.log.read_text()
