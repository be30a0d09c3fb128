"""Every way to lay a model over 8 devices gives what one device gives."""

import collections
import functools

import jax
import numpy as np
import pytest
from support import REFERENCE, SMOL, TINY, assert_close, load, quick_only, random_ids

import jaxllama

QUICK = ("data=2,stage=2,tensor=2", "data=1,stage=4,tensor=2")
STEM = random_ids(40)
RAGGED = [
    {"prompt": prompt, "max_gen_len": limit, "temperature": seed % 2, "seed": seed}
    for seed, (prompt, limit) in enumerate(
        [(random_ids(3), 20), ([*STEM, 7], 2), (random_ids(70), 9), ([1], 1), ([*STEM, 9], 14)] * 2
    )
]


def factorisations(stages):
    meshes = [
        f"data={data},stage={stage},tensor={8 // stage // data}"
        for stage in stages
        for data in (1, 2, 4, 8)
        if data * stage <= 8
    ]
    return quick_only(meshes, *QUICK)


def results(llm):
    logits = llm.logits([row["prompt"] for row in RAGGED[:4:3]])
    return np.concatenate(logits), llm.generate(RAGGED, ignore_eos=True)


@functools.cache
def on_one_device(source, **settings):
    return results(load(source, **settings))


def check(source, mesh, **settings):
    logits, completions = results(load(source, mesh=mesh, **settings))
    expected_logits, expected = on_one_device(source, **settings)
    assert_close(logits, expected_logits)
    for got, alone in zip(completions, expected, strict=True):
        assert (got.tokens, got.text) == (alone.tokens, alone.text)
        assert_close(got.logprobs, alone.logprobs)


@pytest.mark.parametrize("mesh", factorisations([1, 2]))
def test_two_layers(mesh):
    check(TINY, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", factorisations([4, 8]))
def test_nine_layers_which_divide_by_no_number_of_stages(family, mesh):
    check(family[0], mesh)


@pytest.mark.slow
def test_olmo():
    check(REFERENCE / "olmo-tied", "data=2,stage=2,tensor=2")


@pytest.mark.slow
def test_int4():
    check(TINY, "data=2,stage=2,tensor=2", quantize="int4")


@pytest.mark.slow
def test_replicas_with_too_little_cache_lose_no_row():
    llm = load(mesh="data=2", cache_tokens=192, max_batch_size=5)
    completions = llm.generate(RAGGED, ignore_eos=True)
    assert [done.tokens for done in completions] == [done.tokens for done in on_one_device(TINY)[1]]
    assert any(done.timing.cached_tokens == 32 for done in completions)
    with pytest.raises(jaxllama.Error, match=r"replica's share \(1/2\) of cache_tokens=192"):
        load(mesh="data=2", cache_tokens=192, max_seq_len=192).generate(STEM, max_gen_len=60)


@pytest.mark.slow
def test_prompts_of_unequal_numbers_of_chunks_are_prefilled_together():
    prompts, options = [random_ids(300), random_ids(5)], {"temperature": 0, "max_gen_len": 4}
    got, expected = (
        load(mesh=mesh, max_seq_len=320).generate(prompts, **options)
        for mesh in ("data=2,stage=2", "tensor=1")
    )
    assert [done.tokens for done in got] == [done.tokens for done in expected]


@pytest.mark.slow
def test_hooks_states_scores_and_steps(family):
    rows, hooks = np.array([random_ids(6, seed) for seed in range(3)]), {"blocks.6": lambda x: -x}

    def numbers(llm):
        _, cache = llm.step(rows[:, :5], llm.new_cache(3))
        return (
            llm.hidden_states(rows[0], hooks=hooks),
            [score.logprobs for score in llm.score(rows)],
            llm.step(rows[:, 5:], cache)[0],
            llm.generate(rows[0], temperature=0, max_gen_len=3, use_cache=False).logprobs,
        )

    spread, alone = (numbers(load(family[0], mesh=m)) for m in ("data=2,stage=4", "tensor=1"))
    for got, expected in zip(spread, alone, strict=True):
        assert_close(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["stage=2,tensor=2", "data=2,stage=2,tensor=2"])
def test_each_device_holds_only_its_share_of_the_blocks_and_the_cache(mesh):
    llm, whole = load(mesh=mesh, cache_tokens=512), load(cache_tokens=512)

    def most_on_a_device(tree):
        held = collections.Counter()
        for leaf in jax.tree.leaves(tree):
            held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
        return max(held.values())

    assert most_on_a_device(llm.model.blocks) <= 1.15 * most_on_a_device(whole.model.blocks) / 4
    for each in (llm, whole):
        each.generate([1], max_gen_len=1)
    assert most_on_a_device(llm._engine.runner.kv_cache) * llm.mesh.size == most_on_a_device(
        whole._engine.runner.kv_cache
    )


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("stage=4", "more than the model's 2 layers"),
        ("model=2", "no axis 'model'"),
        ("data=4,tensor=4", "needs 16 devices"),
    ],
)
def test_a_bad_mesh_is_refused(mesh, message):
    with pytest.raises(jaxllama.Error, match=message):
        load(mesh=mesh)


def test_the_default_mesh_takes_all_devices_and_a_model_that_cannot_fit_is_refused():
    assert load(mesh=None).mesh.size == 8
    with pytest.raises(jaxllama.Error, match=r"does not fit.*would fit with.*devices"):
        load("llama3.1-405b", random_weights=True)


@pytest.mark.slow
def test_thirty_real_layers_on_four_stages():
    prompts = ["The history of the printing press begins", "Hi"]

    def outcome(mesh):
        with load(SMOL, mesh=mesh, max_batch_size=2) as llm:
            done = llm.generate(prompts, temperature=0, max_gen_len=12)
            return llm.logits(prompts[0]), [each.tokens for each in done]

    (logits, tokens), (expected_logits, expected_tokens) = map(outcome, ("stage=4", "tensor=1"))
    assert_close(logits, expected_logits)
    assert tokens == expected_tokens
