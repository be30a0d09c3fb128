"""Hooks and logits processors, and the prefixes and programs that must not outlive them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, load, log_softmax, random_ids

import jaxllama
from jaxllama import Hook
from jaxllama.distributed import sharding

PROMPT = random_ids(20)
GREEDY = {"temperature": 0, "max_gen_len": 4, "ignore_eos": True}
VECTOR = np.random.default_rng(0).normal(size=64).astype(np.float32)


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture(scope="module")
def split():
    return load(mesh="tensor=4")


def steered_logprobs(llm, completion, vector):
    """Without hooks: the vector is added between the model's own blocks."""
    model, ids = llm.model, completion.prompt_tokens + completion.tokens
    x = model.blocks[1](model.blocks[0](model.embed(np.array([ids]))) + vector)
    logprobs = log_softmax(model.unembed(model.norm(x))[0])
    return [logprobs[i - 1, ids[i]] for i in range(len(completion.prompt_tokens), len(ids))]


def test_a_changed_closure_reuses_the_programs_but_not_the_prefix(llm, compiles):
    vector = VECTOR.copy()

    def steer(strength):
        hooks = {"blocks.0": lambda x: x + strength * jnp.asarray(vector)}
        return llm.generate(PROMPT, hooks=hooks, **GREEDY)

    llm.generate(PROMPT, **GREEDY)
    steer(0.5)
    for strength in (1.0, 1.0, 2.0):
        vector[37] += 3
        compiles.clear()
        steered = steer(strength)
        assert (steered.timing.cached_tokens, compiles) == (0, [])
        assert_close(steered.logprobs, steered_logprobs(llm, steered, strength * vector))
    assert steer(2.0).timing.cached_tokens == 16


def test_a_stream_keeps_the_values_that_its_hook_had_at_the_call(llm):
    vector = VECTOR.copy()
    stream = llm.stream(PROMPT, hooks={"blocks.0": lambda x: x + vector}, **GREEDY)
    vector *= 3
    steered = list(stream)[-1].completion
    assert_close(steered.logprobs, steered_logprobs(llm, steered, VECTOR))


def test_a_processor_that_changes_under_an_open_stream_is_refused(llm):
    scale = 2.0
    stream = llm.stream(PROMPT, logits_processor=lambda x, *_: x * scale, **GREEDY)
    scale = 3.0
    with pytest.raises(jaxllama.Error, match="has changed since its call began"):
        next(stream)


@pytest.mark.slow
def test_a_hook_can_close_over_arrays_on_any_devices(llm, split):
    parts = [
        jnp.asarray(VECTOR),
        jax.device_put(VECTOR, jax.devices()[7]),
        jax.device_put(VECTOR, sharding.placed(split.mesh)),
        jax.device_put(VECTOR, sharding.placed(split.mesh, "ffn")),
    ]
    table = split.model.embed.weight[...]
    hooks = {"blocks.0": lambda x: x + parts[0] + parts[1] + parts[2] - parts[3] + table[400]}
    steered = split.generate(PROMPT, hooks=hooks, **GREEDY)
    vector = 2 * VECTOR + np.asarray(table)[400]
    assert_close(steered.logprobs, steered_logprobs(llm, steered, vector))


@pytest.mark.parametrize("name", ["llm", "split"])
def test_a_hook_can_be_jitted_and_can_use_the_models_norm(name, request):
    llm = request.getfixturevalue(name)
    table = llm.model.embed.weight[...]
    hook = jax.jit(lambda x: jnp.where(x > 0, llm.model.norm(x), table[400]))
    states = llm.hidden_states(PROMPT, hooks={"blocks.1": hook})
    assert_close(states[2], hook(llm.hidden_states(PROMPT)[2]))


@pytest.mark.parametrize("name", ["llm", "split"])
def test_a_hook_that_calls_a_module_on_the_mesh_is_refused(name, request):
    llm = request.getfixturevalue(name)
    with pytest.raises(jaxllama.Error, match="runs on the mesh"):
        llm.logits(PROMPT, hooks={"blocks.0": lambda x: x + llm.model.embed(400)})


def test_a_hook_that_calls_python_sees_every_token_of_every_call(llm):
    seen = []

    def record(x):
        jax.debug.callback(seen.append, x)
        return x

    for _ in range(2):
        llm.generate(PROMPT, hooks={"blocks.0": record}, max_gen_len=1)
        jax.effects_barrier()
        assert_close(seen.pop()[0, :20], llm.hidden_states(PROMPT)[1])


