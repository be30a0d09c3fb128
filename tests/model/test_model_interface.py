"""What an `LLM` offers beside generation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, TINY, assert_close, load, log_softmax, random_ids, slow

import jaxllama

IDS = random_ids(24)


@pytest.fixture(scope="module")
def llm():
    return load()


def test_the_parts_of_the_model_make_a_logit_lens(llm):
    model, states = llm.model, llm.hidden_states(IDS)
    assert states.shape == (3, 24, 64)
    assert_close(states[0], np.asarray(model.embed.weight[...])[IDS])
    assert_close(states[1], model.blocks[0](states[:1])[0])
    assert_close(model.unembed(model.norm(states[-1])), llm.logits(IDS))
    assert_close(model(np.array([IDS]))[0], llm.logits(IDS))


@pytest.mark.parametrize(("name", "devices"), [("meta-llama2", 1), slow("olmo-tied", 4)])
def test_gradients_match_finite_differences(name, devices):
    model = load(REFERENCE / name, mesh=f"tensor={devices}").model
    tokens = np.array([IDS[:8]])

    def loss(model):
        return -jax.nn.log_softmax(model(tokens))[0, np.arange(8), np.array(IDS[1:9])].mean()

    leaves, tree = jax.tree.flatten(model)
    for i, gradient in enumerate(jax.tree.leaves(jax.jit(jax.grad(loss))(model))):
        gradient = np.asarray(gradient)
        slope = np.linalg.norm(gradient)

        def moved(by, i=i, direction=gradient / slope):
            leaf = jax.device_put(np.asarray(leaves[i]) + by * direction, leaves[i].sharding)
            logits = tree.unflatten([*leaves[:i], leaf, *leaves[i + 1 :]])(tokens)[0]
            return -log_softmax(logits)[range(8), IDS[1:9]].mean()

        assert (moved(0.004) - moved(-0.004)) / 0.008 == pytest.approx(slope, rel=0.01), i


def test_a_changed_weight_reaches_the_next_call_and_drops_prefixes():
    llm, options = load(), {"temperature": 0, "max_gen_len": 6, "ignore_eos": True}
    before, open_stream = llm.generate(IDS, **options), llm.stream(IDS, **options)
    next(open_stream)
    weight = llm.model.blocks[0].attention.v.weight
    weight[...] = -weight[...]

    after = llm.generate(IDS, **options)

    assert (after.timing.cached_tokens, after.timing.compile_s) == (0, 0)
    assert after.tokens != before.tokens
    logits = llm.model(np.array([IDS + after.tokens]))[0, 23:-1]
    assert_close(after.logprobs, log_softmax(logits).max(-1))
    assert list(open_stream)[-1].completion.tokens == before.tokens


def test_steps_over_a_cache_equal_the_full_pass(llm):
    ids = np.array([random_ids(40, seed) for seed in range(2)])
    cache, pieces = llm.new_cache(2), []
    for chunk in np.split(ids, [19, 20, 21], axis=1):
        used = cache
        logits, cache = llm.step(chunk, cache)
        pieces.append(logits)
    assert cache.lengths == (40, 40)
    assert_close(np.concatenate(pieces, axis=1), llm.logits(ids))
    for tokens, given, message in [
        (ids, used, "donated"),
        (ids[0], cache, r"shaped \(2, n\)"),
        (ids + 512, cache, "outside the vocabulary"),
        (np.tile(ids, 6), cache, "no room"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            llm.step(tokens, given)


def test_scores_of_a_ragged_batch_follow_from_the_logits(llm):
    rows = [random_ids(n) for n in (200, 1, 7, 30)]
    for row, score in zip(rows, llm.score(rows), strict=True):
        expected = log_softmax(llm.logits(row))[range(len(row) - 1), row[1:]]
        assert score.tokens == row[1:]
        assert_close(score.logprobs, expected)
        assert score.total == pytest.approx(expected.sum(), abs=1e-3)


def test_continuations_are_tokenized_with_their_prompt(llm):
    prompt, whole = (llm.tokenizer.encode(text) for text in ("The cat", "The cat is here"))
    assert llm.score("The cat", " is here").tokens == whole[len(prompt) :]
    best = int(llm.logits(IDS)[-1].argmax())
    assert [s.is_greedy for s in llm.score(IDS, [[best], [best + 1]])] == [True, False]
    best_after_another = int(llm.logits([*IDS, best + 1])[-1].argmax())
    assert not llm.score(IDS, [best + 1, best_after_another]).is_greedy
    with pytest.raises(jaxllama.Error, match="2 prompts and 3 continuations"):
        llm.score(["a", "b"], ["c", "d", "e"])


def test_close_frees_the_weights_and_ends_open_streams():
    with load() as llm:
        stream = llm.stream(IDS, ignore_eos=True)
        next(stream)
        weights = jax.tree.leaves(llm.model)
    assert all(weight.is_deleted() for weight in weights)
    for call in (lambda: next(stream), lambda: llm.generate(IDS), lambda: llm.logits(IDS)):
        with pytest.raises(jaxllama.Error, match="closed"):
            call()
    llm.close()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "float16"])
def test_narrow_types_decode_close_to_float32(llm, dtype):
    done = load(dtype=dtype).generate(IDS, max_gen_len=8, seed=0, ignore_eos=True)
    assert_close(done.logprobs, llm.score(IDS, done.tokens).logprobs, atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh": "tensor=16"}, "needs 16 devices"),
        ({"dtype": "int4"}, "bfloat16"),
        ({"max_batch_size": 0}, "max_batch_size must"),
        ({"cache_tokens": 1.5}, "cache_tokens must"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(jaxllama.Error, match=message):
        load(TINY, **settings)
