"""What `jaxllama serve` checks before it loads a model."""

import importlib.util
import socket
import types

import pytest
from support import TINY, run_command

from jaxllama.server import listening


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("JAXLLAMA_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "--port is over"),
        ("--max_requests=0", "max_requests must"),
        ("--shutdown_timeout_s=nan", "shutdown_timeout_s must"),
        ("--cors_origins=localhost:3000", "'localhost:3000', which is no origin"),
        ("--cors_origins=https://a.test/chat", "with no path"),
        ("--adapters=runs/sql", "Give NAME=PATH"),
        ("--adapters=a=x,a=y", "as another adapter does"),
        (f"--adapters={TINY}=x", "as the base model does"),
        (f"--adapters=sql={TINY}", "--adapters, sql: "),
        ("--api_key=", "API key is empty"),
        ("--api_key=a secret", "white space"),
    ],
)
def test_a_mistake_is_named(capsys, flag, message):
    status, _, err = run_command(capsys, "serve", f"--model={TINY}", "--port=0", flag)
    assert (status, message in err, "secret" in err, "Loaded" in err) == (1, True, False, False)


def test_an_adapters_folder_may_have_a_comma_in_its_name(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "lr=1, r=8").mkdir()
    flags = "--adapters=a=~/lr=1, r=8", "--adapters=r=x"
    _, _, err = run_command(capsys, "serve", f"--model={TINY}", "--port=0", *flags)
    assert "--adapters, a: " in err
    assert "lr=1, r=8" in err


def test_an_origin_is_written_as_a_browser_writes_it():
    given = ["HTTPS://A.test:443/", " http://[::1]:8080", "http://a.test:443", "app://obsidian.md"]
    written = ["https://a.test", "http://[::1]:8080", "http://a.test:443", "app://obsidian.md"]
    assert list(map(listening.checked_origin, given)) == written


def test_a_port_in_use_is_found_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = run_command(capsys, "serve", f"--model={TINY}", f"--port={port}")
    assert (status, "Loaded" in err) == (1, False)
    assert f"Cannot listen on 127.0.0.1:{port}" in err


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ([], False),
        (["--host=::1"], False),
        (["--host=0.0.0.0"], True),
        (["--host=0.0.0.0", "--api_key=k"], False),
        (["--cors_origins=*"], True),
    ],
)
def test_it_warns_when_it_is_open_to_others_with_no_key(capsys, monkeypatch, flags, warns):
    def listen(host, port, limits):  # so that the test opens nothing to the network
        return types.SimpleNamespace(getsockname=lambda: (host, port))

    monkeypatch.setattr(listening, "listen", listen)
    _, _, err = run_command(capsys, "serve", *flags)
    assert "--model is required" in err
    assert ("there is no key" in err) == warns


def test_a_missing_extra_is_named(capsys, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "uvicorn" else find(n))
    status, _, err = run_command(capsys, "serve", f"--model={TINY}", "--port=0")
    assert (status, "needs uvicorn" in err, "[serve]" in err) == (1, True, True)
