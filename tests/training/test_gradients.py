"""The loss and its gradient: against the model's own logits, and from mesh to mesh."""

import functools

import jax
import numpy as np
import optax
import pytest
from adapter_files import EVERYTHING, IDS, write_peft
from adapter_gradients import loss_and_gradient
from flax import nnx
from support import assert_close, load, log_softmax, random_ids, slow

from jaxllama.lora import attaching
from jaxllama.model.whole_rows import LOGIT_ROWS
from jaxllama.training.examples import Batch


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
