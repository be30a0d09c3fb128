"""However a file of prompts was saved, it gives the same prompts."""

import json

import pytest

import jaxllama
from jaxllama.cli.prompts_file import read_prompts
from jaxllama.files import decode_text

PROMPTS = ["naïve 🦙", "  indented, with a\u2028separator", "last"]


@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("between", "end"), [("\n", ""), ("\r\n", "\r\n"), ("\n \n\n", "\n\n")])
def test_encodings_and_line_ends(tmp_path, suffix, encoding, between, end):
    lines = [
        p if suffix == ".txt" else json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS
    ]
    path = tmp_path / f"prompts{suffix}"
    path.write_bytes((between.join(lines) + end).encode(encoding))
    assert [entry.prompt for entry in read_prompts(path)] == [{"prompt": p} for p in PROMPTS]


def test_ordinary_keys_are_kept_as_meta(tmp_path):
    meta = dict.fromkeys(["id", "step", "topic", "speed", "length", "answer", ""], 1)
    (path := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", "seed": 1, **meta}))
    (entry,) = read_prompts(path)
    assert (entry.prompt, entry.meta) == ({"prompt": "a", "seed": 1}, meta)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.txt", b"\n \n", "no prompt"),
        ("in.txt", b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("in.csv", b"a\n", "must be .txt"),
        ("in.jsonl", b'{"prompt": "a", "topP": 1}', "Use top_p"),
        ("in.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' is given twice"),
    ],
)
def test_refusals(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(jaxllama.Error, match=message):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("first", ["Hell\0", "Hello\0", "\0Héllo"])
def test_a_stray_zero_does_not_make_a_file_utf_16(first):
    text = f"{first}\nOnce upon a time\n"
    assert decode_text(text.encode(), "") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a\n", "Привет, как дела\n", "一上海的天气很好\n今天下雨\n"])
def test_utf_16_without_a_mark_in_any_script(text, encoding):
    assert decode_text(text.encode(encoding), "") == text
