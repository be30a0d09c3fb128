"""Mixtures of experts against NumPy in float64, on meshes that divide nothing."""

import dataclasses
import operator
import re

import jax
import numpy as np
import pytest
from expert_models import MIXED, NARROW, numpy_logits, random_tensors, write_converted
from flax import nnx
from support import assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama.checkpoint.placement import unshard
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.quantizer import planned_formats
from jaxllama.checkpoint.random_weights import describe
from jaxllama.config import Layer, MoE, RopeScaling
from jaxllama.distributed import sharding
from jaxllama.distributed.mesh import make_mesh
from jaxllama.ops import Backend
from jaxllama.planner.memory import Workload

IDS = random_ids(40)
MODELS = {"narrow": NARROW, "mixed": MIXED}
UNEVEN = "stage=2,tensor=3"


def expected(config, ids=IDS):
    return numpy_logits(config, random_tensors(config), ids)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("mixed", "tensor=1"),
        slow("narrow", "tensor=1"),
        slow("narrow", "data=2,tensor=3"),
        slow("mixed", UNEVEN),
    ],
)
def test_cached_decoding_crosses_a_chunks_edge(folder_of, name, mesh):
    config, prompts = MODELS[name], [IDS[:21], IDS[25:34]]
    llm = load(folder_of(config), mesh=mesh)
    done = llm.generate(prompts, max_gen_len=6, ignore_eos=True, seed=0)
    for prompt, own in zip(prompts, done, strict=True):
        logprobs = log_softmax(expected(config, prompt + own.tokens))[len(prompt) - 1 :]
        assert_close(own.logprobs, logprobs[range(6), own.tokens])


@pytest.mark.parametrize(("name", "mesh"), [("narrow", "tensor=3"), slow("mixed", UNEVEN)])
def test_whole_rows_with_padding(folder_of, name, mesh):
    logits = load(folder_of(MODELS[name]), mesh=mesh).model([IDS, [-1] * 9 + IDS[:31]])
    assert_close(logits[0], expected(MODELS[name]))
    assert_close(logits[1, 9:], expected(MODELS[name])[:31])


@pytest.mark.parametrize("mesh", ["tensor=1", slow("tensor=3")])
def test_no_token_is_dropped_when_all_choose_one_expert(mesh, tmp_path):
    """A router of zeros ties them all, so every token takes the first."""
    tensors = random_tensors(MIXED)
    tensors |= {name: 0 * x for name, x in tensors.items() if "router" in name}
    llm, ids = load(write_converted(tmp_path, MIXED, tensors), mesh=mesh), random_ids(200)
    assert_close(llm.logits(ids), numpy_logits(MIXED, tensors, ids))


@pytest.mark.parametrize("part", ["router", "experts.gate", "experts.down"])
def test_an_edit_that_cuts_experts_off_is_refused(folder_of, part):
    model = load(folder_of(NARROW)).model
    weight = operator.attrgetter(part)(model.blocks[0].mlp).weight
    weight.set_value(weight[...][:3])
    with pytest.raises(jaxllama.Error, match=f"blocks.0.*mlp.{part} has 3 experts.*calls for 5"):
        model([IDS])


def test_the_reference_router_ignores_the_sign_of_nan_and_of_zero():
    logits = np.array([[1, 2, np.nan, 0, 0], [1, 2, -np.nan, 0, 0], [-0.0, -0.0, 0, 0, -1]], "f4")
    backend = Backend(mesh=make_mesh("tensor=1"), dtype=logits.dtype)
    moe = dataclasses.replace(NARROW.moe, routing="renormalized")
    experts, weights = jax.jit(lambda x: backend.route(x + 1, x, moe))(logits)
    assert experts.tolist() == [[2, 1], [2, 1], [0, 1]]
    assert np.isnan(weights).any(1).tolist() == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("narrow", "tensor=3"), ("mixed", UNEVEN)])
