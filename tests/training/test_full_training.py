"""Full training and DPO against a plain torch loop, and the master weights that they keep."""

import math

import jax
import numpy as np
import pytest
from families.family_models import options
from flax import nnx
from recording import recorded
from small_models import COLUMNS, IDS, write_model
from support import assert_close, load, random_ids, slow
from torch_models import their_logits, their_model

import jaxllama
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions
from jaxllama.training.trainer import Trainer, lower_gradient

EOS, STEPS, WARMUP, BETA, DECAY = 2, 10, 2, 0.2, 0.3
PAIRS = [
    {
        "prompt": random_ids(3 + i, 1),
        "chosen": [*random_ids(12 - 2 * i, 2), EOS],
        "rejected": [*random_ids(4 + i, 3), EOS],
    }
    for i in range(3)
]
EXAMPLES = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
TIED = {"tie_word_embeddings": True, "attention_bias": True}
UNEVEN = {"num_hidden_layers": 3, "intermediate_size": 50, "vocab_size": 514}
CASES = {  # the model's config, the method, the data and the learning rate
    "full": (TIED, "full", EXAMPLES, 1e-3),
    "full dpo": (TIED, "full", PAIRS, 5e-5),
    "lora dpo": (TIED, "lora", PAIRS, 1e-3),
    "uneven": (UNEVEN, "full", EXAMPLES, 1e-3),
    "mixture": (options("qwen3_moe"), "full", EXAMPLES, 1e-3),
    "repeated block": (TIED, "full", EXAMPLES, 1e-3),
}


def load_case(case, folder, **settings):
    llm = load(write_model(folder, CASES[case][0]), max_seq_len=64, **settings)
    if CASES[case][1] == "lora":
        llm.add_adapter(rank=2)
    if case == "repeated block":
        block = llm.model.blocks[1] = llm.model.blocks[0]
        block.mlp_norm = block.attention_norm
    return llm


def finetune_case(llm, case, **given):
    """Every step has all the examples, so their order does not matter."""
    _, method, data, rate = CASES[case]
    settings = {"steps": STEPS, "warmup_steps": WARMUP, "learning_rate": rate, "held_out": 0}
    settings |= {"batch_size": len(data), "micro_batch_size": 2, "weight_decay": DECAY}
    settings |= {"beta": BETA} if data is PAIRS else {}
    return llm.finetune(data, method=method, progress=False, **settings | given)


@recorded("torch_training", CASES)
def torchs(case, scratch):
    import peft
    import torch

    (_, method, data, peak), llm = CASES[case], load_case(case, scratch / "base")
    model = their_model(scratch / "base")
    if method == "lora":
        llm.save_adapter(scratch / "start")
        model = peft.PeftModel.from_pretrained(model, scratch / "start", is_trainable=True)
    if case == "repeated block":
        layer = model.model.layers[1] = model.model.layers[0]
        layer.post_attention_layernorm = layer.input_layernorm
        model.config.use_cache = False

    def logprobs(side):
        def of(prompt, reply):
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            return logits.log_softmax(-1)[range(len(reply)), reply].sum()

        return torch.stack([of(example["prompt"], example[side]) for example in data])

    def mean_loss():
        if data is EXAMPLES:
            return -logprobs("completion").sum() / sum(len(x["completion"]) for x in data)
        margins = logprobs("chosen") - logprobs("rejected") - reference
        return -torch.nn.functional.logsigmoid(BETA * margins).mean()

    reference = (logprobs("chosen") - logprobs("rejected")).detach() if data is PAIRS else None
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=DECAY), []
    for step in range(1, STEPS + 1):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS + 1 - WARMUP))) / 2
        optimizer.param_groups[0]["lr"] = peak * (step / WARMUP if step < WARMUP else cosine)
        (loss := mean_loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "logits": their_logits(model)[-4:][COLUMNS]}


