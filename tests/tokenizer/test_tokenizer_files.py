"""Finding, reading and saving a tokenizer's files."""

import json
import subprocess
import sys

import pytest
import tokenizers
from support import ROOT, TINY
from tokenizer_samples import NOTHING, SMALL, each, write_json, write_small  # noqa: F401

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer import find_tokenizer, load_tokenizer

# ruff: noqa: F811


def test_a_folder_falls_back_on_its_parent(tmp_path, monkeypatch):
    parent = write_small("sentencepiece", tmp_path / "my llama")
    (parent / "7B").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(parent / "7B")
    for path in ("~/my llama/7B/", ".", parent, "../tokenizer.model"):
        assert load_tokenizer(path).vocab_size == 512
    write_small("byte_level", parent / "7B")
    assert find_tokenizer(".") == parent / "7B" / "tokenizer.json"
    assert find_tokenizer(parent / "13B") is None


def test_tokenizer_json_wins_except_in_metas_folders(tmp_path):
    write_small("sentencepiece", write_small("byte_fallback", tmp_path))
    assert find_tokenizer(tmp_path).name == "tokenizer.json"
    write_json(tmp_path, params={})
    assert find_tokenizer(tmp_path).name == "tokenizer.model"


@pytest.mark.parametrize("name", ["7B", "7B/missing"])
def test_a_missing_tokenizer_names_the_fix(name, tmp_path):
    (tmp_path / "7B").mkdir()
    with pytest.raises(TokenizerError, match="--tokenizer_path"):
        load_tokenizer(tmp_path / name)


@pytest.mark.parametrize("kind", SMALL)
def test_the_kind_is_told_by_content(kind, tmp_path):
    expected = load_tokenizer(write_small(kind, tmp_path)).encode("the 🦙")
    assert (
        load_tokenizer(find_tokenizer(tmp_path).rename(tmp_path / "x")).encode("the 🦙") == expected
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["tiktoken", "byte_fallback"])
def test_files_saved_on_windows_open(kind, encoding, tmp_path):
    (write_small(kind, tmp_path) / "chat_template.jinja").write_text("{{ bos_token }}a\nb\n")
    expected = load_tokenizer(tmp_path).encode_chat(NOTHING)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert load_tokenizer(tmp_path).encode_chat(NOTHING) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a SentencePiece"),
        (b"\n\n\n", "damaged"),
        (b'{"model": 1}', "damaged"),
        (b"YQ== 0\nYg== 1\n", "a byte has none"),
    ],
)
def test_other_content_is_refused(content, cause, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(TokenizerError, match=cause):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_level"])
def test_a_file_cut_anywhere_is_refused(kind, tmp_path, capfd):
    file = find_tokenizer(write_small(kind, tmp_path))
    data = file.read_bytes().rstrip()
    for length in [*range(1, len(data), 97), *range(len(data) - 40, len(data))]:
        file.write_bytes(data[:length])
        with pytest.raises(TokenizerError, match="cut short"):
            load_tokenizer(file)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("extra", [0, 3, 10])
@pytest.mark.parametrize("kind", ["llama3", "llama4"])
def test_a_cut_tiktoken_file_is_refused(kind, extra, licensed_data, tmp_path):
    data = (licensed_data / "tokenizers" / kind / "tokenizer.model").read_bytes()
    (tmp_path / "tokenizer.model").write_bytes(data[: data.index(b" 999\n") + 5 + extra])
    with pytest.raises(TokenizerError, match="cut short"):
        load_tokenizer(tmp_path)


def test_training_settings_in_the_file_are_ignored(tmp_path):
    file = write_small("byte_level", tmp_path) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(file))
    expected = backend.encode("the end of the world").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=64)
    backend.model.dropout = 0.9
    backend.save(str(file))
    assert load_tokenizer(file).encode("the end of the world") == expected


def test_every_named_end_token_counts(tmp_path):
    write_small("byte_fallback", tmp_path)
    write_json(tmp_path, generation_config={"eos_token_id": [7, 2, -1]}, config={"eos_token_id": 9})
    assert load_tokenizer(tmp_path).eos_ids == (2, 7, 9)


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_fallback"])
def test_add_bos_token_is_honoured(kind, tmp_path):
    write_json(write_small(kind, tmp_path), tokenizer_config={"add_bos_token": False})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode(""), tokenizer.encode("", bos=True)) == ([], [1])


