"""Inference with an adapter, against weights merged in NumPy."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from adapter_files import (
    DATA,
    IDS,
    PATHS,
    TIED,
    dequantized,
    merged_logits,
    read_tensors,
    write_peft,
)
from support import REFERENCE, TINY, assert_close, load, log_softmax, slow

import jaxllama
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import whole
from jaxllama.lora.adapter import merge
from jaxllama.lora.peft_format import read_adapter

GREEDY = {"temperature": 0, "max_gen_len": 6, "ignore_eos": True}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_decodes(done, products, scale=lambda _: 2):
    logits = merged_logits(products, scale, ids=IDS + done.tokens)[len(IDS) - 1 : -1]
    assert done.tokens == logits.argmax(-1).tolist()
    assert_close(done.logprobs, log_softmax(logits).max(-1))


# With 3 shards, one holds only padding for the heads. With 4, each KV head has two copies.
@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tensor=1", "tensor=3", "stage=2,tensor=4"])
def test_patterns_gaps_and_saved_modules_hold_on_any_mesh_and_survive_saving(tmp_path, mesh):
    ranks = dict.fromkeys(PATHS, 4) | {"blocks.1.attention.k": 2, "blocks.0.mlp.up": 6}
    del ranks["blocks.0.attention.v"]
    norm = np.linspace(0.5, 1.5, 64, dtype="f4")
    products = write_peft(
        tmp_path / "in",
        ranks=ranks,
        extra={"base_model.model.model.layers.1.input_layernorm.weight": norm},
        rank_pattern={r"1\.self_attn\.k_proj": 2, "^model.layers.0.mlp.up_proj": 6, "p_proj": 9},
        alpha_pattern={"layers.1.*": 3, "down_proj": 20},
    )

    def scale(module):
        return (3 if "1" in module else 20 if "down" in module else 8) / ranks[module]

    expected = merged_logits(products, scale, replaced={"blocks.1.attention_norm.weight": norm})
    llm = load(mesh=mesh, adapter=tmp_path / "in")
    assert_close(llm.logits(IDS), expected)

    llm.save_adapter(tmp_path / "out")
    np.testing.assert_equal(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "in"))
    llm.set_adapter(tmp_path / "out")
    assert_close(llm.logits(IDS), expected)


def test_any_block_of_a_merged_matrix_can_be_read(tmp_path):
    products, base = write_peft(tmp_path, ranks={"unembed": 4}), open_checkpoint(TINY)
    merged = merge(base, read_adapter(tmp_path, base.config), np.dtype("float32"))
    expected = whole(base.tensors["unembed.weight"]).astype("f8") + 2 * products["unembed"]
    block = np.s_[70:201, 5:40]
    assert_close(merged.tensors["unembed.weight"][block], expected[block], 1e-6)


def test_factors_are_split_like_their_matrices(tmp_path):
    write_peft(tmp_path)
    attention = load(mesh="tensor=2", adapter=tmp_path).model.blocks[0].attention
    factors = (
        attention.q.lora.a,
        attention.q.lora.b,
        attention.out.lora.a,
        attention.out.lora.b,
    )
    shapes = [factor[...].addressable_shards[0].data.shape for factor in factors]
    assert shapes == [(4, 64), (32, 4), (4, 32), (64, 4)]


def test_rslora_with_rank_16_and_alpha_32_scales_by_8(llm, tmp_path):
    ranks = {"blocks.0.attention.q": 16}
    products = write_peft(tmp_path, ranks=ranks, r=16, lora_alpha=32, use_rslora=True)
    llm.set_adapter(tmp_path)
    assert_close(llm.logits(IDS), merged_logits(products, lambda _: 8))


@pytest.mark.parametrize("side", ["embed", "unembed"])
def test_an_adapter_changes_one_side_of_a_tied_model(tmp_path, side):
    products = write_peft(tmp_path, TIED, {side: 4})
    logits = load(TIED, adapter=tmp_path).logits(IDS)
    assert_close(logits, merged_logits(products, lambda _: 2, TIED))


@pytest.mark.slow
def test_swapping_compiles_nothing_and_reuses_no_prefix(llm, tmp_path):
    plain = llm.generate(IDS, **GREEDY)
    first = write_peft(tmp_path / "first")
    second = write_peft(tmp_path / "second", seed=1, lora_alpha=12, lora_dropout=0.5)
    llm.set_adapter(tmp_path / "first")
    assert llm.generate(IDS, **GREEDY).timing.cached_tokens == 0
    assert llm.generate(IDS, **GREEDY).timing.cached_tokens > 0
    open_stream = llm.stream(IDS, **GREEDY)
    next(open_stream)

    llm.set_adapter(tmp_path / "second")
    swapped = llm.generate(IDS, **GREEDY)

    assert (swapped.timing.cached_tokens, swapped.timing.compile_s) == (0, 0)
    assert_decodes(swapped, second, lambda _: 3)
    assert_decodes(list(open_stream)[-1].completion, first)
    llm.set_adapter(None)
    again = llm.generate(IDS, **GREEDY)
    assert (again.logprobs, again.timing.cached_tokens, again.timing.compile_s) == (
        plain.logprobs,
        0,
        0,
    )


@pytest.mark.parametrize("quantize", [slow("int8"), "int4"])
def test_a_quantised_base_takes_an_adapter(tmp_path, quantize):
    products = write_peft(tmp_path)
    llm = load(quantize=quantize, adapter=tmp_path)
    rounded = dequantized(TINY, quantize)
    assert_close(llm.logits(IDS), merged_logits(products, lambda _: 2, replaced=rounded))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"lora_bias": True}, "lora_bias"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"some_later_feature": {"on": 1}}, "some_later_feature"),
        ({"rank_pattern": {"(": 2}}, "broken regular expression"),
        ({"lora_alpha": "8"}, "lora_alpha must be"),
        ({"lora_dropout": 1}, "lora_dropout must be"),
        ({"r": 8}, r"is \(4, 512\), where .* need \(8, 512\)"),
        (
            {"base": REFERENCE / "meta-llama1", "base_model_name_or_path": "a/b"},
            "another base.*a/b",
        ),
        ({"extra": {Q.replace("0", "2") + ".lora_A.weight": np.ones(1)}}, "no place for.*layers.2"),
        ({"extra": {f"{Q}.lora_magnitude_vector": np.ones(64)}}, "lora_magnitude_vector"),
        ({"ranks": {"blocks.0.attention.q": 4}, "target_modules": ["q_proj"]}, "lacks.*layers.1"),
        ({"ranks": {}, "extra": {f"{Q}.weight": np.full((64, 64), np.nan)}}, "finite"),
        ({"ranks": {}}, "holds no tensor"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_the_old_adapter_stays(
    llm, tmp_path, settings, message
):
    llm.add_adapter(rank=2, targets="q")
    before = llm.model.lora_weights()
    write_peft(tmp_path, **settings)
    with pytest.raises(jaxllama.Error, match=message):
        llm.set_adapter(tmp_path)
    assert llm.model.lora_weights() == before


def test_missing_and_damaged_files_are_named(llm, tmp_path):
    with pytest.raises(jaxllama.Error, match=r"no adapter_config\.json"):
        load(adapter=tmp_path)
    write_peft(tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(jaxllama.Error, match=weights.name):
        llm.set_adapter(tmp_path)
    weights.unlink()
    with pytest.raises(jaxllama.Error, match="has no adapter_model"):
        llm.set_adapter(tmp_path)


def test_our_adapter_knows_its_base_from_another_of_the_same_shape(llm, tmp_path):
    llm.add_adapter(rank=2)
    llm.save_adapter(tmp_path)
    load(quantize="int8", adapter=tmp_path)
    with pytest.raises(jaxllama.Error, match="another base: its shapes fit"):
        load(REFERENCE / "meta-llama31", adapter=tmp_path)


def test_saving_and_adding_lose_nothing(llm, tmp_path):
    with pytest.raises(jaxllama.Error, match="no adapter to save"):
        llm.save_adapter(tmp_path)
    llm.add_adapter(rank=3, alpha=10, targets=["v_proj", "mlp"], dropout=0.1)
    with pytest.raises(jaxllama.Error, match="already has an adapter"):
        llm.add_adapter(rank=3)
    write_peft(tmp_path)
    with pytest.raises(jaxllama.Error, match="overwrite=True"):
        llm.save_adapter(tmp_path)
    with pytest.raises(jaxllama.Error, match="Cannot write"):
        llm.save_adapter(tmp_path / "adapter_config.json" / "inside")
    assert len(read_tensors(tmp_path)) == 2 * len(PATHS)
    llm.save_adapter(tmp_path, overwrite=True)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (3, 10, 0.1)
    assert sorted(config["target_modules"]) == ["down_proj", "gate_proj", "up_proj", "v_proj"]
    assert len(list(tmp_path.iterdir())) == 3


def test_a_version_1_adapter_loads_and_a_newer_one_is_refused(llm, tmp_path):
    folder = DATA / "adapter-v1"
    tensors = read_tensors(folder)
    products = {
        module: tensors[f"{key}_B.weight"] @ tensors[f"{key}_A.weight"]
        for module in ("blocks.0.attention.v", "blocks.1.attention.v")
        for key in [f"base_model.model.{PATHS[module]}.lora"]
    }
    llm.set_adapter(folder)
    assert_close(llm.logits(IDS), merged_logits(products, lambda _: 2))

    write_peft(tmp_path)
    notes = {"jaxllama": json.dumps({"format_version": 2})}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors", notes)
    with pytest.raises(jaxllama.Error, match=r"format_version 2.*Upgrade"):
        llm.set_adapter(tmp_path)


@pytest.mark.slow
def test_inference_imports_nothing_for_training():
    code = f"""
import sys, jaxllama
jaxllama.load({str(TINY)!r}, mesh="tensor=1", adapter={str(DATA / "adapter-v1")!r})
assert not {{"orbax.checkpoint", "torch", "jaxllama.training.step"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
