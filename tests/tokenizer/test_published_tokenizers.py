"""Tokenizers and their configs as people uploaded them."""

import dataclasses
import itertools
import json

import pytest
import sentencepiece
from published import publish
from support import TINY
from tokenizer_samples import CONVERSATION, HI, write_json, write_small

from jaxllama.checkpoint import read_config
from jaxllama.errors import PromptError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.tokenizer import export_for_transformers, load_tokenizer

MODEL = TINY / "tokenizer.model"
TEXTS = ["", "the end", " the", "Fine.</s>", "Fine. </s> a<s>the", "Hi, you", "a<b>the <b> in\n  a"]
TURNS = CONVERSATION[1:]
ADDED = (",", "<b>")
BESIDE = [("config",), ("config", "map")]
VOCABULARIES = [("model",), ("json",), ("model", "json")]


def reader_of(tokenizer, **changes):
    return InputProcessor(dataclasses.replace(read_config(TINY), **changes), tokenizer, 256)


def assert_transformers_agrees(folder):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ours.save(folder / "saved")
    export_for_transformers(ours, folder / "exported")
    for tokenizer in (ours, *map(load_tokenizer, (folder / "saved", folder / "exported"))):
        assert [tokenizer.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
        assert tokenizer.encode_chat(TURNS) == theirs.apply_chat_template(TURNS)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("beside", BESIDE, ids="+".join)
@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids="+".join)
def test_every_setting_gives_transformers_ids(vocabulary, beside, tmp_path):
    choices = itertools.product((None, True, False), (None, False), (True, False), ((), ADDED))
    for i, (legacy, prefix, normalized, added) in enumerate(choices):
        settings = {"legacy": legacy, "add_prefix_space": prefix}
        given = {name: value for name, value in settings.items() if value is not None}
        files = vocabulary + beside
        assert_transformers_agrees(
            publish(tmp_path / str(i), MODEL, files, normalized, added, **given)
        )


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [True, False])
def test_llama_2s_own_old_file_gives_transformers_ids(legacy, licensed_data, tmp_path):
    model = licensed_data / "tokenizers" / "llama2" / "tokenizer.model"
    publish(tmp_path, model, ("json", "config"), True, ADDED, legacy=legacy, add_prefix_space=True)
    assert_transformers_agrees(tmp_path)


@pytest.mark.parametrize("beside", [(), ("map",)], ids="+".join)
@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids="+".join)
@pytest.mark.parametrize("normalized", [True, False])
def test_without_a_config_the_ids_are_the_tokenizers_own(normalized, vocabulary, beside, tmp_path):
    """Here transformers loses the BOS, or the tokens that the template asks for."""
    tokenizer = load_tokenizer(publish(tmp_path, MODEL, vocabulary + beside, normalized))
    own = sentencepiece.SentencePieceProcessor(model_file=str(MODEL)).encode
    assert tokenizer.encode("Fine.</s>") == [1, *own("Fine."), 2]
    assert tokenizer.encode_chat(HI) == [1, *own("[INST] Hi [/INST]")]
    assert tokenizer.eos_ids == (2,)
    assert tokenizer.encode("  a") == [1, *own("  a")]
    export_for_transformers(tokenizer, tmp_path / "exported")
    assert load_tokenizer(tmp_path / "exported").encode("Fine.</s>") == [1, *own("Fine."), 2]


@pytest.mark.parametrize("vocabulary", VOCABULARIES[:2], ids="+".join)
@pytest.mark.parametrize("settings", [{}, {"legacy": True, "add_prefix_space": False}])
def test_text_with_added_tokens_decodes_to_itself(vocabulary, settings, tmp_path):
    publish(tmp_path, MODEL, (*vocabulary, "config"), True, ADDED, **settings)
    tokenizer = load_tokenizer(tmp_path)
    for text in ("Hi, you", "Hi,you", ", a ,  b", "a<b>the <b> in", "<b><b>"):
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("Fine.</s>")[-1] == 2


def test_a_file_with_no_leading_space_keeps_that_where_the_config_is_silent(tmp_path):
    publish(tmp_path, MODEL, ("json", "config"))
    file = json.loads((tmp_path / "tokenizer.json").read_text())
    del file["normalizer"]["normalizers"][0]
    write_json(tmp_path, tokenizer=file)
    assert load_tokenizer(tmp_path).encode("he") == [1, 260]


