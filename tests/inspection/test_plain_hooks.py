"""A plain function gives one result in every call, or is refused in favour of `Hook`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, load, log_softmax, quick_only, random_ids

import jaxllama

PROMPT = random_ids(6)
V = np.random.default_rng(0).normal(size=64).astype(np.float32)
W = np.random.default_rng(1).normal(size=(64, 64)).astype(np.float32) / 8

ALIKE = {
    "nothing": lambda x: x,
    "a vector": lambda x: jnp.broadcast_to(V, x.shape),
    "a feature": lambda x: x.at[:, :, 5].set(0),
    "a range": lambda x: x.at[..., 3:9].add(1.0),
    "some features": lambda x: x.at[..., np.array([3, 8])].multiply(2.0),
    "a projection": lambda x: x - (x @ V)[..., None] * V,
    "einsum": lambda x: jax.nn.relu(jnp.einsum("bsd,de->bse", x, W)),
    "flattened": lambda x: (x.reshape(-1, 64) @ W).reshape(x.shape),
    "a norm": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True) - x.var(-1)[..., None],
    "top k": lambda x: jnp.where(x >= jax.lax.top_k(x, 4)[0][..., -1:], x, 0),
    "sorted": lambda x: jnp.take_along_axis(x, jnp.argsort(x), -1).cumsum(-1)[..., ::-1],
    "a lookup": lambda x: jnp.asarray(W)[x.argmax(-1)] + jax.nn.one_hot(x.argmin(-1), 64),
    "one feature read": lambda x: x * x[..., 7, None] + jnp.roll(x, 1, -1),
    "vmap": jax.vmap(jax.vmap(lambda x: jax.nn.softmax(x) * x[0])),
    "put back": lambda x: jnp.put_along_axis(x, x.argmax(-1)[..., None], 0, -1, inplace=False),
    "tiled": lambda x: x + jnp.tile(V, (*x.shape[:-1], 1)) + np.ones(x.shape, "f"),
    "mapped": lambda x: jax.lax.map(jnp.negative, x.reshape(-1, 64)).reshape(x.shape),
    "watched": lambda x: jax.debug.callback(lambda _: None, jnp.isnan(x).any()) or x,
    "halves": lambda x: jnp.stack(jnp.split(x, 2, -1), -1).reshape(x.shape).astype(jnp.bfloat16),
}
APART = {
    "a position": lambda x: x.at[:, 2].set(V),
    "a far position": lambda x: x.at[:, 200:].set(0),
    "this prompt": lambda x: x + V if x.shape[1] == len(PROMPT) else x,
    "a whole row": lambda x: jnp.asarray(W[None, :6]),
    "the last": lambda x: x.at[:, -1].add(V),
    "an update": lambda x: jax.lax.dynamic_update_slice(x, jnp.ones((len(x), 1, 64)), (0, 2, 0)),
    "a mask": lambda x: jnp.where(jnp.arange(x.shape[1])[:, None] == 2, V, x),
    "a NumPy mask": lambda x: x * (np.arange(x.shape[1]) != 2)[:, None],
    "the mean": lambda x: x - x.mean(1, keepdims=True),
    "the greatest": lambda x: x / x.max((1, 2), keepdims=True),
    "a shift": lambda x: jnp.roll(x, 1, 1),
    "a sum so far": lambda x: x.cumsum(1),
    "reversed": lambda x: x[:, ::-1],
    "attention": lambda x: jnp.einsum("bsd,btd,bte->bse", x, x, x),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "only prompts": lambda x: x + V if x.shape[1] > 1 else x,
    "the length": lambda x: x / x.shape[1],
}


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.mark.parametrize(
    "name", quick_only(ALIKE, "a feature", "a projection", "top k", "tiled", "watched")
)
def test_one_that_treats_tokens_alike_runs_in_the_step(llm, name):
    hooks = {"embed": ALIKE[name]}
    llm.stream(PROMPT, hooks=hooks)
    plain = llm.activations(PROMPT, "embed")["embed"]
    expected = ALIKE[name](jnp.asarray(plain)[None])[0].astype(np.float32)
    assert_close(llm.activations(PROMPT, "embed", hooks)["embed"], expected)


@pytest.mark.parametrize(
    "name",
    quick_only(APART, "a position", "this prompt", "a mask", "the mean", "a shift", "the length"),
)
def test_one_that_does_not_sees_its_whole_row_or_is_refused(llm, name):
    hooks = {"embed": APART[name]}
    with pytest.raises(jaxllama.Error, match=r"jaxllama\.Hook"):
        llm.stream(PROMPT, hooks=hooks)
    plain = llm.activations(PROMPT, "embed")["embed"]
    _, found = llm.activations([random_ids(6, 1), PROMPT], "embed", hooks)
    assert_close(found["embed"], APART[name](jnp.asarray(plain)[None])[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.at[0].add(V),
        lambda x: x.at[1, 2].set(x[0, 2]),
        lambda x: x.at[:, 2].set(x[:, 2].mean(0)),
    ],
)
def test_one_that_tells_rows_apart_takes_only_one_prompt(llm, function):
    with pytest.raises(jaxllama.Error, match="per_prompt"):
        llm.logits([PROMPT, PROMPT[::-1]], hooks={"embed": function})
    plain = jnp.asarray(llm.activations(PROMPT, "embed")["embed"])
    found = llm.activations(PROMPT, "embed", {"embed": function})
    assert_close(found["embed"], function(plain[None])[0])


def test_with_stages_a_callback_sees_only_its_own_layer():
    llm, seen = load(mesh="stage=2"), []
    hooks = {"blocks.0": lambda x: jax.debug.callback(seen.append, x) or x}
    states = llm.hidden_states(PROMPT, hooks=hooks)
    jax.effects_barrier()
    assert_close([x[0, :6] for x in seen], [states[1]])


def test_a_patched_position_reaches_every_whole_pass(llm, compiles):
    rows = [[*PROMPT, 7, 8], [*PROMPT, 9, 10]]  # whose beginning `score` would share
    for vector in (V, -V):
        compiles.clear()
        plain = {"blocks.0": lambda x, vector=vector: x.at[:, 6].set(vector)}
        logits, scores = llm.logits(rows, hooks=plain), llm.score(rows, hooks=plain)
        done = llm.generate(rows[0], hooks=plain, use_cache=False, max_gen_len=1, seed=0)
    assert compiles == []
    hook = {"blocks.0": jaxllama.Hook(lambda x, at, vector: jnp.where(at == 6, vector, x), -V)}
    assert_close(logits, llm.logits(rows, hooks=hook))
    assert np.abs(logits[0] - llm.logits(rows[0])).max() > 0.1
    for row, own, score in zip(rows, logits, scores, strict=True):
        assert_close(score.logprobs, log_softmax(own)[range(7), row[1:]])
    assert_close(done.logprobs, log_softmax(logits[0])[-1, done.tokens])
    with pytest.raises(jaxllama.Error, match=r"jaxllama\.Hook"):
        llm.step([PROMPT], llm.new_cache(), hooks=plain)
