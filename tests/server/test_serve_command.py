"""What `jaxllama serve` checks before it loads a model."""

import importlib.util
import json
import socket
import types

import pytest
from support import TINY, load, run_command

import jaxllama
from convert import convert
from jaxllama.server import listening
from jaxllama.server.defaults import sampling_defaults


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("JAXLLAMA_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "--port is over"),
        ("--max_requests=0", "--max_requests must"),
        ("--shutdown_timeout_s=nan", "--shutdown_timeout_s must"),
        ("--api_key=", "API key is empty"),
        ("--api_key=a secret", "white space"),
    ],
)
def test_a_mistake_is_named(capsys, flag, message):
    status, _, err = run_command(capsys, "serve", f"--model={TINY}", "--port=0", flag)
    assert (status, message in err, "secret" in err) == (1, True, False)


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


def test_defaults_come_from_the_generation_config(tmp_path):
    def defaults(**values):
        (tmp_path / "generation_config.json").write_text(json.dumps(values))
        return sampling_defaults(tmp_path)

    plain = {"temperature": 1, "top_p": 1}
    assert sampling_defaults(tmp_path) == sampling_defaults(None) == plain
    assert defaults(max_new_tokens=9, top_k=None, num_beams=1) == plain | {"max_gen_len": 9}
    assert defaults(do_sample=False, temperature=0.6)["temperature"] == 0
    with pytest.warns(UserWarning, match="num_beams"):
        defaults(num_beams=4)
    with pytest.raises(jaxllama.Error, match=r"generation_config\.json: top_p must"):
        defaults(top_p=7)


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_a_saved_model_keeps_its_defaults(served_folder, tmp_path, to):
    load(served_folder).save(tmp_path / "out", to=to)
    saved = sampling_defaults(tmp_path / "out")
    assert saved == sampling_defaults(served_folder) != sampling_defaults(None)


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_a_converted_model_keeps_its_defaults(served_folder, tmp_path, to):
    converted = convert(served_folder, tmp_path / "out", to=to)
    assert (
        sampling_defaults(converted) == sampling_defaults(served_folder) != sampling_defaults(None)
    )
    assert load(converted).tokenizer.eos_ids == load(served_folder).tokenizer.eos_ids
