"""One client's request, however large within the limits, leaves the server to the others too."""

import json
import time

import pytest
from served import CONTEXT, ENDLESS, MOST_REQUESTS, answer, post, wait_until_idle

from jaxllama.server import encoding

SHORT = {"prompt": "Hi", "max_tokens": 4}


def test_a_request_does_not_wait_for_a_row_of_one_that_fills_the_batch(server):
    wait_until_idle(server)
    before = server.metric("jaxllama_generated_tokens_total")
    crowd = post(server, ENDLESS)
    server.wait_for(lambda: server.metric("jaxllama_running_rows"))
    assert answer(post(server, SHORT))[0] == 200
    # Eight rows would all have made nearly CONTEXT tokens before one of them ended.
    assert server.metric("jaxllama_generated_tokens_total") - before < 4 * CONTEXT
    crowd.close()
    wait_until_idle(server)


@pytest.mark.slow
def test_an_idle_connection_outlives_the_five_seconds_that_clients_keep_it(server):
    connection = post(server, SHORT)
    connection.getresponse().read()
    time.sleep(5.5)
    connection.request("GET", "/health")
    assert answer(connection)[0] == 200


def test_a_large_reply_is_the_same_json_in_small_pieces():
    logprobs = {"tokens": ["é"] * 30_000, "top_logprobs": [None, {"a": -1.5}] * 9000, "none": []}
    whole = {"id": "x", "choices": [{"index": i, "logprobs": logprobs} for i in range(3)], "u": {}}
    events = [whole, {"type": "named", "choices": []}]
    pieces = list(encoding.encode_whole(lambda: whole))
    assert b"".join(pieces) == json.dumps(whole).encode()
    assert max(map(len, pieces)) < 2 * encoding.BLOCK_BYTES
    assert b"".join(encoding.encode_opening(lambda: events)) == encoding.encode_events(events)


@pytest.mark.slow
def test_a_large_reply_arrives_whole_and_one_that_is_not_read_is_dropped(server):
    echo = {"prompt": [5] * 100, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 32}
    status, body = answer(post(server, echo))
    assert (status, [len(c["logprobs"]["tokens"]) for c in body["choices"]]) == (200, [100] * 32)
    before = server.metric("jaxllama_requests_total", status="499")
    stalled = post(server, echo, receive_buffer=4096)
    server.wait_for(lambda: server.metric("jaxllama_requests_total", status="499") > before, 30)
    stalled.close()


def processor_s(server):
    return server.metric("process_cpu_seconds_total")


def test_regexes_that_fix_very_long_texts_cost_no_more_than_others(server):
    wait_until_idle(server)
    before = processor_s(server)
    regexes = [f"(({letter}{{1000}}){{1000}}){{1000}}" for letter in "abcdef"]
    for connection in [post(server, SHORT | {"regex": regex}) for regex in regexes]:
        assert answer(connection)[0] == 200
    assert processor_s(server) - before < 2  # spelling out each one's text takes about a second


@pytest.mark.slow
def test_slow_schemas_keep_nobody_waiting_and_end_when_their_clients_leave(server):
    def slow_request(number):
        pattern = "".join(rf"[\pL{chr(0xE000 + 500 * number + i)}]" for i in range(500))
        wanted = {"type": "json_schema", "json_schema": {"schema": {"pattern": pattern}}}
        return post(server, SHORT | {"response_format": wanted})

    def is_at_rest():
        before = processor_s(server)
        time.sleep(0.5)
        return processor_s(server) - before < 0.1

    wait_until_idle(server)
    connections = [slow_request(number) for number in range(MOST_REQUESTS - 1)]
    server.wait_for(lambda: server.metric("jaxllama_open_requests") == len(connections))
    assert answer(post(server, SHORT))[0] == 200
    assert server.metric("jaxllama_open_requests") == len(connections)
    before = processor_s(server)
    for connection in connections:
        connection.close()
    server.wait_for(is_at_rest)
    assert processor_s(server) - before < 5  # to finish them would take a minute
