"""transformers as the independent answer, both for what is read and for what is exported."""

import json

import numpy as np
import pytest
from checkpoint_files import edit_json
from recording import recorded
from small_models import COLUMNS, IDS, write_model
from support import REFERENCE, assert_close
from torch_models import random_model, their_logits, their_model

import jaxllama
from convert import convert
from jaxllama.checkpoint.writers import hf_writer

LLAMA3 = {"low_freq_factor": 2.0, "high_freq_factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
OPTIONS = {  # written into config.json as they stand, so that old spellings stay old
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "head_dim": {"head_dim": 24},
    "attention_bias": {"attention_bias": True},
    "mlp_bias": {"mlp_bias": True, "rms_norm_eps": 1e-2},
    "old linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "new linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
    "old llama3": {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
    "new llama3": {"rope_parameters": {"rope_type": "llama3", "factor": 32.0, **LLAMA3}},
    "old yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "new yarn": {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}},
    "yarn gain": {"rope_parameters": YARN | {"attention_factor": 1.5}},
    "yarn mscale": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "olmo": {"model_type": "olmo", "tie_word_embeddings": True},
    "olmo clipped": {"model_type": "olmo", "clip_qkv": 0.5, "attention_bias": True},
}


@recorded("llama_options", OPTIONS)
def theirs(name, scratch):
    return {"logits": their_logits(random_model(scratch, OPTIONS[name]))[COLUMNS]}


def our_logits(folder, mesh="tensor=1"):
    with jaxllama.load(folder, dtype="float32", mesh=mesh) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_same_logits(name, tmp_path):
    # A bias added before the sum over devices would be counted twice.
    mesh = "tensor=2" if "bias" in name else "tensor=1"
    logits = our_logits(write_model(tmp_path, OPTIONS[name]), mesh)
    assert_close(logits[COLUMNS], theirs(name)["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_survives_export(name, tmp_path):
    expected = their_logits(random_model(tmp_path / "in", OPTIONS[name]))
    exported = convert(tmp_path / "in", tmp_path / "out", to="hf", verify=True)
    np.testing.assert_array_equal(their_logits(their_model(exported)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("container", ["safetensors", "bin", "sharded legacy bin"])
def test_each_container_gives_the_same_logits(container, tmp_path):
    import torch

    folder = tmp_path / "in"
    model = random_model(folder, OPTIONS["tied"], max_shard_size="100KB")
    model.config.save_pretrained(folder)
    state = model.state_dict()
    if container != "safetensors":
        (folder / "model.safetensors.index.json").unlink()
    if container == "bin":
        torch.save(state, folder / "pytorch_model.bin")
    elif container == "sharded legacy bin":
        files = {name: f"part{i % 2}.bin" for i, name in enumerate(state)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
        for file in set(files.values()):
            part = {name: state[name] for name in state if files[name] == file}
            torch.save(part, folder / file, _use_new_zipfile_serialization=False)
    assert_close(our_logits(folder), their_logits(model))


@pytest.mark.slow
def test_a_false_claim_of_tying_is_treated_as_transformers_treats_it(tmp_path):
    random_model(tmp_path / "in", {})
    edit_json(tmp_path / "in" / "config.json", tie_word_embeddings=True)
    expected = their_logits(their_model(tmp_path / "in"))
    with pytest.warns(UserWarning, match="marked as tied"):
        assert_close(our_logits(tmp_path / "in"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["meta-llama1", "meta-llama2", "meta-llama31", "olmo-tied", "olmo-clipped"]
)
def test_transformers_gives_the_expected_logits_from_an_export(name, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(hf_writer, "SHARD_BYTES", 250_000)
    exported = convert(convert(REFERENCE / name, tmp_path / "orbax"), tmp_path / "hf", to="hf")
    expected = np.load(REFERENCE / name / "expected.npz")
    got = their_logits(their_model(exported), expected["tokens"].tolist())
    np.testing.assert_allclose(got[expected["positions"]], expected["logits"], atol=1e-4, rtol=0)
    ids = transformers.AutoTokenizer.from_pretrained(exported).encode("the cat sat")
    assert ids == jaxllama.load_tokenizer(REFERENCE / name).encode("the cat sat")
