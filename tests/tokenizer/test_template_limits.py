"""A chat template cannot hang a program or fill its memory."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizer_samples import HI, write_small

from jaxllama.chat import sandbox
from jaxllama.chat.meta_formats import FORMATS
from jaxllama.chat.template import render_sandboxed
from jaxllama.errors import PromptError, TokenizerError
from jaxllama.tokenizer import load_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")

ECHO = "{{ messages[0].content }}"
DOUBLING = (
    "{% set n = namespace(x=START) %}{% for _ in range(99) %}{% set n.x = STEP %}{% endfor %}"
)


def with_template(folder, template):
    (write_small("byte_level", folder) / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def echo(tokenizer, text):
    return tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": text}]))


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ 9 ** (9 ** 9) }}", "time"),
        ("{{ ('a' * 300000000) | length }}", "memory"),
        ("{{ 'a' | center(3000000000) }}", "memory"),
        ("{{ 'a' * 1000000 }}", "memory or of text"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "n.x ~ n.x"), "memory"),
        (DOUBLING.replace("START", "[]").replace("STEP", "[n.x, n.x]") + "{{ n.x }}", ""),
        (pytest.param("{{ 1 }}" * 20_000, "100,000 characters", id="long")),
    ],
)
def test_a_runaway_template_is_stopped_and_the_next_works(template, limit, tmp_path):
    with pytest.raises(TokenizerError, match=f"chat template .* limit of {limit}"):
        with_template(tmp_path, template).encode_chat(HI)
    assert echo(with_template(tmp_path, ECHO), "the end") == "the end"


@pytest.mark.parametrize(("kind", "name"), [("sentencepiece", "llama2"), ("tiktoken", "llama3")])
def test_only_jaxllamas_own_templates_run_in_this_process(kind, name, tmp_path, monkeypatch):
    sources, compile_template, saved = [], sandbox.compile_template, tmp_path / "saved"
    monkeypatch.setattr(
        sandbox, "compile_template", lambda text: sources.append(text) or compile_template(text)
    )
    load_tokenizer(write_small(kind, tmp_path / "meta")).save(saved)
    (saved / "additional_chat_templates").mkdir()
    (saved / "additional_chat_templates" / "tool_use.jinja").write_text(ECHO)
    assert "{{ 6 * 7 }}" in echo(load_tokenizer(saved), "{{ 6 * 7 }}")
    (saved / "chat_template.jinja").write_text(ECHO)
    assert echo(load_tokenizer(saved), "the end") == "the end"
    assert set(sources) == {FORMATS[name].template}

    settings = saved / "jaxllama_tokenizer.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_format": ECHO}))
    with pytest.raises(TokenizerError, match="chat_format cannot be"):
        load_tokenizer(saved)


def test_the_limits_grow_with_the_conversation():
    turns = [{"role": "user", "content": "a" * 2000}] * 10_000
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    outcome, text = render_sandboxed(template, {"messages": turns})
    assert (outcome, len(text)) == ("done", 20_000_000)


def test_a_message_nested_too_deep_is_refused(tmp_path):
    deep = []
    for _ in range(5000):
        deep = [deep]
    tokenizer = with_template(tmp_path, ECHO)
    for message in ({"role": "user", "content": deep}, {**HI[0], "extra": deep}):
        with pytest.raises(PromptError, match="limit of 100"):
            tokenizer.encode_chat([message])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_each_get_their_own_answers(tmp_path):
    tokenizer, texts = with_template(tmp_path, ECHO), [f"text {i}" for i in range(200)]

    def in_the_fork():
        sys.exit([echo(tokenizer, text) for text in texts] != texts)

    echo(tokenizer, "starts the process")
    fork = multiprocessing.get_context("fork").Process(target=in_the_fork)
    fork.start()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda text: echo(tokenizer, text), texts)) == texts
    fork.join()
    assert fork.exitcode == 0
