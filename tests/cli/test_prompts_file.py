"""However a file of prompts was saved, it gives the same prompts."""

import io
import json
import os
import threading
import types

import pytest

import jaxllama
from jaxllama.cli.prompts_file import read_piped, read_prompts
from jaxllama.utils.checks import NOT_OFFERED, OTHER_NAMES
from jaxllama.utils.files import decode_text

PROMPTS = ["naïve 🦙", "  indented, with a\u2028separator", "last"]


@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("between", "end"), [("\n", ""), ("\r\n", "\r\n"), ("\n \n\n", "\n\n")])
def test_encodings_and_line_ends(tmp_path, suffix, encoding, between, end):
    lines = [
        p if suffix == ".txt" else json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS
    ]
    path = tmp_path / f"prompts{suffix}"
    path.write_bytes((between.join(lines) + end).encode(encoding))
    assert [entry.prompt for entry in read_prompts(path)] == [{"prompt": p} for p in PROMPTS]


def test_ordinary_keys_are_kept_as_meta(tmp_path):
    meta = dict.fromkeys(
        ["id", "step", "topic", "speed", "length", "answer", "tool", "n_tokens", ""], 1
    )
    (path := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", "seed": 1, **meta}))
    (entry,) = read_prompts(path)
    assert (entry.prompt, entry.meta) == ({"prompt": "a", "seed": 1}, meta)


@pytest.mark.parametrize(
    ("key", "option"),
    [
        ("choice1", "choices"),
        ("choice_a", "choices"),
        ("new_tokens", "min_gen_len"),
        ("templates", "template_args"),
        ("regexp", "regex"),
    ],
)
def test_a_key_that_may_be_data_or_a_misspelling_is_kept_with_a_warning(tmp_path, key, option):
    (path := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", key: "x"}))
    with pytest.warns(UserWarning, match=f"'{key}' is passed on under meta.*write {option}"):
        (entry,) = read_prompts(path)
    assert (entry.prompt, entry.meta) == ({"prompt": "a"}, {key: "x"})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.txt", b"\n \n", "no prompt"),
        ("in.txt", b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("in.xlsx", b"a\n", "must be .txt"),
        ("in.jsonl", b'{"prompt": "a", "topP": 1}', "Use top_p"),
        ("in.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' is given twice"),
    ],
)
def test_refusals(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(jaxllama.Error, match=message):
        read_prompts(tmp_path / name)


def entry_of(tmp_path, **line):
    (path := tmp_path / "in.jsonl").write_text(json.dumps(line))
    (entry,) = read_prompts(path)
    return entry


def test_null_is_absent_as_table_exports_write_it(tmp_path):
    nulls = dict.fromkeys(["temperature", "seed", "ignore_eos", "top_k", "use_cache", "messages"])
    entry = entry_of(tmp_path, prompt="a", max_tokens=None, tools=[], **nulls)
    assert (entry.prompt, entry.meta) == ({"prompt": "a"}, {"max_tokens": None, "tools": []})
    turns = [{"role": "user", "content": "a"}]
    assert entry_of(tmp_path, prompt=None, messages=turns).prompt == {"messages": turns}


def test_a_null_cancels_no_flag_and_none_does(tmp_path):
    nulls = dict.fromkeys(["max_gen_len", "max_length", "stop", "stop_token_ids"])
    assert entry_of(tmp_path, prompt="a", **nulls).prompt == {"prompt": "a", "max_gen_len": None}
    assert read_prompts(tmp_path / "in.jsonl", has_limit=True)[0].prompt == {"prompt": "a"}
    (tmp_path / "in.csv").write_text("prompt,max_gen_len\na,NULL\nb,none\n")
    prompts = [entry.prompt for entry in read_prompts(tmp_path / "in.csv", has_limit=True)]
    assert prompts == [{"prompt": "a"}, {"prompt": "b", "max_gen_len": None}]


def test_a_table_gives_the_prompts_of_its_json_lines_twin(tmp_path):
    (tmp_path / "in.csv").write_text("id;Prompt;system;temperature\n1;7;;0,5\n2;b;Be brief;\n")
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "b"}]
    assert [(entry.prompt, entry.meta) for entry in read_prompts(tmp_path / "in.csv")] == [
        ({"prompt": "7", "temperature": 0.5}, {"id": "1"}),
        ({"messages": turns}, {"id": "2"}),
    ]


def test_a_whole_number_is_an_integer(tmp_path):
    line = {"prompt": [1.0, 5], "max_gen_len": 20.0, "seed": 3.0, "stop_token_ids": [2.0]}
    assert json.dumps(entry_of(tmp_path, **line).prompt) == json.dumps(line).replace(".0", "")
    # These stay as they are, for the check of options to refuse.
    line = {"prompt": "a", "top_k": 2.5, "seed": 1e17}
    assert json.dumps(entry_of(tmp_path, **line).prompt) == json.dumps(line)


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        *((name, f"Use {ours}") for name, ours in OTHER_NAMES.items()),
        *((name, "Remove it") for name in NOT_OFFERED),
        ("numBeams", "Remove it"),
        ("logitBias", "Use logit_bias"),
        ("sytem", "Use system"),
        ("sede", "Use seed"),
        ("sotp", "Use stop"),
        ("tpo_k", "Use top_k"),
        ("regxe", "Use regex"),
        ("grammer", "Use grammar"),
        ("json_shema", "Use json_schema"),
        ("logit_bais", "Use logit_bias"),
    ],
)
def test_another_librarys_option_is_refused_by_name(tmp_path, key, fix):
    with pytest.raises(jaxllama.Error, match=f"line 1: '{key}' .*{fix}"):
        entry_of(tmp_path, prompt="a", **{key: 1})


def test_standard_input_that_never_ends_is_refused(monkeypatch):
    class Endless(io.RawIOBase):
        def read(self, size):
            return b"a" * size

    monkeypatch.setattr("sys.stdin", types.SimpleNamespace(buffer=Endless()))
    with pytest.raises(jaxllama.Error, match=r"Standard input .* limit of 64 MiB"):
        read_piped()


SCRIPTS = [
    "Привет, как дела\n",
    "一上海的天气很好\n今天下雨\n",
    "你好\n",
    "ชอบ\nชอบ\n",
    "“Hello” she said\n",
]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a\n", "word", *SCRIPTS])
def test_utf_16_in_any_script_reads_after_its_mark(text, encoding):
    assert decode_text(f"\ufeff{text}".encode(encoding), "") == text


@pytest.mark.parametrize(
    "data",
    [
        *(
            text.encode(encoding)
            for text in ("一", "word", "a\n", *SCRIPTS)
            for encoding in ("utf-16-le", "utf-16-be", "utf-32")
        ),
        "\0Héllo\nOnce upon a time\n".encode(),
        b"Hello\0\nOnce upon a time\n",
        "café\n".encode("cp1252"),
    ],
)
def test_text_in_another_encoding_is_refused_and_not_misread(data, tmp_path):
    (tmp_path / "in.txt").write_bytes(data)
    message = r"line \d: not UTF-8 text.*UTF-16 with.* a byte-order mark.*Save it as UTF-8"
    with pytest.raises(jaxllama.Error, match=message):
        decode_text(data, "")
    with pytest.raises(jaxllama.Error, match=message):
        read_prompts(tmp_path / "in.txt")


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "in.txt")
    threading.Thread(target=path.write_text, args=["a\n\nb\n"], daemon=True).start()
    assert [entry.place for entry in read_prompts(path)] == [f"{path}, line {n}" for n in (1, 3)]
