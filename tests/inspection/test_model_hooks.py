"""`llm.model(tokens, hooks, capture)` under JAX's transformations, `blocks.*`, and patterns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama import Hook

IDS = random_ids(6)
ROWS = np.array([[-1, -1, *IDS], [*IDS[:2], -5, *IDS[2:], -1]])
VECTOR = np.random.default_rng(0).standard_normal(64, np.float32)
PATTERN = "blocks.1.attention.pattern"


def steer(x, position, strength):
    return x + strength * position * VECTOR


@pytest.mark.parametrize("mesh", ["tensor=1", slow("data=2,tensor=3"), slow("stage=2,tensor=4")])
def test_padding_is_unseen_and_each_row_has_its_own_params(mesh):
    plain, strengths, sites = load(), np.array([0.1, -0.2]), ["blocks.*.attention.k", PATTERN]
    hooks = {"blocks.0": Hook(steer, strengths, per_prompt=True)}
    logits, found = jax.device_get(load(mesh=mesh).model(ROWS, hooks, capture=sites))
    assert found.keys() == {"blocks.0.attention.k", "blocks.1.attention.k", PATTERN}
    for i, real in enumerate(ROWS >= 0):
        own = {"blocks.0": Hook(steer, strengths[i])}
        assert_close(logits[i][real], plain.logits(IDS, hooks=own))
        for site, expected in plain.activations(IDS, sites, own).items():
            value = found[site][i][..., real] if site == PATTERN else found[site][i]
            assert_close(value[real], expected)
            assert not value[~real].any()
        assert not logits[i][~real].any()


@pytest.mark.parametrize("mesh", ["data=2", slow("stage=2")])
def test_a_plain_function_sees_the_batch_as_it_was_given(mesh):
    hooks = {"blocks.1.mlp_norm": lambda x: x.at[1, 4].set(x[0, 2])}
    _, found = load(mesh=mesh).model(ROWS, hooks, capture="blocks.1.mlp_norm")
    expected = load().activations(IDS, "blocks.1.mlp_norm")["blocks.1.mlp_norm"]
    assert_close(found["blocks.1.mlp_norm"][1][ROWS[1] >= 0], expected[[0, 1, 2, 0, 4, 5]])


def test_jit_grad_and_vmap_reach_a_hooks_params():
    llm = load()

    def total(strength):
        return llm.model.token_logprobs([IDS], {"blocks.*.mlp": Hook(steer, strength)}).sum()

    def by_the_engine(strength):
        hooks = {f"blocks.{i}.mlp": Hook(steer, strength) for i in range(2)}
        return log_softmax(llm.logits(IDS, hooks=hooks))[range(5), IDS[1:]].sum()

    strengths = np.array([0.05, -0.1], np.float32)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(strengths)
    for at, value, slope in zip(strengths, values, slopes, strict=True):
        assert_close(value, by_the_engine(at))
        # The difference has float32's rounding, divided by the step.
        assert_close(slope, (by_the_engine(at + 5e-4) - by_the_engine(at - 5e-4)) / 1e-3, 0.03)


def test_new_values_compile_nothing_and_a_new_derivative_does(compiles):
    model = load().model

    def gradient(change, vector):
        def metric(v):
            return model([IDS], {"norm": lambda x: change(x + v)})[0, -1, 7]

        return jax.grad(metric)(vector)

    row = np.asarray(model.unembed.weight[7])
    assert_close(gradient(lambda x: 2.0 * x, VECTOR), 2 * row)
    compiles.clear()
    assert_close(gradient(lambda x: 3.0 * x, -VECTOR), 3 * row)
    assert not compiles
    assert not gradient(lambda x: 3.0 * jax.lax.stop_gradient(x), VECTOR).any()


def test_the_engine_says_where_to_differentiate():
    llm = load()
    for hooks in (lambda s: Hook(steer, s), lambda s: lambda x: x * s):
        with pytest.raises(jaxllama.Error, match=r"llm\.model\(tokens"):
            jax.grad(lambda s, h=hooks: llm.logits(IDS, hooks={"norm": h(s)}).sum())(1.0)


def test_a_layers_own_hook_follows_the_one_for_every_layer():
    hooks = {"blocks.1.attention.q": lambda x: x + 1, "blocks.*.attention.q": lambda x: 0 * x}
    found = load().activations(IDS, "blocks.*.attention.q", hooks)
    assert [np.unique(x).tolist() for x in found.values()] == [[0], [1]]


@pytest.mark.parametrize("mesh", ["tensor=3", slow("stage=2,tensor=4")])
def test_a_hook_can_change_the_pattern_of_a_whole_row(mesh):
    llm, prompts, targets = load(mesh=mesh), [IDS, IDS[::-1]], np.array([[0] * 8, range(8)]) % 3

    def attend_to(x, position, target):
        return jax.nn.one_hot(jnp.minimum(target, position), x.shape[1])

    hooks = {PATTERN: Hook(attend_to, targets, per_prompt=True)}
    sites = ["blocks.1.attention.v", "blocks.1.attention.heads"]
    for found, target in zip(llm.activations(prompts, sites, hooks), targets, strict=True):
        v, heads = found.values()
        assert_close(heads, v[np.minimum(target, np.arange(6)[:, None]), np.arange(8) // 4])


@pytest.mark.slow
def test_generating_with_a_changed_pattern_needs_whole_rows():
    llm, options = load(), {"max_gen_len": 2, "temperature": 0}
    off = llm.generate(IDS, hooks={PATTERN: lambda x: 0 * x}, use_cache=False, **options)
    expected = llm.generate(IDS, hooks={"blocks.1.attention.heads": lambda x: 0 * x}, **options)
    assert_close(off.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": IDS}, "shape"),
        ({"tokens": [[0.5]]}, "integers"),
        ({"capture": "blocks.*.mlp.router"}, "no router"),
        ({"hooks": {"blocks.*.ffn": abs}}, "N may be"),
        ({"hooks": {"norm": lambda x: x[0]}}, "shaped like its input"),
        ({"hooks": {"norm": Hook(steer, np.ones(3), per_prompt=True)}}, "first axis of 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(jaxllama.Error, match=message):
        load().model(**{"tokens": [IDS]} | arguments)
