"""`model.token_logprobs`: against torch, from mesh to mesh, and in what memory."""

import json

import jax
import numpy as np
import pytest
from adapter_files import dequantized, merged_model, write_peft
from flax import nnx
from quantization.quantized_files import hf_module, random_llama, write_folder
from support import TINY, assert_close, load, log_softmax, random_ids
from torch_models import their_model

import jaxllama
from jaxllama.checkpoint.placement import unshard
from jaxllama.distributed import sharding
from jaxllama.lora import attaching
from jaxllama.model.whole_rows import LOGIT_ROWS

TOKENS = np.array([random_ids(70, seed) for seed in range(4)])
TOKENS[1, 50:] = TOKENS[2, :9] = TOKENS[3, 20:23] = -1
WEIGHTS = np.random.default_rng(0).uniform(-0.1, 0.1, (4, 69)).astype("f4")


def weighted(model):
    logprobs = model.token_logprobs(TOKENS)
    return (logprobs * WEIGHTS).sum(), logprobs


@pytest.fixture(scope="module")
def by_torch(tmp_path_factory):
    """A folder, its log-probabilities and its gradient, from each row's real tokens alone."""
    import torch

    folder = write_folder(tmp_path_factory.mktemp("odd") / "model", *random_llama(48, bias=True))
    model, logprobs = their_model(folder), torch.zeros(WEIGHTS.shape)
    for i, row in enumerate(TOKENS):
        ids = torch.tensor(row[row >= 0])
        found = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        logprobs[i, np.flatnonzero(row >= 0)[1:] - 1] = found[:, 0]
    (logprobs * torch.tensor(WEIGHTS)).sum().backward()
    gradient = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    return folder, logprobs.detach().numpy(), gradient


@pytest.fixture(scope="module")
def model():
    return load().model


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tensor=1", "data=2,tensor=4", "stage=2,tensor=3"])
def test_the_values_and_every_weights_gradient_are_torchs(by_torch, mesh):
    folder, expected, expected_gradient = by_torch
    assert WEIGHTS.size > LOGIT_ROWS
    model = load(folder, mesh=mesh).model
    gradient, logprobs = jax.jit(nnx.grad(weighted, has_aux=True))(model)
    assert_close(logprobs, expected)
    by_name = {".".join(map(str, path)): v[...] for path, v in nnx.to_flat_state(gradient)}
    for name, parameter in sharding.parameters(model.config, model.backend.mesh).items():
        # This also refuses padding that is not zero.
        tensors = unshard(name, parameter, np.asarray(by_name[name]))
        for stored, tensor in zip(parameter.stored, tensors, strict=True):
            if stored:
                theirs = f"{hf_module(stored)}.{stored.rpartition('.')[2]}"
                assert_close(tensor, expected_gradient[theirs])


@pytest.mark.slow
def test_an_adapter_on_a_quantised_base_gets_the_gradient_of_the_merged_weights(tmp_path):
    products = write_peft(tmp_path)
    model = load(adapter=tmp_path, quantize="int4").model
    only_loras = nnx.grad(weighted, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)
    gradient, logprobs = jax.jit(only_loras)(model)
    merged = merged_model(products, lambda _: 2, replaced=dequantized(TINY, "int4"))
    whole, expected = jax.jit(nnx.grad(weighted, has_aux=True))(merged)
    assert_close(logprobs, expected)

    loras = attaching.gather_adapter(model).loras
    nnx.update(model, gradient)
    nnx.update(merged, whole)
    for name, got in attaching.gather_adapter(model).loras.items():
        of_matrix = np.asarray(merged.adaptable()[name].weight[...])
        of_matrix = of_matrix.T if name == "embed" else of_matrix
        assert_close(got.a, 2 * loras[name].b.T @ of_matrix)
        assert_close(got.b, 2 * of_matrix @ loras[name].a.T)


@pytest.mark.slow
def test_neither_pass_holds_all_the_logits(tmp_path):
    config, _ = random_llama(24, ffn=32, vocab=8192, layers=1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, tokens = load(tmp_path, random_weights=True).model, np.zeros((256, 33), "i4")

    def total(model, tokens):
        return model.token_logprobs(tokens).sum()

    for function in (total, nnx.grad(total)):
        memory = jax.jit(function).lower(model, tokens).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 256 * 32 * 8192 * 4 / 4


def test_padding_gives_zero_and_an_unknown_id_nan(model):
    ids = random_ids(4)
    expected = log_softmax(model([ids]))[0, range(3), ids[1:]]
    got = model.token_logprobs([[*ids, -1], [-7, *ids], [-1] * 5, [*ids, 10**6]])
    assert_close(got[:3], [[*expected, 0], [0, *expected], [0] * 4])
    assert np.isnan(got[3]).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2, 3], r"shape \(batch, n\)"),
        ([[1]], "at least 2"),
        ([[1, 2], [3]], "one length"),
        ("text", "token ids"),
        (np.ones((1, 3)), "integers"),
    ],
)
def test_bad_tokens_are_refused(model, tokens, message):
    with pytest.raises(jaxllama.Error, match=message):
        model.token_logprobs(tokens)
