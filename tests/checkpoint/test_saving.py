"""`llm.save`: the folder holds the model as it is, from any mesh, or nothing is written."""

import dataclasses
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from expert_models import MIXED, write_converted
from flax import nnx
from quantization.quantized_files import (
    TOKENS,
    assert_same_values,
    dequantized,
    float64_logits,
    packed_llama,
    random_llama,
    write_folder,
)
from scaling.test_several_processes import environment, finish, free_address
from support import REFERENCE, TINY, assert_close, load, slow
from torch_models import their_logits, their_model
from training.adapter_files import write_peft

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint, stored_formats
from jaxllama.checkpoint.lazy import whole
from jaxllama.checkpoint.quantizer import quantize_checkpoint
from jaxllama.checkpoint.writers import orbax_writer

TIED = REFERENCE / "olmo-tied"
# Three layers in two stages, and two KV heads with six query heads on four shards.
UNEVEN = "stage=2,tensor=4"


def stored(folder):
    return dequantized(open_checkpoint(folder))


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("odd") / "model", *random_llama(42, bias=True))


@pytest.fixture(scope="module")
def tiny():
    return load()


@pytest.mark.slow
@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_edits_and_an_adapter_give_their_logits_here_and_in_transformers(odd, tmp_path, to):
    products, weights = write_peft(tmp_path / "lora", odd), stored(odd)
    llm = load(odd, mesh=UNEVEN, adapter=tmp_path / "lora")
    llm.model.blocks[0].attention.k.weight[...] *= 2  # the first layer of each stage
    llm.model.norm.weight.set_value(np.full(42, 0.5, "f4"))
    llm.save(tmp_path / "out", to)

    for layer in (0, 2):
        weights[f"blocks.{layer}.attention.k.weight"] *= 2
    weights["norm.weight"][:] = 0.5
    for module, product in products.items():
        weights[f"{module}.weight"] += 2 * product
    expected, saved = float64_logits(llm.config, weights), load(tmp_path / "out")
    assert_close(llm.model([TOKENS])[0], expected)
    assert_close(saved.model([TOKENS])[0], expected)
    assert saved.tokenizer.encode("Once upon") == llm.tokenizer.encode("Once upon")
    if to == "hf":
        assert_close(their_logits(their_model(tmp_path / "out"), list(TOKENS)), expected)


@pytest.mark.parametrize(
    ("quantize", "mesh"), [slow("int8", UNEVEN), ("int4", UNEVEN), slow("int4", "tensor=1")]
)
def test_a_quantised_model_stays_packed_as_the_converter_packs_it(odd, tmp_path, quantize, mesh):
    load(odd, mesh=mesh, quantize=quantize).save(tmp_path / "out")
    saved, expected = open_checkpoint(tmp_path / "out"), open_checkpoint(odd)
    expected = quantize_checkpoint(expected, quantize)
    assert_same_values(dequantized(saved), dequantized(expected))
    assert stored_formats(saved) == stored_formats(expected)
    for name in stored_formats(saved):
        for key, array in expected.tensors[name].arrays.items():
            np.testing.assert_array_equal(whole(saved.tensors[name].arrays[key]), whole(array))


@pytest.mark.slow
def test_gptqs_scattered_groups_are_put_together_again(tmp_path):
    config, floats, packed, meant = packed_llama("gptq", group_size=64, act_order=True)
    llm = load(write_folder(tmp_path / "gptq", config, floats, packed), mesh="tensor=3")
    llm.save(tmp_path / "out")
    llm.save(tmp_path / "hf", "hf")
    assert_same_values(stored(tmp_path / "out"), meant)
    assert_same_values(stored(tmp_path / "hf"), meant)
    down = open_checkpoint(tmp_path / "out").tensors["blocks.0.mlp.down.weight"]
    assert down.arrays["scales"].shape == (72, 4)


def test_what_an_adapter_changes_in_a_quantised_tied_model_becomes_floats(tmp_path):
    products = write_peft(tmp_path / "lora", TIED, {"blocks.0.mlp.up": 4, "unembed": 4})
    llm = load(TIED, quantize="int8", adapter=tmp_path / "lora")
    llm.save(tmp_path / "out")
    with llm.without_adapter():
        llm.save(tmp_path / "base")

    weights = dequantized(quantize_checkpoint(open_checkpoint(TIED), "int8"))
    assert_same_values(stored(tmp_path / "base"), weights)
    weights["unembed.weight"] = weights["embed.weight"]
    for module, product in products.items():
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + 2 * product
    saved = open_checkpoint(tmp_path / "out")
    for name, got in dequantized(saved).items():
        assert_close(got, weights[name], 1e-6)
    floats = {"embed.weight", "unembed.weight", "blocks.0.mlp.up.weight", "blocks.1.mlp.up.weight"}
    assert weights.keys() - stored_formats(saved) == floats
    assert not load(tmp_path / "out", mesh="stage=2").config.tied


