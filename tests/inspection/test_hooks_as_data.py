"""`Hook`'s parameters, `capture`, and the programs and prefixes that they may share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, ROOT, assert_close, load, random_ids, slow

from jaxllama import Hook

PROMPT = random_ids(40)
GREEDY = {"temperature": 0, "max_gen_len": 12, "ignore_eos": True}
VECTOR = np.random.default_rng(0).normal(size=64).astype(np.float32)


@pytest.fixture(scope="module")
def llm():
    return load(max_batch_size=4)


def steering(strength, per_prompt=False):
    return {"blocks.0": Hook(lambda x, _, own: x + own * VECTOR, strength, per_prompt)}


def test_a_sweep_in_one_batch_equals_its_calls_and_compiles_nothing_new(llm, compiles):
    strengths = np.array([0, 1, 1, 2, -1, 3, 0.5], np.float32)
    llm.generate([PROMPT] * 2, hooks=steering(np.array([7.0, 8.0]), True), **GREEDY)
    llm.generate(PROMPT, hooks=steering(7.0), **GREEDY)
    compiles.clear()
    together = llm.generate([PROMPT] * 7, hooks=steering(strengths, True), **GREEDY)
    alone = [llm.generate(PROMPT, hooks=steering(strength), **GREEDY) for strength in strengths]
    assert compiles == []
    assert_close([done.logprobs for done in together], [done.logprobs for done in alone])
    assert len({tuple(done.tokens) for done in together}) > 3
    for sweep in (together, alone):  # only the repeated strength finds its prefix
        assert [done.timing.cached_tokens for done in sweep] == [0, 0, 32, 0, 0, 0, 0]


def test_scores_share_a_beginning_only_under_equal_parameters(llm):
    strengths = np.array([0.0, 1.0, 1.0, 2.0])
    rows = [PROMPT, PROMPT, [*PROMPT[:30], 5, 6], PROMPT]
    scores = llm.score(rows, hooks=steering(strengths, True))
    for score, row, strength in zip(scores, rows, strengths, strict=True):
        assert_close(score.logprobs, llm.score(row, hooks=steering(strength)).logprobs)
    assert len({round(score.total, 2) for score in scores}) == 4


def test_open_streams_keep_their_own_values(llm):
    both = [steering(1.5), steering(-2.5), steering(np.array([4.0]), True)]
    both.append(steering(np.array([5.0]), True))
    streams = [llm.stream(PROMPT, hooks=hooks, **GREEDY) for hooks in both]
    for stream in streams:
        next(stream)
    for stream, strength in zip(streams, (1.5, -2.5, 4.0, 5.0), strict=True):
        done = list(stream)[-1].completion
        score = llm.score(PROMPT, done.tokens, hooks=steering(strength))
        assert_close(done.logprobs, score.logprobs)


def test_params_and_closures_can_be_random_keys(llm):
    shared, keys = jax.random.key(1), jax.random.split(jax.random.key(0), 2)

    def noise(position, key):
        own = jax.random.normal(jax.random.fold_in(key, position), (64,))
        return own + jax.random.normal(shared, (64,))

    hooks = {"embed": Hook(lambda x, *rest: noise(*rest), keys, per_prompt=True)}
    for key, found in zip(keys, llm.activations([[1, 2]] * 2, "embed", hooks), strict=True):
        assert_close(found["embed"], [noise(0, key), noise(1, key)])


@pytest.mark.parametrize("kind", ["plain", "uncached", slow("guessed")])
def test_capture_has_the_positions_that_produced_a_token(llm, kind):
    sites, hooks = ["blocks.1.mlp.hidden", "norm"], steering(np.array([0.0, 0.1]), True)
    prompts = [{"prompt": PROMPT[:9], "max_gen_len": 20}, {"prompt": PROMPT[:5], "max_gen_len": 1}]
    model = load(draft="lookup", mesh="data=2") if kind == "guessed" else llm
    options = GREEDY | {"use_cache": kind != "uncached", "repetition_penalty": 0.01}
    done = model.generate(prompts, capture=sites, hooks=hooks, **options)
    assert bool(done[0].timing.acceptance_rate) == (kind == "guessed")
    rows = [each.prompt_tokens + each.tokens[:-1] for each in done]
    for each, whole in zip(done, llm.activations(rows, sites, hooks), strict=True):
        assert list(each.activations) == sites
        for site in sites:
            assert_close(each.activations[site], whole[site][-len(each.tokens) :])
    assert llm.generate(PROMPT, **GREEDY).activations is None


def test_equal_prompts_get_arrays_of_their_own(llm):
    first, second = (found["blocks.0"] for found in llm.activations([PROMPT] * 2, "blocks.0"))
    assert_close(first, llm.hidden_states(PROMPT)[1])
    assert first.flags.owndata and not np.shares_memory(first, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"quantize": "int4", "mesh": "tensor=2"}, {"adapter": ROOT / "tests/data/adapter-v1"}],
    ids=["int4", "adapter"],
)
def test_sites_of_a_changed_model_add_up_and_can_be_hooked(settings):
    llm = load(REFERENCE / "meta-llama2", **settings)
    parts = ["blocks.0", "blocks.1.attention", "blocks.1.mlp"]
    found = llm.activations(PROMPT, [*parts, "blocks.1", "norm"])
    assert_close(sum(found[part] for part in parts), found["blocks.1"])
    assert_close(llm.model.unembed(found["norm"]), llm.model(np.array([PROMPT]))[0])
    inputs = dict.fromkeys(["blocks.1.attention.heads", "blocks.1.mlp.hidden"], jnp.zeros_like)
    assert_close(llm.activations(PROMPT, "blocks.1", inputs)["blocks.1"], found["blocks.0"])