@pytest.mark.parametrize("when", ["traced", "run", "processed"])
def test_a_function_that_calls_the_model_raises(llm, when):
    def ask(x, *_):
        return x + llm.hidden_states(PROMPT)[1, 0, 0]

    def in_callback(x):
        return jax.pure_callback(ask, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    options = {
        "traced": {"hooks": {"blocks.0": ask}},
        "run": {"hooks": {"blocks.0": in_callback}},
        "processed": {"logits_processor": ask},
    }
    before = llm.generate(PROMPT, **GREEDY).tokens
    with pytest.raises(Exception, match="has called the model"):
        llm.generate(PROMPT, max_gen_len=1, **options[when])
    assert llm.generate(PROMPT, **GREEDY).tokens == before


def test_whole_passes_take_hooks(llm):
    hooks = {"blocks.1": lambda x: x + VECTOR}
    plain, steered = llm.hidden_states(PROMPT), llm.hidden_states(PROMPT, hooks=hooks)
    assert_close(steered, [*plain[:2], plain[2] + VECTOR])
    expected = llm.model.unembed(llm.model.norm(plain[2] + VECTOR))
    assert_close(llm.logits(PROMPT, hooks=hooks), expected)
    chosen = log_softmax(expected)[range(19), PROMPT[1:]]
    assert_close(llm.score(PROMPT, hooks=hooks).logprobs, chosen)


def test_a_processor_sees_its_own_row_and_leaves_logprobs_alone(llm):
    def count_up(logits, tokens, length):
        return jnp.where(jnp.arange(len(logits)) == tokens[length - 1] + 1, logits, -jnp.inf)

    first, second = llm.generate([[1, 10], [1, 7, 7, 50]], logits_processor=count_up, max_gen_len=3)
    assert (first.tokens, second.tokens) == ([11, 12, 13], [51, 52, 53])
    assert_close(first.logprobs, llm.score([1, 10], [11, 12, 13]).logprobs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": {"blocks.2": jnp.sin}}, "'blocks.0' to 'blocks.1'"),
        ({"hooks": {"blocks.0.attn": jnp.sin}}, "'blocks.N.attention.heads'"),
        ({"hooks": {"blocks.0.attention.pattern": jnp.sin}}, "llm.activations"),
        ({"capture": "blocks.0.attention.pattern"}, "llm.activations"),
        ({"capture": ["embed", 3]}, "no site 3"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x + p, np.ones(5))}}, "norm cannot be traced"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x * p, np.ones((2, 1)))}}, r"returned \(2, 64\)"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x, "mean")}}, "arrays or numbers"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x * p, np.ones(2), True)}}, "first axis of 1"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x * p, 2.0, True)}}, "first axis of 1"),
        ({"hooks": {"norm": Hook(lambda x: x)}}, "Check its arguments"),
        ({"hooks": {"norm": Hook(lambda x, *_: jax.pure_callback(abs, x, x))}}, "vmap_method"),
        ({"hooks": {"norm": Hook(lambda x, _, p: x * p, 2**32 + 3)}}, "32-bit"),
        ({"hooks": {"norm": lambda x: x.detach()}}, "jax.numpy"),
        ({"hooks": jnp.sin}, "must be a mapping"),
        ({"hooks": {"blocks.0": 3}}, "must be a function"),
        ({"hooks": {"blocks.0": lambda x: None}}, "shaped like its input"),
        ({"hooks": {"blocks.0": lambda x: x + np.ones(5)}}, "blocks.0 cannot be traced"),
        ({"hooks": {"blocks.0": np.sin}}, "jax.numpy"),
        ({"logits_processor": lambda logits: logits}, "Check its arguments"),
        ({"logits_processor": lambda x, _, n: x if n else -x}, "jnp.where"),
    ],
)
def test_a_faulty_function_is_refused_when_the_call_is_made(llm, options, message):
    with pytest.raises(jaxllama.Error, match=message):
        llm.stream(PROMPT, **options)


def test_nan_logits_never_become_text_nor_spoil_the_next_call(llm):
    before, hooks = llm.generate(PROMPT, **GREEDY), {"blocks.0": lambda x: x * jnp.nan}
    with pytest.raises(jaxllama.Error, match="wider dtype"):
        next(llm.stream(PROMPT, hooks=hooks))
    with pytest.raises(jaxllama.Error, match="wider dtype"):
        llm.score(PROMPT, hooks=hooks)
    assert llm.generate(PROMPT, **GREEDY).tokens == before.tokens
