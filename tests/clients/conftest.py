import json
import os
import socket

import pytest
from clients import scripted
from clients.weather import CONTEXT, Task
from server.served import start
from small_models import write_model

# Some clients read these as they are imported.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("clients") / "scripted", scripted.make_tokenizer()
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": CONTEXT}
    write_model(folder, sizes | {"eos_token_id": tokenizer.token_to_id(scripted.END)})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": scripted.END}))
    (folder / "chat_template.jinja").write_text(scripted.TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def server(scripted_folder):
    flags = f"--max_seq_len={CONTEXT}", "--max_batch_size=1"
    log, program = scripted_folder.parent / "serve.log", ["-m", "tests.clients.scripted"]
    with start(scripted_folder, log, *flags, program=program) as own:
        yield own


@pytest.fixture(autouse=True)
def blocked(server, monkeypatch):
    """Addresses other than the server's. A client may swallow the error, so they fail the test."""
    own, others = ("127.0.0.1", server.port), []

    def guard(owner, name, address_of):
        original = getattr(owner, name)

        def guarded(*arguments, **options):
            if (address := address_of(*arguments, **options)) != own:
                others.append(address)
                raise ConnectionRefusedError(f"{address} is not the test's server.")
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, guarded)

    guard(socket, "getaddrinfo", lambda host, port, *_, **__: (os.fsdecode(host), port))
    for name in ("connect", "connect_ex"):
        guard(socket.socket, name, lambda _, address: address)
    monkeypatch.setenv("no_proxy", "*")
    yield others
    assert not others


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["direct", "reasoning"])
def task(request, scripted_folder):
    return Task(scripted_folder / "turns.jsonl", reasons=request.param)