@pytest.mark.parametrize(
    ("case", "mesh", "checkpointing"),
    [
        ("full", "tensor=1", False),
        ("full dpo", "data=2,tensor=2", True),
        ("lora dpo", "tensor=1", False),
        slow("full", "data=2,tensor=2", False),
        slow("full dpo", "tensor=1", False),
        slow("lora dpo", "data=2,tensor=2", False),
        slow("uneven", "data=3,stage=2", True),  # no size divides by 3, and one stage is short
        slow("uneven", "tensor=5", False),  # KV heads are copied, and every axis is padded
        slow("mixture", "data=2,tensor=3", True),
        slow("repeated block", "data=2", True),
    ],
)
def test_ten_steps_follow_torch(case, mesh, checkpointing, tmp_path):
    llm, expected = load_case(case, tmp_path, mesh=mesh), torchs(case)
    before = jax.tree.leaves(llm.model)
    values = [np.array(x) for x in before]

    record = finetune_case(llm, case, checkpointing=checkpointing)

    assert expected["losses"][-1] < 0.7 * expected["losses"][0]
    assert_close(record.losses, expected["losses"])
    assert_close(llm.model(np.array([IDS]))[0, -4:][COLUMNS], expected["logits"], 1e-3)
    # The arrays that the model had were not donated, and their padding is still zero.
    for old, value, new in zip(before, values, jax.tree.leaves(llm.model), strict=True):
        np.testing.assert_array_equal(old, value)
        assert CASES[case][1] == "lora" or not np.asarray(new)[value == 0].any()


def trainer_for(model):
    return Trainer(model, TrainingOptions(method="full", checkpointing=False), 1, 16)


def test_each_of_four_replicas_holds_a_quarter_of_the_state():
    model = load(mesh="data=4").model
    earlier = {id(x): x for x in jax.live_arrays()}
    trainer = trainer_for(model)
    assert not any(trainer.get(kind, "norm.weight").any() for kind in ("means", "variances"))
    made = [x for x in jax.live_arrays() if id(x) not in earlier]
    held = sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in made)
    assert 0.25 <= held / (3 * model.nbytes) <= 0.3
    np.testing.assert_array_equal(trainer.get("weights", "embed.weight"), model.embed.weight[...])


@pytest.mark.slow
def test_the_backward_pass_holds_neither_every_block_nor_a_second_gradient(tmp_path):
    deep = {"num_hidden_layers": 12, "intermediate_size": 512}
    model = load(write_model(tmp_path, deep), mesh="data=2", max_seq_len=64).model
    memory = lower_gradient(model, "full", 1, 16, checkpointing=True).compile().memory_analysis()
    shard = model.nbytes // 2
    assert memory.alias_size_in_bytes == shard
    assert memory.temp_size_in_bytes < 0.7 * shard


@pytest.mark.slow
def test_steps_too_small_for_bfloat16_add_up_and_reach_a_module_of_ones_own():
    class Gated(nnx.Module):
        def __init__(self, inner):
            self.inner, self.gain = inner, nnx.Param(np.float32(1).reshape(()))

        def __call__(self, x):
            return self.gain[...] * self.inner(x)

    model, ids = load(dtype="bfloat16").model, np.array([random_ids(17)], np.int32)
    model.blocks[1].mlp = Gated(model.blocks[1].mlp)
    trainer, old = trainer_for(model), np.asarray(model.blocks[0].mlp.up.weight[...])
    for _ in range(40):
        trainer.accumulate([Batch(ids[:, :-1], ids[:, 1:])], None, 16)
        trainer.update(1, 1e-5)

    def moved_by(distance):
        return np.mean((old.astype("f4") + distance).astype(old.dtype) != old)

    new = np.asarray(trainer.trained_model().blocks[0].mlp.up.weight[...])
    assert new.dtype == old.dtype and moved_by(1e-5) < 0.05
    assert np.mean(new != old) == pytest.approx(moved_by(40e-5), abs=0.05)
    assert abs(trainer.get("weights", "blocks.1.mlp.gain") - 1) > 2e-5


def test_full_training_in_float16_is_refused():
    with pytest.raises(jaxllama.Error, match=r"float16.*Load it with dtype='bfloat16'"):
        load(dtype="float16").finetune(EXAMPLES, method="full", held_out=0)