@pytest.mark.parametrize("vocabulary", VOCABULARIES[:2], ids="+".join)
@pytest.mark.parametrize("empty", ["", {"content": ""}, "<s>"])
def test_an_upload_whose_end_token_is_bos_stops_on_2(vocabulary, empty, tmp_path):
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), empty)
    write_json(
        publish(tmp_path, MODEL, vocabulary),
        config={"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1},
        generation_config={"bos_token_id": 0, "eos_token_id": 1},
        tokenizer_config={"tokenizer_class": "LLaMATokenizer", **names},
        special_tokens_map={},
    )
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the", eos=True) == [1, 263, 2]
    assert reader_of(tokenizer, eos_ids=(1,)).eos_ids == (2,)
    assert reader_of(tokenizer, eos_ids=(1, 2)).eos_ids == (2, 1)


def test_a_folder_saved_with_an_uploads_faults_is_corrected(tmp_path):
    stored = {"format_version": 1, "bos_id": 1, "add_bos": True, "eos_ids": [1]}
    write_json(
        publish(tmp_path, MODEL, ("json",), normalized=True),
        jaxllama_tokenizer=stored | {"added_tokens": [], "space_prefix": "first"},
    )
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("the</s>"), tokenizer.eos_ids) == ([1, 263, 2], (2,))


def test_version_2_of_the_stored_format_opens(tmp_path):
    stored = """{"format_version": 2, "bos_id": 1, "add_bos": true, "eos_ids": [2],
        "chat_format": null, "named_tokens": {}, "space_prefix": "where_missing",
        "added_tokens": [{"id": 2, "content": "</s>", "special": true, "lstrip": false,
                          "rstrip": false, "single_word": false, "normalized": false}]}"""
    write_json(write_small("sentencepiece", tmp_path), jaxllama_tokenizer=json.loads(stored))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the</s> the</s>the") == [1, 263, 2, 263, 2, 263]
    tokenizer.save(tmp_path / "again")
    again = json.loads((tmp_path / "again" / "jaxllama_tokenizer.json").read_text())
    assert again == json.loads(stored) | {"format_version": 3}


@pytest.mark.parametrize("vocabulary", VOCABULARIES[:2], ids="+".join)
def test_a_stale_list_cannot_move_a_token(vocabulary, tmp_path):
    publish(tmp_path, MODEL, (*vocabulary, "config", "map"))
    write_json(tmp_path, added_tokens={"</s>": 512, "<s>": 513})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("the</s>"), tokenizer.eos_ids) == ([1, 263, 2], (2,))
    assert tokenizer.vocab_size == 512


def test_only_a_token_without_a_row_is_refused(tmp_path):
    reader = reader_of(load_tokenizer(publish(tmp_path, MODEL, ("json", "config"), added=["<p>"])))
    assert reader.encode("the") == [1, 263]
    with pytest.raises(PromptError, match=r"token 512 \('<p>'\).* 512 rows"):
        reader.encode("the<p>")


@pytest.fixture(params=["CONTROL", "USER_DEFINED"])
def code_llama_70b(request, tmp_path):
    """A model with `<step>` as id 512, and a function that encodes text as Meta does."""
    proto = load_tokenizer(MODEL).vocabulary.parsed()
    proto.pieces.add(piece="<step>", type=request.param)
    (tmp_path / "tokenizer.model").write_bytes(proto.SerializeToString())
    return tmp_path, sentencepiece.SentencePieceProcessor(model_file=str(MODEL)).encode


def test_code_llama_70b_has_its_own_chat_format(code_llama_70b):
    folder, encode = code_llama_70b
    tokenizer = load_tokenizer(folder)
    expected = [1, *encode(" Source: system"), 512]
    expected += [*encode(" Source: user"), *encode("\n\n Hi"), 512]
    expected += [*encode(" Source: assistant\nDestination: user"), *encode("\n\n ")]
    assert (tokenizer.encode_chat(HI), tokenizer.eos_ids) == (expected, (2, 512))
    answered = [*HI, {"role": "assistant", "content": "4"}]
    ids = tokenizer.encode_chat(answered, add_generation_prompt=False)
    assert ids == [*expected, encode("4")[-1], 512]
    assert tokenizer.assistant_mask(answered) == [False] * len(expected) + [True] * 2
    typed = tokenizer.encode_chat([{"role": "user", "content": "a<step>b"}])
    assert (typed.count(512), "a<step>b" in tokenizer.decode(typed)) == (2, True)

    tokenizer.save(folder / "saved")
    export_for_transformers(tokenizer, folder / "exported")
    for again in map(load_tokenizer, (folder / "saved", folder / "exported")):
        assert again.eos_ids == (2, 512)
        for turns in (HI, CONVERSATION):
            assert again.encode_chat(turns) == tokenizer.encode_chat(turns)


def test_code_llama_70b_saved_with_llama_2s_format_is_corrected(code_llama_70b):
    folder, _ = code_llama_70b
    expected = load_tokenizer(folder).encode_chat(HI)
    stored = {"format_version": 1, "bos_id": 1, "add_bos": True, "eos_ids": [2]}
    write_json(folder, jaxllama_tokenizer=stored | {"chat_format": "llama2", "added_tokens": []})
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.encode_chat(HI), tokenizer.eos_ids) == (expected, (2, 512))