def test_a_resized_vocabulary_is_saved_with_its_rows(tmp_path):
    rows = np.random.default_rng(0).normal(size=(520, 64)).astype("f4")
    extra = {f"base_model.model.{path}.weight": rows for path in ("model.embed_tokens", "lm_head")}
    write_peft(
        tmp_path / "lora", TIED, {}, extra=extra, modules_to_save=["embed_tokens", "lm_head"]
    )
    llm = load(TIED, adapter=tmp_path / "lora", tokenizer=TIED, mesh="tensor=3")
    llm.save(tmp_path / "out")
    assert_same_values(stored(tmp_path / "out"), stored(TIED) | {"embed.weight": rows})


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_random_weights_with_no_tokenizer_load_again(tmp_path, to):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "config.json").write_text(json.dumps(random_llama(42, layers=1)[0]))
    llm = load(tmp_path / "config", random_weights=True, dtype="bfloat16")
    llm.save(tmp_path / "out", to)
    saved = load(convert(tmp_path / "out", tmp_path / "copy", verify=True), dtype="bfloat16")
    assert saved.tokenizer is None
    np.testing.assert_array_equal(saved.model([TOKENS]), llm.model([TOKENS]))
    assert load(tmp_path / "out", tokenizer=TINY).tokenizer.encode("a")


def test_a_model_may_replace_the_folder_that_it_came_from(tmp_path):
    llm, weights = load(convert(TINY, tmp_path / "out")), stored(TINY)
    with pytest.raises(jaxllama.Error, match=r"exists. Pass .*overwrite=True"):
        llm.save(tmp_path / "out")
    for to in ("hf", "orbax"):
        llm.model.norm.weight[...] *= 2
        weights["norm.weight"] *= 2
        llm.save(tmp_path / "out", to, overwrite=True)
        assert_same_values(stored(tmp_path / "out"), weights)


@pytest.mark.slow
def test_the_host_holds_a_few_tensors_and_keeps_none(tmp_path):
    config, weights = random_llama(384, ffn=512, layers=12)
    llm = load(write_folder(tmp_path / "model", config, weights), mesh="tensor=2")
    tracemalloc.start()
    try:
        llm.save(tmp_path / "out", "hf")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < llm.model.nbytes / 4


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner


def fill_padding(variable):
    variable[...] += 1


def change_config(module):
    module.config = dataclasses.replace(module.config, norm_eps=0.1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda b: fill_padding(b[0].attention.out.lora.a), "attention.out.lora.a is padded"),
        (lambda b: fill_padding(b[0].attention.out.weight), "attention.out.weight is padded"),
        (lambda b: fill_padding(b[1].attention.out.bias), "blocks.1.attention.out.bias is padded"),
        (lambda b: b.pop(), "lost blocks.1"),
        (lambda b: setattr(b[0], "extra", Doubled(None)), "blocks.0.extra is a Doubled"),
        (lambda b: b[0].mlp_norm.weight.set_value(np.ones(8, "f4")), r"mlp_norm.weight .*\(8,\)"),
        (lambda b: change_config(b[0].mlp_norm), "mlp_norm has another config"),
    ],
)
def test_a_model_that_no_folder_can_hold_is_refused_by_name(odd, tmp_path, edit, message):
    llm = load(odd, mesh=UNEVEN)
    llm.add_adapter(2, targets="out")
    edit(llm.model.blocks)
    with pytest.raises(jaxllama.Error, match=message):
        llm.save(tmp_path / "out", "hf")
    assert not any(tmp_path.iterdir())


def test_bad_arguments_and_other_peoples_files_are_refused(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, message in [
        ((tmp_path / "out", "gguf"), "'orbax' or 'hf'"),
        ((tmp_path / "out", "hf", "yes"), "overwrite must be"),
        ((None,), "must be a path"),
        ((tmp_path, "hf", True), "holds notes.txt"),
        ((tmp_path / "notes.txt",), "is a file"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            tiny.save(*arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]


def test_ctrl_c_leaves_nothing(tiny, tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(orbax_writer, "save_arrays", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.save(tmp_path / "out")
    assert not any(tmp_path.iterdir())


TWO_PROCESSES = """
import sys
import jax, jaxllama
address, rank, source, mixture = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
llm = jaxllama.load(source, mesh="tensor=4", dtype="float32", max_seq_len=64)
llm.save("out")
llm.model.blocks[1].attention.out.weight[...] += 1
for folder in ("out", "uneven"):
    try:
        llm.save(folder)
    except jaxllama.Error as e:
        print(e)
jaxllama.load(mixture, mesh="stage=2,tensor=2", dtype="float32", max_seq_len=64).save("moe")
"""


@pytest.mark.slow
def test_the_first_of_two_processes_writes_and_both_hear_of_a_fault(
    odd, tmp_path, tmp_path_factory
):
    address, processes = free_address(), []
    mixture = write_converted(tmp_path_factory.mktemp("mixture"), MIXED)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        for rank in "01":
            (folder := tmp_path / rank).mkdir()
            command = [sys.executable, "-c", TWO_PROCESSES, address, rank, odd, mixture]
            processes.append(
                subprocess.Popen(command, cwd=folder, env=environment(), text=True, **pipes)
            )
        outcomes = finish(processes)
    finally:
        for process in processes:
            process.kill()
    for status, out, errors in outcomes:
        assert status == 0, errors
        assert "exists" in out and "is padded" in out
    assert sorted(tmp_path.glob("*/*")) == [tmp_path / "0" / "moe", tmp_path / "0" / "out"]
    assert_same_values(stored(tmp_path / "0" / "moe"), stored(mixture))
    assert_same_values(stored(tmp_path / "0" / "out"), stored(odd))
