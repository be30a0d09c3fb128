"""Checkpoints whose files disagree in the ways that published ones do."""

import json

import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import copy_of, edit_json, random_meta_weights, write_meta
from quantization.quantized_files import random_llama, write_folder
from support import REFERENCE, TINY, assert_close, load

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint
from jaxllama.loading import prepare


def reader_of(source, **settings):
    return prepare(source, mesh="tensor=1", **settings).input_processor


def with_added_tokens(tmp_path, count):
    folder = copy_of(TINY.name, tmp_path)
    tokens = {f"<pad{i}>": 512 + i for i in range(count)}
    (folder / "added_tokens.json").write_text(json.dumps(tokens))
    return folder


def test_a_last_token_without_a_row_runs_converts_and_exports(tmp_path):
    folder, expected = with_added_tokens(tmp_path, 1), np.load(TINY / "expected.npz")
    logits = load(folder).logits(expected["tokens"].tolist())
    assert_close(logits[expected["positions"]], expected["logits"])

    outputs = [convert(folder, tmp_path / to, to=to, verify=True) for to in ("orbax", "hf")]
    for reader in map(reader_of, (folder, *outputs)):
        assert (reader.tokenizer.vocab_size, reader.n_tokens) == (513, 512)
        assert reader.encode("the cat") == jaxllama.load_tokenizer(TINY).encode("the cat")
        with pytest.raises(jaxllama.Error, match="512"):
            reader.encode("the <pad0>")


def test_a_tokenizer_with_over_a_hundredth_more_tokens_is_another_models(tmp_path):
    reader_of(with_added_tokens(tmp_path / "few", 6))
    with pytest.raises(jaxllama.Error, match="519 tokens, more than the 512 rows"):
        reader_of(with_added_tokens(tmp_path / "many", 7))


@pytest.mark.parametrize("name", ["bos_token", "eos_token"])
def test_a_tokenizer_whose_start_or_end_has_no_row_is_another_models(name, tmp_path):
    folder = with_added_tokens(tmp_path, 1)
    (folder / "tokenizer_config.json").write_text(json.dumps({name: "<pad0>"}))
    with pytest.raises(jaxllama.Error, match=r"token 512, but .* only 512 rows"):
        reader_of(folder)


def test_an_upload_that_names_bos_as_its_end_is_converted_with_the_real_one(tmp_path):
    ids = {"bos_token_id": 0, "eos_token_id": 1}
    config, weights = random_llama(vocab=512, layers=1)
    folder = write_folder(tmp_path / "upload", config | ids, weights)
    (folder / "generation_config.json").write_text(json.dumps(ids))
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "")
    (folder / "tokenizer_config.json").write_text(json.dumps(names))

    for to in ("orbax", "hf"):
        assert reader_of(convert(folder, tmp_path / to, to=to, verify=True)).eos_ids == (2,)
    for name in ("config.json", "generation_config.json"):
        written = json.loads((tmp_path / "hf" / name).read_text())
        assert (written["bos_token_id"], written["eos_token_id"]) == (1, 2)


@pytest.mark.parametrize(
    ("dtype", "shards", "context"),
    [(ml_dtypes.bfloat16, 1, 4096), (np.float16, 1, 2048), (ml_dtypes.bfloat16, 2, 2048)],
)
def test_llama_2_7b_chat_is_told_from_llama_7b_by_its_dtype(dtype, shards, context, tmp_path):
    weights = {name: weight.astype(dtype) for name, weight in random_meta_weights().items()}
    folder = write_meta(tmp_path / "m", weights, shards, norm_eps=1e-6, vocab_size=-1)
    assert open_checkpoint(folder).config.context_length == context


@pytest.mark.slow
def test_a_guessed_context_can_be_raised_and_is_called_a_guess(tmp_path, recwarn):
    folder, ids = copy_of("meta-llama1", tmp_path), [5] * 2049
    with pytest.raises(jaxllama.Error, match="max_seq_len"):
        reader_of(folder).check_length(ids)
    with pytest.warns(UserWarning, match='2048 tokens is a guess.*Add "max_seq_len"'):
        raised = load(folder, max_seq_len=4096)

    edit_json(folder / "params.json", max_seq_len=4096)
    assert reader_of(folder).max_seq_len == 4096
    assert not recwarn
    assert len(raised.generate(ids, max_gen_len=2, ignore_eos=True).tokens) == 2
    with pytest.warns(UserWarning, match="context of 4096 tokens, as its config has it"):
        reader_of(folder, max_seq_len=4097)


@pytest.mark.parametrize(
    ("name", "file", "sizes"),
    [
        ("meta-llama2", "params.json", {"n_layers": 10**9}),
        ("meta-llama2", "params.json", {"ffn_dim_multiplier": 1e30}),
        ("olmo-tied", "config.json", {"n_layers": 10**9}),
        ("olmo-tied", "config.json", {"embedding_size": 10**9}),
    ],
)
@pytest.mark.parametrize("random_weights", [False, True])
def test_an_absurd_size_in_a_config_is_refused(name, file, sizes, random_weights, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / file, **sizes)
    with pytest.raises(jaxllama.Error, match=f"{file}: .* must be an integer from 1 to"):
        reader_of(folder, random_weights=random_weights)


def test_heads_that_are_absurd_only_together_are_refused(tmp_path):
    folder = convert(REFERENCE / "olmo-tied", tmp_path / "hf", to="hf")
    edit_json(folder / "config.json", num_attention_heads=2**16, head_dim=2**16)
    with pytest.raises(jaxllama.Error, match="n_heads x head_dim must be"):
        reader_of(folder, random_weights=True)
