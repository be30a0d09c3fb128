"""peft as the independent answer: adapters in both directions, merging, and the gradient."""

import numpy as np
import pytest
from adapter_files import EVERYTHING, PATHS, examples
from support import TINY, assert_close, load
from torch_models import (
    IDS,
    open_with_peft,
    random_model,
    their_logits,
    their_model,
    train_with_peft,
)

from convert import convert
from jaxllama.adapters import attaching
from jaxllama.training import loss
from jaxllama.training.batches import Batch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TIED = {"tie_word_embeddings": True}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ALL = [*LINEAR, "embed_tokens", "lm_head"]
CASES = {  # the base's options, and the adapter's
    "everything": ({}, {"target_modules": ALL}),
    "rslora and patterns": (
        {},
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 2, r"^model.layers.1.mlp.up_proj": 7},
            "alpha_pattern": {r"0\.mlp\..*": 3},
        },
    ),
    "one layer, and biases": (
        {"attention_bias": True},
        {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1], "bias": "all"},
    ),
    "saved modules": (
        {},
        {"modules_to_save": ["lm_head", "embed_tokens", "post_attention_layernorm"]},
    ),
    "tied, output alone": (TIED, {"target_modules": ["lm_head"]}),
    "tied, embedding alone": (TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
    "tied, saved output": (TIED, {"modules_to_save": ["lm_head"]}),
    "olmo": ({"model_type": "olmo", "clip_qkv": 0.5}, {"target_modules": LINEAR}),
}


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_gives_pefts_logits_merged_or_not_and_goes_back(name, tmp_path):
    base, theirs, ours = (tmp_path / part for part in ("base", "theirs", "ours"))
    model = random_model(base, CASES[name][0])
    bare = their_logits(model)
    expected = their_logits(train_with_peft(model, theirs, **CASES[name][1]))
    assert np.abs(expected - bare).max() > 0.05

    for mesh in ("tensor=1", "tensor=4"):
        llm = load(base, adapter=theirs, mesh=mesh, max_seq_len=128)
        assert_close(llm.logits(IDS), expected)
    llm.save_adapter(ours)
    assert_close(their_logits(open_with_peft(base, ours)), expected)

    merged = convert(base, tmp_path / "orbax", adapter=theirs, verify=True)
    for mesh in ("tensor=1", "tensor=4"):
        assert_close(load(merged, mesh=mesh, max_seq_len=128).logits(IDS), expected)
    exported = convert(base, tmp_path / "hf", adapter=theirs, to="hf", verify=True)
    assert_close(their_logits(their_model(exported)), expected)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return convert(TINY, tmp_path_factory.mktemp("twin") / "hf", to="hf")


def test_peft_gives_our_logits_from_an_adapter_trained_on_a_meta_base(twin, tmp_path):
    llm = load(TINY)
    bare = llm.logits(IDS)
    llm.finetune(examples(8), targets=EVERYTHING, learning_rate=0.01, output=tmp_path)
    trained = llm.logits(IDS)
    assert np.abs(trained - bare).max() > 0.05
    assert_close(their_logits(open_with_peft(twin, tmp_path)), trained)
    assert_close(load(twin, adapter=tmp_path).logits(IDS), trained)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("mesh", ["tensor=1", "data=2,tensor=2"])
def test_the_loss_and_gradient_are_those_of_torch(twin, tmp_path, mesh, checkpointing):
    import torch

    adapted = train_with_peft(their_model(twin), tmp_path, target_modules=ALL)
    ids = np.reshape(IDS, (2, -1)).astype(np.int32)
    labels = np.where(np.arange(ids.shape[1]) < [[5], [11]], -100, ids)
    mean = adapted(torch.tensor(ids).long(), labels=torch.tensor(labels).long()).loss
    mean.backward()
    expected = {name: p.grad.numpy() for name, p in adapted.named_parameters() if p.requires_grad}

    model = load(TINY, adapter=tmp_path, mesh=mesh).model
    batch, taught = Batch(ids[:, :-1], np.maximum(labels[:, 1:], -1)), (labels >= 0).sum()
    total, gradient = loss.loss_and_gradient(
        model, loss.factors_of(model), batch, None, checkpointing
    )
    assert total / taught == pytest.approx(mean.item(), abs=1e-4)
    for module, own in attaching.carried(loss.with_factors(model, gradient)).loras.items():
        leaf = "lora_embedding_{}.default" if module == "embed" else "lora_{}.default.weight"
        for letter, factor in (("A", own.a), ("B", own.b)):
            key = f"base_model.model.{PATHS[module]}.{leaf.format(letter)}"
            assert_close(factor / taught, expected.pop(key))
    assert not expected
