"""The loss and its gradient: against the model's own logits, and from mesh to mesh."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from adapter_files import EVERYTHING, IDS, write_peft
from adapter_gradients import loss_and_gradient
from flax import nnx
from support import assert_close, load, log_softmax, random_ids, slow

from jaxllama import ops
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.random_weights import describe
from jaxllama.distributed.mesh import make_mesh
from jaxllama.lora import attaching
from jaxllama.model import Transformer
from jaxllama.model.whole_rows import LOGIT_ROWS
from jaxllama.training.aot import describe_adapter
from jaxllama.training.examples import Batch
from jaxllama.training.new_adapter import new_ranks
from jaxllama.training.options import TrainingOptions
from jaxllama.training.passes import Pass
from jaxllama.training.trainer import Trainer, describe_inputs


def make_batch():
    """More taught tokens than one chunk of logits holds, with prompts and padding among them."""
    ids = np.array([random_ids(89, seed) for seed in range(4)], np.int32)
    tokens, targets = ids[:, :-1].copy(), ids[:, 1:].copy()
    tokens[1, 60:] = targets[1, 60:] = targets[2, :9] = targets[0, 30:35] = -1
    assert (targets >= 0).sum() > LOGIT_ROWS
    return Batch(tokens, targets)


def as_stored(model):
    loras = attaching.gather_adapter(model).loras
    return np.concatenate([x.ravel() for _, f in sorted(loras.items()) for x in (f.a, f.b)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_peft(folder)

    @functools.cache
    def run(mesh, checkpointing, quantize=None):
        model = load(mesh=mesh, adapter=folder, quantize=quantize).model
        return model, *loss_and_gradient(model, make_batch(), checkpointing)

    return run


@pytest.mark.parametrize("quantize", [None, slow("int8")])
def test_the_gradient_is_the_slope_of_the_loss_from_the_logits(run, quantize):
    model, total, _, gradient = run("tensor=1", False, quantize)
    tokens, targets, _ = make_batch()

    def factors(model, part):
        loras = (lora for path, lora in model.lora_weights().items() if path.startswith(part))
        return [factor for lora in loras for factor in (lora.a, lora.b)]

    def loss_at(part, move):
        moved = model.copy()
        for factor, own in zip(factors(moved, part), factors(gradient, part), strict=True):
            value = np.asarray(factor[...]) + np.float32(move) * np.asarray(own[...])
            factor.set_value(jax.device_put(value, factor[...].sharding))
        logprobs = log_softmax(moved(tokens))
        return -np.take_along_axis(logprobs, targets[..., None], -1)[targets >= 0].sum()

    assert total == pytest.approx(loss_at("embed", 0), rel=1e-5)
    for part in ("embed", "blocks.0", "blocks.1", "unembed"):
        slope = np.sqrt(sum(np.square(np.asarray(g[...])).sum() for g in factors(gradient, part)))
        measured = (loss_at(part, 0.004 / slope) - loss_at(part, -0.004 / slope)) / 0.008
        assert measured == pytest.approx(slope, rel=0.01), part


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "checkpointing"),
    [
        ("tensor=4", True),  # each KV head has two copies
        ("data=2,stage=2", False),
        ("stage=2,tensor=3", True),  # one shard is padding
    ],
)
def test_every_mesh_gives_the_gradient_of_one_device(run, mesh, checkpointing):
    (_, expected_total, _, expected), tokens = run("tensor=1", False, None), 300
    _, total, norm, gradient = run(mesh, checkpointing, None)
    assert total == pytest.approx(expected_total, rel=1e-5)
    assert_close(as_stored(gradient) / tokens, as_stored(expected) / tokens, 1e-5)
    # Padding has no gradient, and copies count once.
    assert norm == pytest.approx(np.linalg.norm(as_stored(expected)), 1e-5)


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.05), slow("float16", 0.01)])
def test_16_bit_gradients_are_near_float32s(run, tmp_path, dtype, error):
    *_, expected = run("tensor=1", False, None)
    write_peft(tmp_path)
    model = load(adapter=tmp_path, dtype=dtype).model
    *_, gradient = loss_and_gradient(model, make_batch(), False)
    got, exact = as_stored(gradient), as_stored(expected)
    assert np.linalg.norm(got - exact) < error * np.linalg.norm(exact)


@pytest.mark.slow
def test_a_loop_of_ones_own_trains_what_is_saved(tmp_path):
    llm, tokens = load(mesh="tensor=5"), np.array([IDS])  # with copied heads and padding
    before = llm.logits(IDS)
    llm.add_adapter(rank=2, targets=EVERYTHING)
    assert_close(llm.logits(IDS), before, 1e-6)
    optimizer = nnx.Optimizer(llm.model, optax.sgd(0.05), wrt=nnx.LoRAParam)

    @nnx.jit
    def train(model, optimizer):
        def mean_loss(model):
            logits = model(tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        value, gradient = nnx.value_and_grad(mean_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(
            model
        )
        optimizer.update(model, gradient)
        return value

    losses = [float(train(llm.model, optimizer)) for _ in range(4)]
    trained = llm.logits(IDS)
    llm.save_adapter(tmp_path)
    assert losses[-1] < losses[0] - 0.5
    llm.set_adapter(tmp_path)
    assert_close(llm.logits(IDS), trained)
    llm.set_adapter(None)
    np.testing.assert_array_equal(llm.logits(IDS), before)


def test_dropout_drops_its_share_of_the_adapters_input_and_keeps_the_mean(tmp_path):
    products = write_peft(tmp_path, ranks={"unembed": 4}, lora_dropout=0.25)
    model = load(mesh="data=2,tensor=2", adapter=tmp_path).model
    x = np.zeros((2, 1000, 64), "f4")
    x[..., 7] = 1
    plain = np.asarray(model.unembed(x))
    change = np.asarray(model.with_dropout(jax.random.key(0)).unembed(x)) - plain
    gains = 1 + change @ products["unembed"][:, 7] / 2 / np.square(products["unembed"][:, 7]).sum()
    dropped = gains < 0.5
    assert_close(gains, np.where(dropped, 0, 4 / 3), 1e-3)
    assert dropped.mean() == pytest.approx(0.25, abs=0.03)
    assert (dropped[0] != dropped[1]).any()


@pytest.mark.parametrize(
    ("mesh", "checkpointing", "quantize", "first"),
    [
        ("tensor=1", False, None, "embed"),
        slow("data=2,tensor=4", True, None, "embed"),  # each KV head has two copies
        slow("data=2,tensor=2", False, "int8", "blocks.1.mlp.up"),
    ],
)
def test_a_pass_in_segments_gives_the_gradient_of_one_program(
    tmp_path, monkeypatch, mesh, checkpointing, quantize, first
):
    paths = ["embed", "blocks.0.attention.k", "blocks.0.mlp.up", "blocks.1.attention.k"]
    paths += ["blocks.1.mlp.up", "unembed"]
    write_peft(tmp_path, ranks=dict.fromkeys(paths[paths.index(first) :], 4), lora_dropout=0.2)
    model = load(mesh=mesh, adapter=tmp_path, quantize=quantize).model
    batches = [jax.tree.map(lambda x: x[:2, 50:66], make_batch())] * 2

    def found():
        trainer = Trainer(model, TrainingOptions(checkpointing=checkpointing), 2, 16)
        loss, _ = trainer.accumulate(batches, jax.random.key(0), 50)
        return loss, {path: trainer.gradient(path) for path in trainer.paths}

    expected = found()
    monkeypatch.setattr("jaxllama.training.passes.FEWEST_LAYERS", 2)
    jax.tree.map(functools.partial(assert_close, atol=1e-6), found(), expected)


@pytest.mark.slow
def test_a_deep_model_compiles_one_block_and_keeps_no_weights_for_its_backward_pass():
    config = dataclasses.replace(PRESETS["llama3.2-1b"], n_layers=40)
    backend = ops.choose_backend(config, make_mesh("tensor=1"), np.dtype("bfloat16"), {None})
    model = Transformer(config, backend, describe(config, backend, {}))
    describe_adapter(model, new_ranks(config, TrainingOptions()))
    inputs = describe_inputs(model, "lora", 1, 8)
    launches = Pass(inputs.model, "lora").compile(inputs, False)
    # The embedding, a block in each direction, and the head.
    assert len(launches) == 82 and len({each.as_text() for each in launches}) == 4
    # The output, both norms' inputs and outputs, q, k, v and their result, and the MLP's three.
    floats = 7 * config.dim + 2 * config.n_kv_heads * config.head_dim + 3 * config.ffn_dim
    assert launches[1].memory_analysis().output_size_in_bytes < 1.03 * 8 * 4 * floats
