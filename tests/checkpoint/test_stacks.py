"""Stacks of experts are converted, checked and saved an expert at a time."""

import json
import tracemalloc

import numpy as np
import pytest
import xxhash
from checkpoint_files import arrays, assert_same_bits, whole, write_llama4
from expert_models import MIXED, NARROW, random_tensors, write_converted
from support import REFERENCE, TINY, load, run_command, slow

import jaxllama
from convert import convert
from jaxllama.checkpoint import lazy, manifest, open_checkpoint, quantizer, read_config
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.readers import packed
from jaxllama.model.gathering import GatheredWeights

LLAMA_4 = REFERENCE / "meta-llama4"
DOWN = "blocks.1.mlp.experts.down.weight"


def digest(checkpoint):
    return fingerprint(checkpoint.config, checkpoint.tensors.items(), np.dtype("f4"))


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(3, 300, 520), (2, 70000, 3), (0, 5), (5, 0)])
def test_transposing_in_tiles_equals_numpy(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    np.testing.assert_array_equal(whole(lazy.transposed(array)), array.swapaxes(-1, -2))


@pytest.mark.parametrize("block_bytes", [1, 90, 140, 300, 10**6])
def test_a_stacks_blocks_are_in_order_and_within_their_size(block_bytes):
    stack = np.arange(3 * 7 * 5, dtype=np.int32).reshape(3, 7, 5)
    blocks = [stack[index].ravel() for index in lazy.row_blocks(stack, block_bytes)]
    np.testing.assert_array_equal(np.concatenate(blocks), stack.ravel())
    assert max(block.nbytes for block in blocks) <= max(block_bytes, stack[0, 0].nbytes)


def test_llama_4_to_orbax_and_on_to_hf_keeps_every_bit(tmp_path):
    import orbax.checkpoint as ocp

    source, tokenizer = open_checkpoint(LLAMA_4), REFERENCE / "olmo-tied"
    orbax = convert(LLAMA_4, tmp_path / "orbax", tokenizer_path=tokenizer, verify=True)
    assert_same_bits(ocp.PyTreeCheckpointer().restore(orbax / "weights/0000"), arrays(source))
    for folder in (orbax, convert(orbax, tmp_path / "hf", to="hf", verify=True)):
        assert_same_bits(arrays(open_checkpoint(folder)), arrays(source))
        assert digest(open_checkpoint(folder)) == digest(source)


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    """Meta's shards with three stacks of 4 MiB, each of 32 experts."""
    params = {"dim": 128, "n_heads": 2, "n_layers": 1, "vocab_size": 512, "multiple_of": 256}
    params |= {"ffn_exp": 4, "moe_args": {"num_experts": 32}}
    folder = tmp_path_factory.mktemp("many")
    (folder / "params.json").write_text(json.dumps(params))
    return write_llama4(folder / "meta", params, random_tensors(read_config(folder)))


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16"}, {"to": "hf"}, slow({"quantize": "int8"}), slow({"quantize": "int4"})],
    ids=str,
)
def test_converting_holds_no_stack(options, many_experts, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy.row_blocks, "__defaults__", (2**16,))
    convert(TINY, tmp_path / "imports", **options)
    peak = peak_of(lambda: convert(many_experts, tmp_path / "out", verify=True, **options))
    assert peak < 2**21


@pytest.mark.slow
def test_each_expert_is_quantised_once_and_stored_as_it_is_loaded(tmp_path, monkeypatch):
    source, rounded = write_converted(tmp_path / "in", NARROW), []
    expected = quantizer.quantize_checkpoint(open_checkpoint(source), "int4")
    quantize = quantizer._Matrix._quantize
    with monkeypatch.context() as patch:
        patch.setattr(
            quantizer._Matrix, "_quantize", lambda *a: rounded.append(a[0]._name) or quantize(*a)
        )
        stored = open_checkpoint(convert(source, tmp_path / "out", quantize="int4"))
    assert rounded.count(DOWN) == NARROW.moe.n_experts
    got, expected = (packed.flatten(each.tensors, paired=False) for each in (stored, expected))
    assert_same_bits(*({name: whole(x) for name, x in each.items()} for each in (got, expected)))


