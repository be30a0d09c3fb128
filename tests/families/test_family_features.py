"""The other features, on the families whose switches could break them."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from family_models import options
from flax import nnx
from quantization.quantized_files import dequantized, pack_rows
from small_models import IDS, write_model
from support import TINY, assert_close, load, log_softmax, random_ids
from torch_models import their_logits, their_model

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.checkpoint.placement import unshard
from jaxllama.distributed import sharding

pytestmark = pytest.mark.slow

SPLIT = "stage=2,tensor=3"


def opened(folder, **settings):
    return load(folder, tokenizer=TINY, max_seq_len=64, **settings)


@pytest.mark.parametrize(("name", "mesh"), [("olmo3", SPLIT), ("granite", "tensor=1")])
def test_sites_are_transformers_and_add_up_to_the_stream(saved, name, mesh):
    import torch

    model = their_model(saved(name)[0])
    model.set_attn_implementation("eager")
    with torch.no_grad():
        theirs = model(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    parts = ("", ".attention", ".mlp", ".attention.pattern")
    sites = ["embed", *(f"blocks.{i}{part}" for i in range(3) for part in parts)]
    with opened(saved(name)[0], mesh=mesh) as llm:
        found = llm.activations(IDS, sites)
    stream = found["embed"]
    for i in range(3):
        output, attended, mixed, pattern = (found[f"blocks.{i}{part}"] for part in parts)
        assert_close(stream, theirs.hidden_states[i][0])
        assert_close(pattern, theirs.attentions[i][0].swapaxes(0, 1))
        assert_close(stream + attended + mixed, output)
        stream = output


def test_a_block_alone_has_its_layers_window_and_rope(saved):
    folder, model = saved("smollm3")
    ours = opened(folder).model
    x = ours.embed(np.array([IDS]))
    for block in ours.blocks:
        x = block(x)
    assert_close(ours.unembed(ours.norm(x))[0], their_logits(model))


def test_a_block_in_another_layers_place_is_not_saved(saved, tmp_path):
    llm = opened(saved("smollm3")[0])
    blocks = llm.model.blocks
    blocks[1], blocks[2] = blocks[2], blocks[1]
    with pytest.raises(jaxllama.Error, match="another layer's window or RoPE"):
        llm.save(tmp_path / "swapped")


@pytest.mark.parametrize("name", ["olmo2", "qwen3"])
def test_every_weights_gradient_is_torchs(saved, name):
    import torch

    theirs, ids = their_model(saved(name)[0]), IDS[:30]
    theirs.model.embed_tokens.padding_idx = None  # a row to which torch gives no gradient
    theirs(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    expected = {key: parameter.grad for key, parameter in theirs.named_parameters()}
    model = opened(saved(name)[0], mesh=SPLIT).model
    gradient = jax.jit(nnx.grad(lambda m: -m.token_logprobs(np.array([ids])).mean()))(model)
    by_path = {".".join(map(str, path)): v[...] for path, v in nnx.to_flat_state(gradient)}
    for path, parameter in sharding.parameters(model.config, model.backend.mesh).items():
        tensors = unshard(path, parameter, np.asarray(by_path[path]))
        for stored, tensor in zip(parameter.stored, tensors, strict=True):
            if stored:
                assert_close(tensor, expected.pop(FAMILIES[name].stored_name(stored)))
    assert not expected


def test_finetuning_starts_from_transformers_loss_past_the_window(saved):
    (folder, model), text = saved("olmo3"), "The cat sat on the mat, and the dog lay by the door."
    llm = opened(folder)
    ids = llm.tokenizer.encode(text, eos=True)
    assert len(ids) > 20
    expected = -log_softmax(their_logits(model, ids))[range(len(ids) - 1), ids[1:]].mean()
    record = llm.finetune([{"text": text}], steps=2, held_out=0, learning_rate=1e-3)
    assert record.losses[0] == pytest.approx(expected, abs=1e-4)
    assert record.losses[1] < record.losses[0]


def logits_with(folder, weights):
    """transformers' logits, with these tensors in place of the folder's."""
    import torch

    model = their_model(folder)
    report = model.load_state_dict({k: torch.tensor(w) for k, w in weights.items()}, strict=False)
    assert not report.unexpected_keys
    return their_logits(model)


def test_int4_gives_the_logits_of_its_rounded_weights(saved, tmp_path):
    folder = convert(saved("olmo3")[0], tmp_path / "int4", quantize="int4", verify=True)
    weights = dequantized(open_checkpoint(folder)).items()
    rounded = {FAMILIES["olmo3"].stored_name(name): weight for name, weight in weights}
    with opened(folder, mesh=SPLIT) as llm:
        assert_close(llm.logits(IDS), logits_with(saved("olmo3")[0], rounded))


@pytest.mark.parametrize(("name", "method"), [("qwen2", "gptq"), ("qwen3", "awq")])
def test_gptq_and_awq(saved, name, method, tmp_path):
    folder, rng, meant = (
        shutil.copytree(saved(name)[0], tmp_path / "m"),
        np.random.default_rng(0),
        {},
    )
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        module, (outputs, inputs) = key.removesuffix("weight"), tensors.pop(key).shape
        codes, zeros = rng.integers(16, size=(inputs, outputs)), rng.integers(1, 16, (1, outputs))
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        meant[key], order = (
            (scales.astype(np.float32) * (codes - zeros)).T,
            (0, 2, 4, 6, 1, 3, 5, 7),
        )
        if method == "awq":
            arrays = {"qweight": pack_rows(codes, order), "qzeros": pack_rows(zeros, order)}
        else:  # as AutoGPTQ wrote it, with zeros for a matrix that has no bias
            arrays = {"qweight": pack_rows(codes.T).T.copy(), "qzeros": pack_rows(zeros - 1)}
            tensors.setdefault(f"{module}bias", np.zeros(outputs, np.float16))
        tensors |= {module + part: array for part, array in (arrays | {"scales": scales}).items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": -1}
    (folder / "config.json").write_text(json.dumps(config))
    with opened(folder, mesh="tensor=2") as llm:
        assert_close(llm.logits(IDS), logits_with(saved(name)[0], meant))


@pytest.mark.parametrize(("name", "mesh"), [("olmo2", "tensor=3"), ("granite", "tensor=1")])
def test_reproducible_logits_are_the_same_bits_in_decoding(saved, name, mesh):
    with opened(saved(name)[0], mesh=mesh, reproducible=True) as llm:
        done = llm.generate(IDS[:20], max_gen_len=4, ignore_eos=True, seed=0)
        row = IDS[:20] + done.tokens
        assert llm.score(row).logprobs[-4:] == done.logprobs
    expected = log_softmax(their_logits(saved(name)[1], row))[range(19, 23), done.tokens]
    assert_close(done.logprobs, expected)


def test_a_draft_of_another_family_and_padding_changes_no_token(saved, tmp_path):
    (folder, model), prompt = saved("olmo3"), random_ids(20)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 530}
    write_model(tmp_path / "draft", options("qwen2") | sizes)
    with load(folder, draft=tmp_path / "draft", max_seq_len=64) as llm:
        done = llm.generate(prompt, temperature=0, max_gen_len=12, ignore_eos=True)
        known = llm.tokenizer.vocab_size
    assert done.timing.guessed_tokens > 0
    assert (
        done.tokens == their_logits(model, prompt + done.tokens)[19:-1, :known].argmax(1).tolist()
    )


def test_one_superposed_draft_is_greedy_decoding(saved):
    (folder, model), prompt = saved("olmo3"), random_ids(20)
    with opened(folder) as llm:
        (draft,) = llm.superpose(prompt, n_drafts=1, max_gen_len=5).alive
    assert draft.tokens == their_logits(model, prompt + draft.tokens)[19:-1].argmax(1).tolist()
