"""One client's request, however large within the limits, leaves the server to the others too."""

import json
import time
import types

import pytest
from served import CONTEXT, ENDLESS, answer, post, wait_until_idle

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
    reply = types.SimpleNamespace(
        whole=lambda: whole, first_events=lambda: [whole, {"choices": []}]
    )
    pieces = list(encoding.whole_in_pieces(reply))
    assert b"".join(pieces) == json.dumps(whole).encode()
    assert max(map(len, pieces)) < 2 * encoding.PIECE_BYTES
    assert b"".join(encoding.opening_in_pieces(reply)) == encoding.events(reply.first_events())


@pytest.mark.slow
def test_a_large_reply_arrives_whole_and_one_that_is_not_read_is_dropped(server):
    echo = {"prompt": [5] * 100, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 32}
    status, body = answer(post(server, echo))
    assert (status, [len(c["logprobs"]["tokens"]) for c in body["choices"]]) == (200, [100] * 32)
    before = server.metric("jaxllama_requests_total", status="499")
    stalled = post(server, echo, receive_buffer=4096)
    server.wait_for(lambda: server.metric("jaxllama_requests_total", status="499") > before, 30)
    stalled.close()