@pytest.mark.parametrize(
    ("kind", "first"), [("sentencepiece", 512), ("byte_level", 500), ("tiktoken", 521)]
)
def test_added_tokens_are_read_and_saved(kind, first, tmp_path):
    added = {first: {"content": "<end>", "special": True}, first + 1: {"content": "<b>"}}
    config = {"added_tokens_decoder": added, "eos_token": "<end>", "chat_template": "a<end><b>"}
    write_json(write_small(kind, tmp_path / "hf"), tokenizer_config=config)
    load_tokenizer(tmp_path / "hf").save(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, (tmp_path / "hf", tmp_path / "saved")):
        ids = tokenizer.encode_chat(NOTHING)
        assert (ids[1:], tokenizer.decode(ids)) == ([first, first + 1], "a<b>")
        assert (tokenizer.eos_ids[0], tokenizer.vocab_size) == (first, first + 2)


def test_the_older_token_files_are_read(tmp_path):
    write_small("sentencepiece", tmp_path)
    write_json(tmp_path, added_tokens={"<end>": 512}, special_tokens_map={"eos_token": "<end>"})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("<end>"), tokenizer.eos_ids) == ([1, 512], (512,))
    assert tokenizer.decode([512]) == ""


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config": {"eos_token_id": "2"}}, "eos_token_id is '2'"),
        ({"tokenizer_config": {"eos_token": "<nope>"}}, "lacks"),
        ({"tokenizer_config": {"bos_token": 1}}, "malformed"),
        ({"tokenizer_config": {"chat_template": 1}}, "malformed"),
        ({"tokenizer_config": {"add_bos_token": "false"}}, "true or false"),
        ({"tokenizer_config": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": {}}}}, "malformed"),
        ({"tokenizer_config": {"added_tokens_decoder": {"900": {"content": "<x>"}}}}, "id 900"),
        ({"jaxllama_tokenizer": {"format_version": 4}}, "Upgrade jaxllama"),
        ({"jaxllama_tokenizer": {"format_version": 1}}, "damaged"),
        ({"jaxllama_tokenizer": {"eos_ids": [900], "added_tokens": []}}, "another tokenizer"),
    ],
)
def test_bad_settings_are_refused(files, cause, tmp_path):
    write_json(write_small("byte_fallback", tmp_path), **files)
    with pytest.raises(TokenizerError, match=cause):
        load_tokenizer(tmp_path)


def test_a_saved_tokenizer_opens_the_same(each, tmp_path):
    each.tokenizer.save(tmp_path)
    assert json.loads((tmp_path / "jaxllama_tokenizer.json").read_text())["format_version"] == 3
    write_json(tmp_path, config={"format_version": 1, "eos_token_id": 5})
    again, text = load_tokenizer(tmp_path), " a</s><|eot_id|><|im_end|> 🦙"
    assert again.settings == each.tokenizer.settings
    assert again.encode(text, eos=True) == each.tokenizer.encode(text, eos=True)


def test_version_1_of_the_stored_format_opens(tmp_path):
    stored = """{"format_version": 1, "bos_id": 1, "add_bos": false, "eos_ids": [512, 2],
        "chat_format": null, "named_tokens": {"eos_token": "<e>"}, "space_prefix": "never",
        "added_tokens": [{"id": 512, "content": "<e>", "special": true, "lstrip": true,
                          "rstrip": false, "single_word": false, "normalized": false}]}"""
    write_json(write_small("sentencepiece", tmp_path), jaxllama_tokenizer=json.loads(stored))
    (tmp_path / "chat_template.jinja").write_text("he {{ eos_token }}")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode_chat(NOTHING), tokenizer.eos_ids) == ([260, 512], (512, 2))


def test_a_template_added_to_a_saved_folder_is_used(tmp_path):
    load_tokenizer(TINY).save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}the{{ eos_token }}")
    assert load_tokenizer(tmp_path).encode_chat(NOTHING) == [1, 263, 2]


def test_saving_over_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(TokenizerError, match="already holds"):
        load_tokenizer(TINY).save(write_small("byte_level", tmp_path))


def test_only_the_library_in_use_is_imported():
    code = (
        "import sys; from jaxllama.tokenizer import load_tokenizer;"
        "load_tokenizer(sys.argv[1]).encode('a'); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, TINY], cwd=ROOT, text=True)
    libraries = {"sentencepiece", "tiktoken", "tokenizers", "jinja2", "torch", "transformers"}
    assert libraries & set(output.split()) == {"sentencepiece"}


def test_a_tokenizer_shows_its_file_and_its_size(tmp_path):
    tokenizer = load_tokenizer(write_small("sentencepiece", tmp_path))
    assert repr(tokenizer) == f"Tokenizer({str(tmp_path / 'tokenizer.model')!r}, vocab_size=512)"
