"""`evaluate --max_windows` reads only a beginning of its text, and finds the whole text's ids."""

import json
import os
import threading

import pytest
from support import REFERENCE, TINY, run_command

from jaxllama import Error
from jaxllama.evaluation import perplexity
from jaxllama.tokenizer import Tokenizer, load_tokenizer

MODEL = (f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256")
TEXT = "The café's cat 😀 sat on 12345 mats.\n\n  Then it left, and nobody saw 上 it again.\n"


def first_ids(tokenizer, path, count, guess):
    return perplexity.first_ids(tokenizer, perplexity.beginnings(path, guess), count)


def test_one_window_of_20_mb_costs_what_it_does_of_a_small_file(tmp_path, capsys, monkeypatch):
    lengths, encode = [], Tokenizer.encode

    def note(self, text, **options):
        lengths.append(len(text))
        assert len(text) < 100_000
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", note)
    figures = []
    for size in (2000, 20_000_000):
        (tmp_path / "text").write_text(TEXT * (size // len(TEXT)), encoding="utf-8")
        flags = f"--text_file={tmp_path}/text", "--max_windows=1", "--json"
        figures.append(json.loads(run_command(capsys, "evaluate", *MODEL, *flags)[1]))
    assert figures[0] == figures[1]
    assert figures[0]["tokens"] == 255
    assert sum(lengths) < 100_000


@pytest.mark.parametrize("source", [TINY, REFERENCE / "meta-llama31", REFERENCE / "olmo-tied"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_ids_are_those_of_the_whole_text(tmp_path, monkeypatch, source, encoding):
    # Blocks of this size end inside characters, and between the halves of a line end.
    monkeypatch.setattr(perplexity, "_BLOCK", 101)
    tokenizer, text = load_tokenizer(source), TEXT * 30 + " " * 3000 + "\n" + "a" * 3001 + TEXT * 30
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    whole = tokenizer.encode(text, bos=False)
    for count in (1, 700, len(whole) // 2, len(whole), len(whole) + 1, None):
        assert first_ids(tokenizer, tmp_path / "text", count, guess=20) == whole[:count]


def test_the_text_may_come_through_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_BLOCK", 101)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[TEXT.encode() * 9], daemon=True).start()
    tokenizer = load_tokenizer(TINY)
    assert first_ids(tokenizer, pipe, 9999, guess=20) == tokenizer.encode(TEXT * 9, bos=False)


def test_a_bad_byte_in_the_part_that_is_read_is_refused(tmp_path):
    (tmp_path / "text").write_bytes(b"fine\ncaf\xe9\n" + TEXT.encode() * 9999)
    with pytest.raises(Error, match="line 2: not UTF-8"):
        next(perplexity.beginnings(tmp_path / "text", 100))


def test_a_text_over_the_limit_is_refused_unless_its_beginning_serves(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.write(TEXT.encode() * 9999)
        file.truncate(perplexity.MOST_BYTES + 1)  # which takes no room on the disk
    with pytest.raises(Error, match=r"limit of 1,073,741,824 bytes .* --max_windows"):
        next(perplexity.beginnings(tmp_path / "text", None))
    assert next(perplexity.beginnings(tmp_path / "text", 100)).startswith(TEXT)


def test_a_script_without_spaces_is_not_read_to_its_end(tmp_path):
    (tmp_path / "text").write_text("Title\n" + "天地玄黄宇宙洪荒。" * 100_000, encoding="utf-8")
    assert 10_000 < len(next(perplexity.beginnings(tmp_path / "text", 512))) < 100_000
