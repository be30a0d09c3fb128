"""Training a mixture of experts: peft's gradient, and the same run on every mesh."""

import dataclasses
import shutil

import numpy as np
import pytest
from adapter_files import read_tensors, to_record, write_recorded
from adapter_gradients import loss_and_gradient
from expert_models import NARROW, write_converted
from families.family_models import options
from recording import recorded
from small_models import IDS, write_model
from support import assert_close, load
from torch_models import their_model, train_with_peft

from jaxllama.lora import attaching
from jaxllama.lora.peft_format import read_adapter
from jaxllama.training.examples import Batch
from jaxllama.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROWS = np.reshape(IDS[:50], (2, -1)).astype(np.int32)
LABELS = np.where(np.arange(ROWS.shape[1]) < [[5], [11]], -100, ROWS)
# These have the shape of ROWS once they end in EOS, and so share its programs.
EXAMPLES = [{"prompt": row[:5].tolist(), "completion": row[5:-1].tolist()} for row in ROWS]
RUN = {"batch_size": 2, "learning_rate": 0.01, "checkpointing": False, "progress": False}
# Both have a dense layer beside a sparse one, and a short stage. The first is split by width and
# the second by expert, each with padding.
ROUTERS = {"llama4_text": "router.weight", "qwen3_moe": "gate.weight"}
MESH = "stage=2,tensor=3"


@recorded("peft_expert_gradients", ROUTERS)
def torchs(family, scratch):
    import torch

    adapted = train_with_peft(
        their_model(write_model(scratch / "base", options(family))),
        scratch / "adapter",
        target_modules=["k_proj", "down_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj", ROUTERS[family]],
        rank_pattern={r"1\..*": 2},
    )
    mean = adapted(torch.tensor(ROWS).long(), labels=torch.tensor(LABELS).long()).loss
    mean.backward()
    trained = [(name, p) for name, p in adapted.named_parameters() if p.requires_grad]
    gradient = {
        f"gradient of {name.replace('.default', '')}": p.grad.numpy() for name, p in trained
    }
    return to_record(scratch / "adapter") | gradient | {"loss": mean.detach().numpy()}


def load_recorded(folder, family, mesh):
    base = write_model(folder / "base", options(family))
    adapter = write_recorded(folder / "adapter", torchs(family))
    return load(base, adapter=adapter, mesh=mesh, max_seq_len=64)


@pytest.mark.slow
@pytest.mark.parametrize("family", ROUTERS)
def test_the_gradient_on_a_mesh_is_torchs(family, tmp_path):
    answers, model = torchs(family), load_recorded(tmp_path, family, MESH).model
    as_adapter = {
        k.removeprefix("gradient of "): x for k, x in answers.items() if "base_" not in k[:5]
    }
    expected = read_adapter(write_recorded(tmp_path / "gradient", as_adapter), model.config).loras
    batch, taught = Batch(ROWS[:, :-1], np.maximum(LABELS[:, 1:], -1)), (LABELS >= 0).sum()

    total, norm, gradient = loss_and_gradient(model, batch, False)

    assert total / taught == pytest.approx(answers["loss"].item(), abs=1e-4)
    found = attaching.gather_adapter(gradient).loras
    assert found.keys() == expected.keys()
    for module, own in found.items():
        # peft's gate and up share one `a`, whose gradient is the sum of our two.
        owner, _, matrix = module.rpartition(".")
        is_fused = owner.endswith("experts") and matrix != "down"
        a = found[f"{owner}.gate"].a + found[f"{owner}.up"].a if is_fused else own.a
        assert_close(a / taught, expected[module].a, err_msg=module)
        assert_close(own.b / taught, expected[module].b, err_msg=module)
    # Padding has no gradient, and copies count once.
    stored = np.concatenate([x.ravel() for own in found.values() for x in (own.a, own.b)])
    assert norm == pytest.approx(np.linalg.norm(stored), 1e-5)


@pytest.mark.slow
def test_a_run_that_is_resumed_on_a_mesh_ends_as_on_one_device(tmp_path, monkeypatch):
    run, copy, update = tmp_path / "run", tmp_path / "copy", Trainer.update

    def copy_and_update(trainer, *rest):
        if trainer.step == 1:
            shutil.copytree(run, copy)
        return update(trainer, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", copy_and_update)
        llm = load_recorded(tmp_path, "qwen3_moe", "tensor=1")
        expected = llm.finetune(EXAMPLES, output=run, steps=3, save_every=1, **RUN)
    llm = load_recorded(tmp_path, "qwen3_moe", MESH)
    record = llm.finetune(EXAMPLES, output=copy, steps=3, resume=True, **RUN)

    assert_close(record.losses, expected.losses)
    for name, tensor in read_tensors(run).items():
        assert_close(read_tensors(copy)[name], tensor, err_msg=name)
    attaching.check_padding(llm.model)


def test_the_loss_falls_when_only_quantised_experts_have_an_adapter(tmp_path):
    config = dataclasses.replace(NARROW, family="olmoe", n_layers=1)
    llm = load(write_converted(tmp_path / "base", config), quantize="int8")
    settings = {"targets": "experts", "rank": 2, "dropout": 0.1, "output": tmp_path / "run"}
    losses = llm.finetune(EXAMPLES, steps=12, **settings, **RUN).losses
    assert losses[-1] < losses[0] - 0.5
    adapter = read_adapter(tmp_path / "run", config)
    assert adapter.digest() == attaching.gather_adapter(llm.model).digest()
    assert [lora.b.any() for lora in adapter.loras.values()] == [True] * 3