def test_an_expert_is_checked_alone_and_its_damage_is_caught(tmp_path, monkeypatch, capsys):
    for name in ("BLOCK_BYTES", "_READ_BYTES"):
        monkeypatch.setattr(manifest, name, 1024)
    folder, expected = write_converted(tmp_path / "m", NARROW), random_tensors(NARROW)[DOWN]
    assert run_command(capsys, "verify", f"--model={folder}")[0] == 0
    path = folder / "weights" / "0000" / DOWN / "0.0.0"
    data = bytearray(path.read_bytes())
    data[3 * expected[0].nbytes + 5000] ^= 1
    path.write_bytes(data)

    experts = lazy.unstacked(open_checkpoint(folder).tensors[DOWN])
    hashed, hexdigest = [], xxhash.xxh3_64_hexdigest
    with monkeypatch.context() as patch:
        patch.setattr(xxhash, "xxh3_64_hexdigest", lambda x: hashed.append(len(x)) or hexdigest(x))
        for expert in (4, 1, 4):
            np.testing.assert_array_equal(whole(experts[expert]), expected[expert])
    assert sum(hashed) == 2 * expected[0].nbytes
    with pytest.raises(jaxllama.Error, match=f"{path} is damaged"):
        whole(experts[3])
    for settings in ({"mesh": "tensor=3"}, {"quantize": "int8"}):
        with pytest.raises(jaxllama.Error, match=f"{path} is damaged"):
            load(folder, **settings)
    status, out, _ = run_command(capsys, "verify", f"--model={folder}")
    assert (status, f"{path} is damaged" in out) == (1, True)


@pytest.mark.parametrize(
    ("config", "mesh", "quantize"),
    [
        (NARROW, "stage=2,tensor=3", None),
        slow(MIXED, "stage=2,tensor=3", "int4"),
        slow(MIXED, "data=2,stage=2,tensor=2", None),
        slow(NARROW, "tensor=3", "int4"),
        slow(MIXED, "tensor=1", "int8"),
    ],
)
def test_a_saved_mixture_is_the_one_that_was_loaded(config, mesh, quantize, tmp_path):
    tensors = random_tensors(config)
    tensors[DOWN][1] = 0  # whose int4 groups are all alike, so that it has fewer than the others
    source = write_converted(tmp_path / "in", config, tensors)
    load(source, mesh=mesh, quantize=quantize).save(tmp_path / "out")
    expected = quantizer.quantize_checkpoint(open_checkpoint(source), quantize)
    assert digest(open_checkpoint(tmp_path / "out")) == digest(expected)


@pytest.mark.slow
def test_saving_gathers_each_expert_once_and_holds_no_stack(many_experts, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy.row_blocks, "__defaults__", (2**16,))
    llm, requests, gather = load(many_experts, mesh="tensor=2"), [], GatheredWeights._gather
    llm.save(tmp_path / "compiles")
    monkeypatch.setattr(GatheredWeights, "_gather", lambda *a: requests.append(a[1:]) or gather(*a))
    assert peak_of(lambda: llm.save(tmp_path / "hf", "hf")) < 2**21
    assert len(requests) == len(set(requests)) > 3 * 32
    assert digest(open_checkpoint(tmp_path / "hf")) == digest(open_checkpoint(many_experts))


@pytest.mark.parametrize(("block", "index"), [(1, np.s_[4:]), slow(0, np.s_[4:, :, -1])])
def test_an_edit_to_a_stacks_padding_is_refused(block, index, tmp_path):
    llm = load(write_converted(tmp_path / "in", MIXED), mesh="stage=2,tensor=3")
    weight = llm.model.blocks[block].mlp.experts.down.weight
    weight.set_value(weight[...].at[index].set(1))
    with pytest.raises(jaxllama.Error, match=f"blocks.{block}.mlp.experts.down.weight is padded"):
        llm.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()
