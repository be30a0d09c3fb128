"""What reaches a terminal, and how much is read from standard input."""

import io
from types import SimpleNamespace

import pytest
from support import TINY, run_command

from jaxllama import Error
from jaxllama.cli import chat, terminal
from jaxllama.loading import prepare
from jaxllama.sampling.options import Options

RAW = "a\x1b[2J\x00\x07\x08\x7f\x9b\x85\rb\r\nc\td\né\u200d\r"
SHOWN = r"a\x1b[2J\x00\x07\x08\x7f\x9b\x85\rb" + "\r\nc\td\né\u200d" + r"\r"


def chunks(text, reasoning=""):
    return (SimpleNamespace(text=letter, reasoning=reasoning, completion=None) for letter in text)


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, SHOWN), (False, RAW)])
def test_control_characters_are_text_on_a_terminal_only(capsys, monkeypatch, is_terminal, expected):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    assert terminal.shown(RAW) == expected
    # What is returned is what a chat keeps in its history.
    assert terminal.show_stream(chunks(RAW)) == ("", RAW)
    assert capsys.readouterr().out == expected + "\n"


def test_an_error_that_quotes_a_file_is_shown_in_the_same_way(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    _, _, err = run_command(capsys, "generate", f"--model={TINY}", "--prompts_file=\x1b[2J.txt")
    assert r"Cannot read \x1b[2J.txt" in err


def test_a_prompt_that_leads_its_text_is_shown_in_the_same_way(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    terminal.show_stream(chunks("a", reasoning=RAW), lead=RAW)
    assert capsys.readouterr().err.count(SHOWN) == 2


def test_a_path_in_a_plan_is_shown_in_the_same_way(tmp_path, capsys, monkeypatch):
    (tmp_path / "a\x1b[2J").symlink_to(TINY)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert r"a\x1b[2J: " in run_command(capsys, "plan", f"--model={tmp_path}/a\x1b[2J")[1]


def test_piped_lines_are_read_up_to_the_limit_and_no_further(monkeypatch):
    monkeypatch.setattr(terminal, "_LONGEST_LINE", 100)
    source = io.BytesIO(b"\xef\xbb\xbfa\r\n\n" + b"b" * 100 + b"\n" + b"c" * 10**6)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(source, "utf-8", newline="\n"))
    lines = terminal.lines("> ")
    assert (next(lines), next(lines)) == ("a", "b" * 100)
    with pytest.raises(Error, match="limit of 100 characters"):
        next(lines)
    assert source.tell() < 10**5


@pytest.mark.parametrize("words", [1, 500, 900])
def test_a_chat_finds_what_to_drop_in_a_few_tries(capsys, monkeypatch, words):
    prepared = prepare(TINY, mesh="tensor=1", max_seq_len=2048)
    input_processor = prepared.input_processor
    turns = [{"role": role, "content": "a"} for _ in range(64) for role in ("user", "assistant")]
    turns.append({"role": "user", "content": "the " * words})
    expected = turns
    while len(expected) > 1 and len(input_processor.encode({"messages": expected})) > 2048 - 256:
        expected = expected[2:]

    tries, encode = [], type(input_processor).encode
    monkeypatch.setattr(
        type(input_processor), "encode", lambda *given: tries.append(1) or encode(*given)
    )
    assert chat._fit([], turns, prepared, Options()) == expected
    assert capsys.readouterr().err.count("dropping") == (len(turns) - len(expected)) // 2
    assert len(tries) <= 9