def test_every_weights_gradient_is_numpys_slope(folder_of, name, mesh):
    config, ids, rng = MODELS[name], IDS[:20], np.random.default_rng(0)
    tensors = {key: x.astype(np.float64) for key, x in random_tensors(config).items()}

    def loss(key, change):
        logits = numpy_logits(config, tensors | {key: tensors[key] + change}, ids)
        return log_softmax(logits)[range(19), ids[1:]].mean()

    model = load(folder_of(config), mesh=mesh).model
    gradient = jax.jit(nnx.grad(lambda m: m.token_logprobs(np.array([ids])).mean()))(model)
    by_path = {".".join(map(str, path)): v[...] for path, v in nnx.to_flat_state(gradient)}
    for path, parameter in sharding.parameters(config, model.backend.mesh).items():
        placed = np.asarray(by_path[path])
        stages = list(zip(parameter.stored, unshard(path, parameter, placed), strict=True))
        real = sum(np.square(own, dtype="f8").sum() for key, own in stages if key)
        assert np.square(placed, dtype="f8").sum() == pytest.approx(real), path
        for key, own in (stage for stage in stages if stage[0]):
            step = 1e-6 * rng.normal(size=own.shape)
            slope = (loss(key, step) - loss(key, -step)) / 2e-6
            assert_close((own * step).sum() / 1e-6, slope, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_sparse_block_has_a_dense_ones_collectives(folder_of, name):
    def collectives(config):
        model = load(folder_of(config), mesh="tensor=3").model
        text = jax.jit(lambda m: m(np.array([IDS]))).lower(model).compile().as_text()
        return sorted(re.findall(r" (all-\w+|collective-\w+|reduce-scatter)\(", text))

    found = collectives(MODELS[name])
    assert found.count("all-reduce") == 2 * MODELS[name].n_layers + 1
    assert found == collectives(dataclasses.replace(MODELS[name], moe=None))


@pytest.mark.parametrize(
    ("config", "shards", "shape"),
    [
        (PRESETS["mixtral-8x7b"], 8, (8, 1792, 4096)),
        (PRESETS["llama4-maverick"], 8, (128, 1024, 5120)),
        (PRESETS["qwen3-30b-a3b"], 2, (128, 384, 2048)),
        (PRESETS["qwen3-30b-a3b"], 8, (16, 768, 2048)),
        (NARROW, 3, (2, 40, 64)),
        (MIXED, 3, (4, 27, 64)),
    ],
)
def test_only_narrow_experts_that_divide_well_stay_whole(config, shards, shape):
    parameters = sharding.parameters(config, {"stage": 1, "tensor": shards})
    assert parameters["blocks.1.mlp.experts.up.weight"].local_shape == shape


@pytest.mark.parametrize(
    ("name", "mesh", "quantize"),
    [("mixed", UNEVEN, None), ("narrow", "tensor=3", "int8"), slow("mixed", UNEVEN, "int4")],
)
def test_the_plan_counts_what_a_device_holds(name, mesh, quantize):
    config, backend = MODELS[name], Backend(mesh=make_mesh(mesh), dtype=jax.numpy.dtype("bfloat16"))
    formats = planned_formats(config, quantize)
    leaves = jax.tree.leaves(describe(config, backend, formats))
    held = sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    assert Workload(config, formats, backend.dtype, 16).on(backend.mesh.shape).weight_bytes == held


def test_the_plan_counts_held_and_active_weights_apart():
    """Mistral's paper gives 46.7 and 12.9 billion."""
    config, sizes = PRESETS["mixtral-8x7b"], {"data": 1, "stage": 1, "tensor": 2}
    assert (config.n_params, config.n_active_params) == pytest.approx((46.7e9, 12.9e9), abs=5e7)
    plan = Workload(config, {}, jax.numpy.dtype("bfloat16"), 16).on(sizes)
    assert (plan.weight_bytes, plan.active_bytes) == pytest.approx((46.7e9, 12.9e9), abs=5e7)
    assert plan.read_bytes == plan.active_bytes - 32000 * 4096


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 6}, "experts for each token must be an integer from 1 to 5, got 6"),
        ({"n_experts": 10**9}, "number of experts must be an integer from 1 to 1,024"),
        ({"routing": "grouped"}, "routing must be .* got 'grouped'"),
        ({"dense_layers": (1, 0)}, "dense_layers must be rising"),
    ],
)
def test_a_bad_mixture_is_refused(fields, message):
    with pytest.raises(jaxllama.Error, match=message):
        MoE(**vars(NARROW.moe) | fields)


def test_a_rope_that_stretches_cannot_come_before_the_norm():
    yarn = RopeScaling(kind="yarn", factor=2.0, attention_factor=1.1)
    assert dataclasses.replace(MIXED, rope_scaling=yarn, layer_pattern=(Layer(rope="none"),))
    with pytest.raises(jaxllama.Error, match=r"attention_factor is 1\.1"):
        dataclasses.replace(MIXED, rope_scaling=yarn)
