"""peft as the independent answer: adapters in both directions, merging, and the gradient."""

import numpy as np
import pytest
from adapter_files import EVERYTHING, PATHS, examples, to_record, write_recorded
from adapter_gradients import loss_and_gradient
from recording import recorded
from small_models import COLUMNS, IDS, write_model
from support import TINY, assert_close, load, slow
from torch_models import (
    open_with_peft,
    random_model,
    their_logits,
    their_model,
    train_with_peft,
)

from convert import convert
from jaxllama.lora import attaching
from jaxllama.training.examples import Batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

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


RECORDED = ["rslora and patterns", "one layer, and biases", "tied, output alone"]


@recorded("peft_logits", RECORDED)
def pefts(name, scratch):
    model = random_model(scratch / "base", CASES[name][0])
    adapted = train_with_peft(model, scratch / "adapter", **CASES[name][1])
    return to_record(scratch / "adapter") | {"logits": their_logits(adapted)[COLUMNS]}


@pytest.mark.parametrize("name", RECORDED)
def test_an_adapter_gives_pefts_recorded_logits_merged_or_not(name, tmp_path):
    base = write_model(tmp_path / "base", CASES[name][0])
    adapter = write_recorded(tmp_path / "adapter", pefts(name))
    merged = convert(base, tmp_path / "merged", adapter=adapter, verify=True)
    for source, settings in ((base, {"adapter": adapter}), (merged, {})):
        llm = load(source, max_seq_len=128, **settings)
        assert_close(llm.logits(IDS)[COLUMNS], pefts(name)["logits"])


@pytest.mark.slow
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


@pytest.mark.slow
def test_peft_gives_our_logits_from_an_adapter_trained_on_a_meta_base(tmp_path):
    llm, twin = load(TINY), convert(TINY, tmp_path / "twin", to="hf")
    run = tmp_path / "run"
    bare = llm.logits(IDS)
    llm.finetune(examples(8), targets=EVERYTHING, learning_rate=0.01, output=run)
    trained = llm.logits(IDS)
    assert np.abs(trained - bare).max() > 0.05
    assert_close(their_logits(open_with_peft(twin, run)), trained)
    assert_close(load(twin, adapter=run).logits(IDS), trained)


ROWS = np.reshape(IDS, (2, -1)).astype(np.int32)
LABELS = np.where(np.arange(ROWS.shape[1]) < [[5], [11]], -100, ROWS)


@recorded("peft_gradient", ["everything"])
def torchs(_, scratch):
    import torch

    twin = their_model(convert(TINY, scratch / "twin", to="hf"))
    adapted = train_with_peft(twin, scratch / "adapter", target_modules=ALL)
    mean = adapted(torch.tensor(ROWS).long(), labels=torch.tensor(LABELS).long()).loss
    mean.backward()
    trained = [(name, p) for name, p in adapted.named_parameters() if p.requires_grad]
    gradient = {f"gradient of {name}": p.grad.numpy() for name, p in trained}
    return to_record(scratch / "adapter") | gradient | {"loss": mean.detach().numpy()}


@pytest.mark.parametrize(
    ("mesh", "checkpointing"),
    [
        ("data=2,tensor=2", True),
        slow("data=2,tensor=2", False),
        slow("tensor=1", True),
        slow("tensor=1", False),
    ],
)
def test_the_loss_and_gradient_are_those_of_torch(tmp_path, mesh, checkpointing):
    answers = torchs("everything")
    expected = {key: x for key, x in answers.items() if key.startswith("gradient of ")}
    model = load(TINY, adapter=write_recorded(tmp_path, answers), mesh=mesh).model
    batch, taught = Batch(ROWS[:, :-1], np.maximum(LABELS[:, 1:], -1)), (LABELS >= 0).sum()
    total, _, gradient = loss_and_gradient(model, batch, checkpointing)
    assert total / taught == pytest.approx(answers["loss"].item(), abs=1e-4)
    for module, own in attaching.gather_adapter(gradient).loras.items():
        leaf = "lora_embedding_{}.default" if module == "embed" else "lora_{}.default.weight"
        for letter, factor in (("A", own.a), ("B", own.b)):
            key = f"gradient of base_model.model.{PATHS[module]}.{leaf.format(letter)}"
            assert_close(factor / taught, expected.pop(key))
    assert not expected
