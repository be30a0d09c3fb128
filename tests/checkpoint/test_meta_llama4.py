"""Llama 4 in Meta's format. tests/model/test_reference_logits.py has Meta's own logits."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from checkpoint_files import (
    arrays,
    assert_same_bits,
    copy_of,
    edit_json,
    write_llama4,
    write_pth,
)
from expert_models import NARROW, numpy_logits, random_tensors
from support import REFERENCE, assert_close, load, random_ids

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint, read_config
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.readers.pth import read_pth
from jaxllama.config import Layer, MoE, QueryScaling, RopeScaling

PARAMS = json.loads((REFERENCE / "meta-llama4" / "params.json").read_text())
SCOUT = {
    "dim": 5120,
    "n_layers": 48,
    "n_heads": 40,
    "n_kv_heads": 8,
    "vocab_size": 202048,
    "multiple_of": 2048,
    "ffn_dim_multiplier": 1.2,
    "ffn_exp": 4.0,
    "norm_eps": 1e-05,
    "attention_chunk_size": 8192,
    "rope_theta": 500000.0,
    "use_scaled_rope": True,
    "nope_layer_interval": 4,
    "use_qk_norm": True,
    "attn_temperature_tuning": True,
    "vision_args": {"dim": 1408, "n_layers": 34, "image_size": {"height": 336, "width": 336}},
    "moe_args": {"num_experts": 16, "capacity_factor": 1.0, "auto_scale_F": True, "top_k": 1},
    "quantization_args": None,
    "lora_args": None,
}
MAVERICK = SCOUT | {
    "use_scaled_rope": False,
    "use_qk_norm": False,
    "moe_args": SCOUT["moe_args"] | {"num_experts": 128, "interleave_moe_layer_step": 2},
}
# Like Maverick, with dense layers, but with two experts for each token.
SMALL_PARAMS = PARAMS | {
    "n_layers": 3,
    "nope_layer_interval": 2,
    "use_scaled_rope": False,
    "use_qk_norm": False,
    "max_seq_len": 256,
    "moe_args": {"num_experts": 3, "top_k": 2, "interleave_moe_layer_step": 2},
}
SMALL = dataclasses.replace(
    NARROW,
    family="llama4_text",
    n_layers=3,
    ffn_dim=208,
    rope_theta=2e5,
    layer_pattern=(Layer(window=16), Layer(rope="none")),
    chunked_attention=True,
    query_scaling=QueryScaling(factor=0.1, interval=8),
    moe=MoE(
        n_experts=3,
        top_k=2,
        ffn_dim=112,
        routing="sigmoid",
        shared_ffn_dim=112,
        dense_layers=(0, 2),
    ),
)
EXPERTS = "layers.2.feed_forward.experts"


def config_of(params, folder):
    (folder / "params.json").write_text(json.dumps(params))
    return read_config(folder)


def edit_shard(path, change):
    write_pth(path, change(read_pth(path)))


@pytest.mark.parametrize(("params", "name"), [(SCOUT, "scout"), (MAVERICK, "maverick")])
def test_a_releases_params_json_gives_its_preset(params, name, tmp_path):
    assert config_of(params, tmp_path) == PRESETS[f"llama4-{name}"]


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"attn_temperature_tuning": None}, {"query_scaling": None}),
        ({"attn_scale": 0.3}, {"query_scaling": QueryScaling(factor=0.3)}),
        ({"nope_layer_interval": None}, {"layer_pattern": (Layer(window=8192),)}),
        (
            {"attention_chunk_size": None, "nope_layer_interval": 2},
            {"layer_pattern": (Layer(), Layer(rope="none")), "chunked_attention": False},
        ),
        (
            {"rope_scaling_factor": 8, "rope_high_freq_factor": 4},
            {"rope_scaling": RopeScaling(kind="llama3", factor=8)},
        ),
        ({"moe_args": None}, {"moe": None}),
        ({"max_seq_len": 2**18}, {"context_length": 2**18}),
        ({"rope_theta": None, "head_dim": 128}, {}),
        ({"moe_args": {"num_experts": 16, "use_shared_expert": True}}, {}),
    ],
)
def test_each_key_is_honoured_with_metas_default(keys, fields, tmp_path):
    expected = dataclasses.replace(PRESETS["llama4-scout"], **fields)
    assert config_of(SCOUT | keys, tmp_path) == expected


@pytest.mark.parametrize(
    ("ffn_exp", "keys", "width"),
    [
        (4, {}, 8191),
        (2, {}, 4095),
        (4, {"capacity_factor": 2}, 5461),
        (4, {"auto_scale_F": 0}, 16383),
    ],
)
def test_an_experts_width_is_truncated_as_metas_code_does(ffn_exp, keys, width, tmp_path):
    changes = {"multiple_of": 1, "ffn_exp": ffn_exp, "moe_args": SCOUT["moe_args"] | keys}
    config = config_of(SCOUT | changes, tmp_path)
    assert (config.moe.ffn_dim, config.moe.shared_ffn_dim, config.ffn_dim) == (width, width, 16383)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization_args": {"group_size": 32}}, "quantization_args: not supported"),
        ({"lora_args": {"rank": 4, "scale": 1}}, "lora_args: not supported"),
        ({"head_dim": 64}, "head_dim is 64"),
        ({"floor_scale": 8.5}, "floor_scale must be"),
        ({"ffn_exp": None}, "ffn_exp is missing"),
        ({"moe_args": 16}, "moe_args must be an object"),
        ({"moe_args": {}}, "num_experts is missing"),
        ({"moe_args": {"num_experts": 4, "top_k": 5}}, "experts for each token"),
        ({"moe_args": {"num_experts": 4, "score": "softmax"}}, "moe_args.score: not supported"),
        ({"moe_args": {"num_experts": 4, "use_token_choice": False}}, "use_token_choice is false"),
        # Llama 3 scales RoPE otherwise, so one key of Llama 4's must not bring its defaults.
        ({"moe_args": None, "ffn_exp": None}, "attention_chunk_size, .*: not supported"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(jaxllama.Error, match=rf"params\.json: .*{message}"):
        config_of(SCOUT | keys, tmp_path)


@pytest.mark.parametrize("n_shards", [1, 2])
def test_dense_and_sparse_layers_give_the_models_tensors(n_shards, tmp_path):
    tensors, rng = random_tensors(SMALL), np.random.default_rng(0)
    checkpoint = open_checkpoint(write_llama4(tmp_path / "m", SMALL_PARAMS, tensors, n_shards))
    assert checkpoint.config == SMALL
    assert_same_bits(arrays(checkpoint), tensors)
    for name, array in tensors.items():
        for _ in range(10):
            index = tuple(slice(*sorted(rng.integers(n + 3, size=2).tolist())) for n in array.shape)
            assert_same_bits({name: checkpoint.tensors[name][index]}, {name: array[index]})


@pytest.mark.slow
def test_dense_and_sparse_layers_give_numpys_logits(tmp_path):
    tensors, ids = random_tensors(SMALL), random_ids(40)
    folder = write_llama4(tmp_path / "m", SMALL_PARAMS, tensors)
    with load(folder, mesh="stage=2,tensor=3") as llm:
        assert_close(llm.logits(ids), numpy_logits(SMALL, tensors, ids))


def test_a_block_may_have_the_older_names(tmp_path):
    def unfused(shard):
        q, k, v = np.split(shard.pop("layers.0.attention.wqkv.weight"), [32, 48])
        gate, up = np.split(shard.pop("layers.0.feed_forward.mlp.fc1_weight"), 2)
        older = {"attention.wq": q, "attention.wk": k, "attention.wv": v}
        older |= {"feed_forward.w1": gate, "feed_forward.w3": up}
        older["ffn_norm"] = shard.pop("layers.0.feed_forward.mlp.layer_norm_weight")
        return shard | {f"layers.0.{name}.weight": x for name, x in older.items()}

    folder = write_llama4(tmp_path / "m", SMALL_PARAMS, tensors := random_tensors(SMALL))
    for path in folder.glob("*.pth"):
        edit_shard(path, unfused)
    assert_same_bits(arrays(open_checkpoint(folder)), tensors)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERTS}.moe_w_in_eD_F", lambda x: x[:-64], "has 3 experts in {}, but num_experts"),
        (f"{EXPERTS}.moe_w_out_eF_D", lambda x: x[:-56], "has 3 experts in {}, but num_experts"),
        (f"{EXPERTS}.moe_w_out_eF_D", lambda x: x[:-4], r"has {} with shape \(220, 64\)"),
        (f"{EXPERTS}.moe_w_swiglu_eD_F", lambda x: None, "is missing the tensor {}"),
        (f"{EXPERTS}.moe_w_in_eD_F_scale", lambda x: np.ones(4, "f4"), "has the tensor {}"),
        ("layers.2.feed_forward.router_DE", lambda x: -x, "are shards of two .* on {}"),
    ],
)
def test_a_missing_expert_or_a_wrong_tensor_is_named(name, change, message, tmp_path):
    def changed(shard):
        return {k: x for k, x in (shard | {name: change(shard.get(name))}).items() if x is not None}

    edit_shard(path := copy_of("meta-llama4", tmp_path) / "consolidated.01.pth", changed)
    with pytest.raises(jaxllama.Error, match=f"01.pth {message.format(name)}"):
        open_checkpoint(path.parent)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_experts": 8}, "has 4 experts in .*router_DE, but num_experts in params.json is 8"),
        ({"interleave_moe_layer_step": 2}, r"missing the tensor layers\.0.*fc1_weight"),
        ({"capacity_factor": 3}, r"moe_w_in_eD_F with shape \(256, 56\)"),
    ],
)
def test_a_params_json_that_disagrees_with_the_shards_is_refused(keys, message, tmp_path):
    folder = copy_of("meta-llama4", tmp_path)
    edit_json(folder / "params.json", moe_args=PARAMS["moe_args"] | keys)
    with pytest.raises(jaxllama.Error, match=message):
        open_checkpoint(folder)


@pytest.mark.slow
def test_the_real_tokenizer_beside_the_shards_goes_with_an_export(licensed_data, tmp_path):
    params = SMALL_PARAMS | {"dim": 8, "n_heads": 2, "vocab_size": 202048}
    folder = write_llama4(tmp_path / "m", params, random_tensors(config_of(params, tmp_path)))
    (folder / "tokenizer.json").unlink()
    shutil.copy(licensed_data / "tokenizers" / "llama4" / "tokenizer.model", folder)
    exported = convert(folder, tmp_path / "hf", to="hf", dtype="bfloat16", verify=True)
    config = json.loads((exported / "config.json").read_text())
    assert (config["model_type"], config["bos_token_id"]) == ("llama4_text", 200000)
    assert sorted(config["eos_token_id"]) == [200001, 200007, 200008]
