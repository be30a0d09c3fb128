"""Gradients at every site, from `llm.gradients` and from `jax.grad`, against torch's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import family_models
from flax import nnx
from recording import recorded
from small_models import noise, write_model
from support import assert_close, load, random_ids, slow
from torch_models import random_model

from jaxllama import Hook
from jaxllama.engine import backward
from jaxllama.engine.input_batch import InputBatch
from jaxllama.errors import NumericalError, SettingError
from jaxllama.frontend import gradients

# Three devices pad all of this. Four copy its KV heads, and pad its heads and its MLP.
LLAMA = {"num_attention_heads": 6, "hidden_size": 48, "intermediate_size": 50}
LONG, SHORT = random_ids(7), random_ids(3)
PROMPTS = [SHORT, LONG]
HOOKED, GAINS = "blocks.0.attention.heads", np.array([0.5, 1.5], np.float32)
HOOKS = {HOOKED: Hook(lambda x, _, gain: x * gain, GAINS, per_prompt=True)}


def weighted(logits):
    """Reads every token's logits, and can take torch's."""
    return 0.01 * (logits * logits).sum() / len(logits) + logits[-1, 5]


def difference(logits):
    return logits[-1, 7] - 0.5 * logits[1, 9] * logits[-1, 7]


METRICS = [difference, weighted]


def their_gradients(model, ids, metric, gain):
    import torch

    found, body, handles = {}, model.model, []
    model.set_attn_implementation("eager")

    def keep(site, x):
        found[site] = x * float(gain) if site == HOOKED else x.clone()
        found[site].retain_grad()
        return found[site]

    def after(module, site, scale=1):
        def hook(_, __, out):
            is_tuple = isinstance(out, tuple)
            changed = keep(site, (out[0] if is_tuple else out) * scale) / scale
            return (changed, *out[1:]) if is_tuple else changed

        handles.append(module.register_forward_hook(hook))

    def before(module, site):
        handles.append(module.register_forward_pre_hook(lambda _, x: keep(site, x[0])))

    def route(site, router, x):
        """transformers' router gives its choice beside its logits, so this makes that again."""
        logits = keep(site, x.reshape(len(ids), -1) @ router.weight.T)
        weights, chosen = logits.softmax(-1).topk(router.top_k)
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    handles.append(
        body.embed_tokens.register_forward_hook(lambda _, __, x: x.detach().requires_grad_())
    )
    before(body.layers[0], "embed")
    after(body.norm, "norm")
    scale = getattr(model.config, "residual_multiplier", 1)
    for i, layer in enumerate(body.layers):
        block, attention, mlp = f"blocks.{i}", layer.self_attn, layer.mlp
        after(layer, block)
        if hasattr(layer, "input_layernorm"):
            norms, branches = (
                (layer.input_layernorm, layer.post_attention_layernorm),
                (attention, mlp),
            )
        else:
            norms = branches = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        for name, norm, branch in zip(("attention", "mlp"), norms, branches, strict=True):
            after(norm, f"{block}.{name}_norm")
            after(branch, f"{block}.{name}", scale)
        for name in "qkv":
            last = getattr(attention, f"{name}_norm", getattr(attention, f"{name}_proj"))
            after(last, f"{block}.attention.{name}")
        before(attention.o_proj, f"{block}.attention.heads")
        if hasattr(mlp, "experts"):
            own = functools.partial(route, f"{block}.mlp.router")
            handles.append(mlp.gate.register_forward_hook(lambda m, x, _, own=own: own(m, x[0])))
        else:
            after(mlp.gate_proj, f"{block}.mlp.gate")
            before(mlp.down_proj, f"{block}.mlp.hidden")
    out = model(torch.tensor([ids]), output_attentions=True)
    for pattern in out.attentions:
        pattern.retain_grad()
    metric(out.logits[0]).backward()
    for handle in handles:
        handle.remove()
    flat = {site: x.grad.numpy().reshape(len(ids), -1) for site, x in found.items()}
    for i, pattern in enumerate(out.attentions):
        flat[f"blocks.{i}.attention.pattern"] = pattern.grad[0].transpose(0, 1).flatten(1).numpy()
    return flat


def their_answers(model):
    each = map(functools.partial(their_gradients, model), PROMPTS, METRICS, GAINS)
    return {f"{i} {site}": x for i, own in enumerate(each) for site, x in own.items()}


