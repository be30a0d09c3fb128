"""One fingerprint of all the weights, from the files or from any mesh."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from expert_models import MIXED, NARROW, write_converted
from flax import nnx
from quantization.quantized_files import packed_llama, write_folder
from support import TINY, load, slow

from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.quantizer import quantize_checkpoint
from jaxllama.training.base_identity import base_identity


def of(llm):
    return base_identity(llm.model)["model"]


@pytest.mark.parametrize(
    ("mesh", "dtype", "quantize"),
    [
        ("tensor=4", "bfloat16", None),
        ("data=2,stage=2,tensor=2", "float32", None),
        ("tensor=3", "float32", "int4"),
        ("stage=2,tensor=4", "float32", "int8"),
        slow("tensor=8", "float16", None),
        slow("stage=2,tensor=4", "bfloat16", "int4"),
    ],
)
def test_a_mesh_gives_the_fingerprint_of_the_files(mesh, dtype, quantize):
    llm = load(mesh=mesh, dtype=dtype, quantize=quantize)
    stored = quantize_checkpoint(open_checkpoint(TINY), quantize)
    assert of(llm) == fingerprint(stored.config, stored.tensors.items(), llm.model.backend.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tensor=3", "stage=2,tensor=2"])
def test_groups_that_a_mesh_cuts_and_reorders_give_the_same(mesh, tmp_path):
    *files, _ = packed_llama("gptq", group_size=48, act_order=True)
    stored = open_checkpoint(write_folder(tmp_path / "model", *files))
    expected = fingerprint(stored.config, stored.tensors.items(), np.dtype(np.float32))
    assert of(load(stored.path, mesh=mesh)) == expected


def test_an_edit_of_one_value_in_any_weight_counts():
    llm = load()
    seen = [of(llm)]
    for _, weight in nnx.to_flat_state(nnx.state(llm.model, nnx.Param)):
        edited = np.array(weight[...])
        edited.flat[edited.size // 2] += 1
        weight[...] = edited
        seen.append(of(llm))
    assert len(set(seen)) == 1 + len(llm.config.tensor_shapes())


def test_an_adapter_does_not_count_but_what_no_file_could_hold_does():
    llm = load(mesh="tensor=3")
    seen = [of(llm)]
    llm.add_adapter(2)
    assert of(llm) == seen[0]
    for _ in range(2):
        llm.model.blocks[0].attention.out.weight[...] += 1  # which fills its padding
        seen.append(of(llm))
    for value in (1, 2):
        llm.model.blocks[0].gain = nnx.Param(np.float32(value))
        seen.append(of(llm))
    assert len(set(seen)) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("config", "quantize"), [(MIXED, None), (NARROW, "int4")])
def test_a_mixture_on_a_mesh_gives_the_fingerprint_of_the_files(config, quantize, tmp_path):
    llm = load(write_converted(tmp_path, config), mesh="stage=2,tensor=3", quantize=quantize)
    stored = quantize_checkpoint(open_checkpoint(tmp_path), quantize)
    seen = [of(llm)]
    assert seen[0] == fingerprint(stored.config, stored.tensors.items(), np.dtype(np.float32))
    if not quantize:
        for _ in range(2):
            llm.model.blocks[0].mlp.experts.down.weight[...] += 1  # which fills its padding
            seen.append(of(llm))
        assert len(set(seen)) == 3


@pytest.mark.slow
def test_the_host_never_holds_a_stack_of_experts(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllama.checkpoint.fingerprint._BLOCK_BYTES", 2**16)
    moe = dataclasses.replace(NARROW.moe, n_experts=32, ffn_dim=512)
    config = dataclasses.replace(NARROW, n_layers=1, moe=moe)
    llm = load(write_converted(tmp_path, config), mesh="tensor=2")
    of(llm)  # which compiles
    tracemalloc.start()
    try:
        of(llm)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < llm.model.blocks[0].mlp.experts.up.weight[...].nbytes / 2
