"""Clients that leave or stall, and a server that is told to stop."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from served import (
    DEFAULTS,
    ENDLESS,
    HELLO,
    KEY,
    MESSAGES,
    PATIENCE_S,
    RESPONSES,
    answer,
    anthropic_client_of,
    asking,
    client_of,
    naming,
    post,
    start,
    wait_until_idle,
)
from support import assert_close

# Waits on the coordinator soon run out, as they do for a server that is idle for weeks.
IMPATIENT = """
from jaxllama import cli
from jaxllama.distributed import hosts
hosts._LONGEST_WAIT_MS = 500
cli.main()
"""
LONG = {"model": "tiny", "prompt": "Once", "stream": True, "extra_body": {"ignore_eos": True}}


def departures(server):
    return server.metric("jaxllama_requests_total", status="499")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows(server, stream):
    wait_until_idle(server)
    before = departures(server)
    connection = post(server, ENDLESS | {"stream": stream})
    server.wait_for(lambda: server.metric("jaxllama_cache_pages_held"))
    connection.close()
    wait_until_idle(server)
    assert departures(server) == before + 1


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_that_is_left_is_aborted_and_not_kept(server, path):
    wait_until_idle(server)
    before = departures(server), server.metric("jaxllama_stored_bytes")
    connection = post(server, asking(path, 10**6, stream=True, ignore_eos=True), path)
    connection.getresponse().close()
    connection.close()
    wait_until_idle(server)
    assert (departures(server) - 1, server.metric("jaxllama_stored_bytes")) == before


def test_clients_that_leave_at_any_moment_harm_no_other(server, client, twin):
    def visit(seed):
        leaver = post(server, ENDLESS | {"n": 2, "stream": True})
        if seed % 2:
            leaver.getresponse().close()
        leaver.close()
        return client.completions.create(model="tiny", prompt="Hi", seed=seed).choices[0].text

    logged = server.log.read_text()
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(visit, range(18)))
    prompts = [{"prompt": "Hi", "seed": seed} for seed in range(18)]
    assert texts == [done.text for done in twin.generate(prompts, max_gen_len=16, **DEFAULTS)]
    wait_until_idle(server)
    assert server.log.read_text() == logged


def test_a_client_that_stops_reading_is_dropped(server, client):
    before = departures(server)
    stalled = post(server, ENDLESS | {"stream": True, "logprobs": 20}, receive_buffer=4096)
    server.wait_for(lambda: server.metric("jaxllama_running_rows"))
    assert client.completions.create(model="tiny", prompt="Hi").choices
    wait_until_idle(server)
    assert departures(server) == before + 1
    stalled.close()


@pytest.mark.slow
def test_sigterm_finishes_open_requests_and_ends_those_that_outlast_it(served_folder, tmp_path):
    flags, variables = ["--shutdown_timeout_s=4", "--max_seq_len=65536"], {"JAXLLAMA_API_KEY": KEY}
    with (
        start(served_folder, tmp_path / "log", *flags, key=None, variables=variables) as server,
        client_of(server) as client,
        anthropic_client_of(server) as claude,
    ):
        with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        server.headers["Authorization"] = f"Bearer {KEY}"
        endless = client.completions.create(**LONG, max_tokens=60_000, n=4)
        common = {key: value for key, value in LONG.items() if key != "prompt"}
        response = client.responses.create(**common, input="Once")
        message = claude.messages.create(**common, messages=HELLO, max_tokens=60_000)
        body = b'{"prompt": "Hi", "max_tokens": 2}'
        short = post(server, body[:-1], headers={"Content-Length": str(len(body))})
        server.wait_for(lambda: server.metric("jaxllama_open_requests") == 4)
        server.process.send_signal(signal.SIGTERM)
        short.send(body[-1:])
        assert answer(short)[0] == 200
        errors = openai.APIError, openai.APIError, anthropic.APIStatusError
        with ThreadPoolExecutor(3) as pool:
            readers = [pool.submit(list, stream) for stream in (endless, response, message)]
        for reader, error in zip(readers, errors, strict=True):
            with pytest.raises(error, match="shut down before"):
                reader.result()
        assert server.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_two_processes_serve_from_the_first(served_folder, adapters, twin, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"

    def process(number, key):
        flags = address, "--num_processes=2", f"--process_id={number}", "--mesh=tensor=2"
        log, program = tmp_path / f"{number}.log", ("-c", IMPATIENT)
        return start(served_folder, log, *flags, naming(adapters), key=key, program=program)

    with process(0, KEY) as first, process(1, None) as second, client_of(first) as client:

        def visit(seed):
            leaver = post(first, ENDLESS | {"n": 2, "stream": True})
            if seed % 2:
                leaver.getresponse().close()
            leaver.close()
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model="tiny", prompt="Hi", stop=[""])
            vectors.append(client.embeddings.create(model="tiny", input="Hi").data[0].embedding)
            assert client.responses.create(model="first", input="Hi", max_output_tokens=2).output
            scored = {"echo": True, "logprobs": 0} if seed % 3 == 0 else {}
            return client.completions.create(model="tiny", prompt="Hi there", seed=seed, **scored)

        vectors = []
        with ThreadPoolExecutor(4) as pool:
            choices = [reply.choices[0] for reply in pool.map(visit, range(7))]
        for seed, choice in enumerate(choices):
            done = twin.generate("Hi there", seed=seed, max_gen_len=16, **DEFAULTS)
            assert choice.text == ("" if seed % 3 else "Hi there") + done.text
        expected = twin.score("Hi there").logprobs
        assert_close(choices[0].logprobs.token_logprobs[1 : 1 + len(expected)], expected)
        assert_close(vectors, [twin.embed("Hi")] * 7)
        wait_until_idle(first)
        time.sleep(1)  # longer than one wait on the coordinator

        open_stream = client.completions.create(**LONG, max_tokens=40)
        leaver = post(first, ENDLESS)
        first.wait_for(lambda: first.metric("jaxllama_running_rows") > 1)
        for server in (second, first):
            server.process.send_signal(signal.SIGTERM)
        assert list(open_stream)[-1].choices[0].finish_reason == "length"
        leaver.close()
        assert [server.process.wait(PATIENCE_S) for server in (first, second)] == [0, 0]
    assert second.log.read_text() == ""
