"""Every route to a gradient, and its norm, is one device's on any mesh."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from quantization.quantized_files import dequantized, random_llama, write_folder
from support import TINY, assert_close, load, random_ids
from training.adapter_files import write_peft

import jaxllama
from jaxllama.checkpoint import open_checkpoint
from jaxllama.planner.memory import Workload

TOKENS = np.array([random_ids(9, seed) for seed in range(2)])
# The model `odd` has its KV heads repeated here, and padding in every other axis and in its layers.
UNEVEN = "stage=2,tensor=4"


def by_logits(model):
    logits = model(TOKENS[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()


def by_logprobs(model):
    return -model.token_logprobs(TOKENS).mean()


@functools.cache
def gradient_of(loss, kind=nnx.Param):
    return jax.jit(nnx.grad(loss, argnums=nnx.DiffState(0, kind)))


def norm(tree):
    return np.sqrt(sum(np.square(np.asarray(x, "f8")).sum() for x in jax.tree.leaves(tree)))


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("odd") / "model", *random_llama(42, bias=True))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [by_logits, by_logprobs])
def test_a_repeated_kv_head_has_one_gradient(loss):
    got, expected = (gradient_of(loss)(load(TINY, mesh=m).model) for m in ("tensor=4", "tensor=1"))
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-5), got, expected)
    assert optax.tree.norm(got) == pytest.approx(norm(expected), rel=1e-5)


@pytest.mark.slow
def test_clipped_steps_of_weights_and_factors_save_as_on_one_device(odd, tmp_path):
    write_peft(tmp_path / "lora", odd)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))

    @jax.jit
    def step(model):
        gradient, state = nnx.grad(by_logits)(model), nnx.state(model, nnx.Param)
        changes, _ = optimizer.update(gradient, optimizer.init(state))
        return optax.apply_updates(state, changes), optax.tree.norm(gradient)

    def train(mesh):
        llm, norms = load(odd, mesh=mesh, adapter=tmp_path / "lora"), []
        for _ in range(2):
            state, size = step(llm.model)
            nnx.update(llm.model, state)
            norms.append(float(size))
        llm.save(tmp_path / mesh)
        return norms, dequantized(open_checkpoint(tmp_path / mesh))

    (norms, weights), (expected_norms, expected) = train(UNEVEN), train("tensor=1")
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    assert min(norms) > 0.1
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-5), weights, expected)


@pytest.mark.slow
def test_a_forward_derivative_and_filled_padding():
    """The tangent fills all the padding, which must not reach the result."""

    def slope(model):
        ones = jax.tree.map(lambda x: np.full(x.shape, 0.01, x.dtype), model)
        return jax.jvp(by_logprobs, (jax.tree.map(jax.numpy.add, model, ones),), (ones,))

    got, expected = (jax.jit(slope)(load(mesh=m).model) for m in ("tensor=5", "tensor=1"))
    assert_close(got, expected)


@pytest.mark.slow
def test_decoding_reads_an_edited_kv_head_from_one_copy_that_the_plan_counts():
    llm, one = load(mesh="tensor=4"), load()
    for each in (llm, one):
        weight = each.model.blocks[0].attention.v.weight
        weight[...] = weight[...].at[3].add(1)
    got, expected = (each.generate([1, 5], max_gen_len=4, seed=0) for each in (llm, one))
    assert_close(got.logprobs, expected.logprobs)

    programs = llm._engine.programs
    snapshot = programs.snapshot()
    assert programs.snapshot() is snapshot
    assert snapshot.repeated.blocks[0].attention.v.weight.shape == (32, 64)
    held = {id(x): x for x in (*snapshot.leaves, *jax.tree.leaves(llm.model))}.values()
    plan = Workload(llm.config, {}, np.dtype("float32"), 16).on(llm.mesh.shape)
    assert sum(x.addressable_shards[0].data.nbytes for x in held) == (
        plan.weight_bytes + plan.repeated_bytes
    )


def test_a_kv_weight_of_another_shape_is_refused():
    model = load(mesh="tensor=4").model
    model.blocks[0].attention.k.weight.set_value(np.ones((32, 64), "f4"))
    with pytest.raises(jaxllama.Error, match="32 rows, where the model has 16"):
        model(TOKENS)
