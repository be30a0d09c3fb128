"""What the server's tests share."""

import http.client
import json
import os
import socket

import anthropic
import openai
from support import ROOT, with_devices

from benchmarks.server_process import PATIENCE_S, serving

KEY = "sk-test-4f1c9a"
CONTEXT = 4096
MOST_REQUESTS = 12
MOST_BYTES = 300_000
DEFAULTS = {"temperature": 0.7, "top_p": 0.9, "top_k": 40}
HELLO = [{"role": "user", "content": "Hello"}]
# So much that it is still running whenever a test looks.
ENDLESS = {"prompt": "Once", "max_tokens": CONTEXT, "ignore_eos": True, "n": 128}
ORIGIN = "http://localhost:3000"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "sunny": {"type": "boolean"}},
    "required": ["city", "sunny"],
    "additionalProperties": False,
}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def asking(path, most_tokens=4, words="Hello", **fields):
    """A request for any route."""
    turns = [{"role": "user", "content": words}]
    return {
        CHAT: {"messages": turns, "max_tokens": most_tokens},
        RESPONSES: {"input": words, "max_output_tokens": most_tokens},
        MESSAGES: {"messages": turns, "max_tokens": most_tokens},
        "/v1/messages/count_tokens": {"messages": turns},
        "/v1/completions": {"prompt": words, "max_tokens": most_tokens},
        "/v1/embeddings": {"input": words},
        "/tokenize": {"prompt": words},
        "/detokenize": {"tokens": [5]},
    }[path] | fields


def start(model, log, *flags, key=KEY, variables=(), **options):
    environment = {k: v for k, v in os.environ.items() if k != "JAXLLAMA_API_KEY"} | dict(variables)
    environment |= {
        "XLA_FLAGS": with_devices(1),
        "JAX_PLATFORMS": "cpu",
        "JAXLLAMA_NUM_THREADS": "1",
    }
    environment["PYTHONPATH"] = str(ROOT)
    common = [
        f"--model={model}",
        "--model_name=tiny",
        "--dtype=float32",
        f"--max_seq_len={CONTEXT}",
    ]
    return serving([*common, *flags], log, key, environment, **options)


def naming(adapters):
    return "--adapters=" + ",".join(f"{name}={path}" for name, path in adapters.items())


def client_of(server, key=KEY, kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S)


def anthropic_client_of(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE_S)


def post(server, body, path="/v1/completions", headers=(), receive_buffer=None):
    """A connection on which the request has been sent, and nothing read."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE_S)
    if receive_buffer:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.sock.connect(("127.0.0.1", server.port))
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **server.headers, **dict(headers)}
    connection.request("POST", path, data, headers)
    return connection


def answer(connection):
    """Its status and its JSON."""
    response = connection.getresponse()
    body = json.load(response)
    connection.close()
    return response.status, body


def wait_until_idle(server):
    names = "jaxllama_open_requests", "jaxllama_running_rows", "jaxllama_cache_pages_held"
    server.wait_for(lambda: not any(map(server.metric, names)), patience_s=60)