@recorded("site_gradients", ["llama"])
def recording(_, scratch):
    return their_answers(random_model(scratch, LLAMA))


def assert_equal_to(expected, found):
    assert {f"{i} {site}" for i, own in enumerate(found) for site in own} == set(expected)
    for i, own in enumerate(found):
        for site, x in own.items():
            assert_close(np.reshape(x, (len(x), -1)), expected[f"{i} {site}"], err_msg=site)


def every_site(llm):
    return list(llm.model.site_shapes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gradients"), LLAMA)


@pytest.fixture(scope="module")
def llm(folder):
    return load(folder, max_seq_len=64)


@pytest.mark.parametrize(
    "mesh", ["tensor=1", "data=2,tensor=4", slow("tensor=3"), slow("data=2,stage=2,tensor=2")]
)
def test_every_site_equals_torch(folder, mesh):
    llm = load(folder, mesh=mesh, max_seq_len=64)
    # Enough rows that each replica and each microbatch has some.
    found = llm.gradients(
        PROMPTS * 15,
        METRICS * 15,
        every_site(llm),
        {HOOKED: Hook(HOOKS[HOOKED].fn, np.tile(GAINS, 15), per_prompt=True)},
    )
    for first in range(0, 30, 2):
        assert_equal_to(recording("llama"), found[first : first + 2])
    assert found[0]["blocks.1.attention.k"].shape == (3, 2, 8)
    assert found[0]["blocks.1.attention.pattern"].shape == (3, 6, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"), [("olmo2", "tensor=3"), ("granite", "tensor=1"), ("qwen3_moe", "stage=2")]
)
def test_other_families_equal_torch(tmp_path, family, mesh):
    expected = their_answers(random_model(tmp_path, family_models.options(family)))
    llm = load(tmp_path, mesh=mesh, max_seq_len=64)
    assert_equal_to(expected, llm.gradients(PROMPTS, METRICS, every_site(llm), HOOKS))


@pytest.mark.parametrize(("kind", "mesh"), [("params", "tensor=1"), slow("closure", "tensor=4")])
def test_jax_grad_through_hooks_equals_torch(folder, kind, mesh):
    llm = load(folder, mesh=mesh, max_seq_len=64)
    tokens = np.array([[-1] * 4 + SHORT, LONG])
    # A Hook's positions leave the padding out, and a plain function sees it where it is.
    rows = np.s_[:3] if kind == "params" else np.s_[4:]

    def added(site, zeros):
        gains = GAINS if site == HOOKED else np.ones(2, np.float32)
        if kind == "closure":
            return lambda x: x * np.expand_dims(gains, tuple(range(1, x.ndim))) + zeros
        return Hook(lambda x, at, own: x * own[0] + own[1][at], (gains, zeros), per_prompt=True)

    def total(zeros, model):
        logits = model(tokens, {site: added(site, x) for site, x in zeros.items()})
        return difference(logits[0, 4:]) + weighted(logits[1])

    # One layer has each kind of site.
    shapes = {s: x for s, x in llm.model.site_shapes().items() if not s.startswith("blocks.1")}
    zeros = {s: np.zeros((2, 7, *x, *[7] * ("pattern" in s)), "f4") for s, x in shapes.items()}
    found = jax.device_get(jax.jit(jax.grad(total))(zeros, llm.model))
    short = {s: x[0, rows, :, rows] if "pattern" in s else x[0, rows] for s, x in found.items()}
    expected = {key: x for key, x in recording("llama").items() if "blocks.1" not in key}
    assert_equal_to(expected, [short, {site: x[1] for site, x in found.items()}])


def test_new_metrics_values_and_lengths_compile_no_layers_and_are_never_stale(llm, compiles):
    scale, site = np.ones(1, np.float32), "blocks.1.mlp"

    def scaled(logits):
        return logits[-1, token] * scale[0]

    token = 7
    first = llm.gradients(LONG, scaled, site)[site]
    compiles.clear()
    scale[0] = 3
    assert_close(llm.gradients(LONG, scaled, site)[site], 3 * first)
    token = 9
    other = llm.gradients(LONG, scaled, site)[site] / 3
    assert_close(llm.gradients(LONG[:5], scaled, site)[site][:4], 0)
    assert compiles == []
    both = llm.gradients(LONG, lambda logits: logits[-1, 7:10:2].sum(), site)[site]
    assert len(compiles) == 1  # the metric
    assert_close(both, first + other)
    assert abs(other - first).max() > 0.01


def test_a_hook_that_only_stops_the_gradient_is_told_from_one_that_does_not(llm):
    site, cut = "blocks.1.mlp", "blocks.1"
    passed, stopped = (
        llm.gradients(LONG, difference, site, {cut: hook})[site]
        for hook in (lambda x: x, jax.lax.stop_gradient)
    )
    assert (passed.any(), stopped.any()) == (True, False)

    def stop_at_one(x):
        return jnp.where(jnp.arange(x.shape[1])[:, None] == 1, jax.lax.stop_gradient(x), x)

    assert passed[1].any()
    passed[1] = 0
    assert_close(llm.gradients(LONG, difference, site, {cut: stop_at_one})[site], passed)


@pytest.mark.slow
def test_a_hook_on_a_pattern_and_a_wrapped_module_act_as_under_jax_grad(folder):
    class Halved(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return 0.5 * self.inner(x)

    llm, site = load(folder, max_seq_len=64), "blocks.0.attention.pattern"
    llm.model.blocks[1].attention = Halved(llm.model.blocks[1].attention)

    def total(zeros, model):
        return weighted(model([LONG], {site: lambda x: x * x + zeros})[0])

    expected = jax.jit(jax.grad(total))(np.zeros((7, 6, 7), np.float32), llm.model)
    assert_close(llm.gradients(LONG, weighted, site, {site: lambda x: x * x})[site], expected)


def looping(x):
    return jax.lax.while_loop(lambda y: y.sum() < 1, lambda y: 2 * y + 1, x)


@pytest.mark.parametrize(
    ("metric", "hooks", "message"),
    [
        (lambda logits: logits[-1], None, r"metric must return a scalar.* returned \(512,\)"),
        (lambda logits: (logits.sum(), 1), None, "metric must return a scalar.* a tuple"),
        (lambda logits: logits.argmax(), None, "metric cannot be differentiated.* int32"),
        (lambda logits: 1.0 * (logits[-1].argmax() == 3), None, "metric cannot be diff.* argmax"),
        (lambda logits: 1.0, None, "metric cannot be differentiated.* not at all"),
        (lambda logits: looping(logits[0, 0]), None, "metric cannot be differentiated"),
        (lambda logits: np.asarray(logits).sum(), None, "metric cannot be traced.* jax.numpy"),
        (lambda logits: logits[3:].sum(), None, "Prompt 0: metric .*(empty slice|not at all)"),
        ("blocks.0", None, "metric must be a function"),
        ([difference], None, "2 prompts and 1 metrics"),
        (difference, {"norm": Hook(lambda x, *_: looping(x))}, "hook.* cannot be differentiated"),
    ],
)
def test_what_has_no_gradient_is_refused_before_compiling(llm, compiles, metric, hooks, message):
    with pytest.raises(SettingError, match=message):
        llm.gradients(PROMPTS, metric, "blocks.1.mlp", hooks)
    assert compiles == []


def test_an_index_out_of_range_is_refused_and_one_in_an_array_is_followed(llm):
    for index, message in [
        ((-1, 512), "the token id 512"),
        ((5, 0), "position 5"),
        ((-4, 0), "position -4"),
    ]:
        with pytest.raises(SettingError, match=f"Prompt 0: metric reads {message}, but"):
            llm.gradients(PROMPTS, lambda logits, index=index: logits[index], "blocks.1.mlp")
    ids = jnp.array([3, 7])
    metrics = lambda x: x[-1, 7], lambda x: x[-1, ids[1]], lambda x: x[-1, ids][1]
    expected, *others = (llm.gradients(LONG, m, "blocks.1.mlp")["blocks.1.mlp"] for m in metrics)
    assert_close(others, [expected] * 2)


def test_nan_is_refused(llm):
    with pytest.raises(NumericalError, match="The metric or its gradient is NaN"):
        llm.gradients(LONG, lambda logits: jnp.sqrt(0 * logits[-1, 3]), "blocks.1.mlp")
    with pytest.raises(NumericalError, match=r"gradient at blocks\.1\.mlp is NaN"):
        llm.gradients(LONG, difference, "blocks.1.mlp", {"norm": lambda x: x + jnp.sqrt(0 * x)})
    assert llm.gradients([], difference, "norm") == []


@pytest.mark.parametrize("mesh", ["tensor=1", "stage=2,tensor=4"])
def test_no_weight_is_copied_for_the_backward_pass(tmp_path, mesh):
    folder = write_model(tmp_path, {"hidden_size": 256, "intermediate_size": 512})
    model = load(folder, mesh=mesh, max_seq_len=64)._engine.programs.snapshot().repeated
    shapes = backward.Shapes.of(model, (), InputBatch(np.ones((1, 1), np.int32), None, ()))
    kept = backward.Passes(shapes, ("embed",), False).residual_bytes
    assert 0 < kept < 256 * 512 * 4 / model.backend.mesh.shape["tensor"]


@pytest.mark.parametrize(
    ("mesh", "sites", "checkpointed"),
    [
        ("data=2,tensor=4", ["blocks.*.mlp", "blocks.*.attention.k", "embed", "norm"], False),
        slow("tensor=1", ["blocks.*"], True),
        slow("tensor=3", ["blocks.5.attention.pattern"], False),
        slow("tensor=1", ["norm"], False),
    ],
)
def test_blocks_that_share_their_programs_give_the_gradients_of_one_whole_pass(
    tmp_path, monkeypatch, mesh, sites, checkpointed
):
    layers = {"model_type": "smollm3", "num_hidden_layers": 6, "no_rope_layers": [1, 0] * 3}
    llm = load(write_model(tmp_path, LLAMA | layers), mesh=mesh, max_seq_len=64)
    hooks = {"blocks.3.attention.heads": Hook(HOOKS[HOOKED].fn, np.tile(GAINS, 15), True)}
    expected = llm.gradients(PROMPTS * 15, METRICS * 15, sites, hooks)  # rows for each replica
    monkeypatch.setattr(backward, "FEWEST_ALIKE", 2)
    monkeypatch.setattr(backward, "passes", backward.Passes)
    monkeypatch.setattr(gradients, "_RESIDUALS_SHARE", 0 if checkpointed else 1)
    jax.tree.map(assert_close, llm.gradients(PROMPTS * 15, METRICS * 15, sites, hooks), expected)


def test_a_deeper_model_has_no_more_to_compile_but_for_a_block_that_differs(llm):
    def programs(blocks):
        model = llm.model.copy()
        model.blocks = nnx.List(blocks)
        shapes = backward.Shapes.of(model, (), InputBatch(np.ones((1, 4), np.int32), None, ()))
        sites = tuple(f"blocks.{j}.mlp" for j in range(len(blocks)))
        segments = backward.Passes(shapes, sites, False).segments
        return [len(str(t.jaxpr).splitlines()) for segment in segments for t in segment.traced]

    block, edited = llm.model.blocks[0], llm.model.copy().blocks[0]
    edited.mlp.down = nnx.Sequential(edited.mlp.down)
    assert (shallow := programs([block] * 16)) == programs([block] * 80)
    assert len(programs([block] * 16 + [edited] + [block] * 16)) == len(shallow) + 2
    other = llm.model.copy().blocks[0]
    other.attention.layers = (dataclasses.replace(other.attention.layers[0], window=2),)
    assert len(programs([block, block, other] * 20)) == len(shallow) + 2


@pytest.mark.slow
def test_a_quantised_base_with_an_adapter_equals_its_merged_float_weights(tmp_path, monkeypatch):
    quantised = load(
        write_model(tmp_path / "base", {"max_position_embeddings": 256}),
        quantize="int4",
        mesh="tensor=2",
    )
    quantised.add_adapter(rank=2, targets="q,down")
    for path, lora in quantised.model.lora_weights().items():
        lora.b[...] = 0.1 * noise(path, lora.b.shape)
    found = quantised.gradients(PROMPTS, METRICS, "blocks.*.attention.heads")
    quantised.save(tmp_path / "merged", to="hf")
    monkeypatch.setattr(gradients, "_RESIDUALS_SHARE", 0)  # as if memory were short
    expected = load(tmp_path / "merged").gradients(PROMPTS, METRICS, "blocks.*.attention.heads")
    jax.tree.map(assert_close, found, expected)
