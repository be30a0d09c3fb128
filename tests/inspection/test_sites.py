"""Each site, and what a hook does there, against transformers."""

import contextlib

import jax.numpy as jnp
import numpy as np
import pytest
from recording import recorded
from small_models import noise, write_model
from support import assert_close, load, log_softmax, random_ids
from torch_models import random_model

from jaxllama import Hook

HEADS, HEAD_DIM, LAYERS = 6, 8, 3
SIZES = {"num_attention_heads": HEADS, "hidden_size": 48, "intermediate_size": 90}
SIZES |= {"num_hidden_layers": LAYERS}
PARTS = ["", ".attention", ".attention.heads", ".mlp", ".mlp.hidden"]
SITES = ["embed", *(f"blocks.{i}{part}" for i in range(LAYERS) for part in PARTS), "norm"]
PATTERNS = [f"blocks.{i}.attention.pattern" for i in range(LAYERS)]
# On four devices, the heads and the MLP are padded and the KV heads are copied.
MESHES = ["tensor=1", "tensor=4", "data=2,stage=2,tensor=2"]
PROMPTS = [random_ids(11), random_ids(29), random_ids(11)[:7] + random_ids(9)]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return folder, random_model(folder, SIZES)


@pytest.fixture(scope="module", params=MESHES)
def llm(request, theirs):
    return load(theirs[0], mesh=request.param, max_seq_len=128)


def their_pass(model, ids, change=lambda site, x: x):
    """The logits and every site, with `change` applied to each site's `(tokens, features)`."""
    import torch

    found, body = {}, model.model
    model.set_attn_implementation("eager")

    def visit(site, x):
        found[site] = np.asarray(change(site, x[0].numpy()), np.float32)
        return torch.tensor(found[site])[None]

    def after(module, site):
        def hook(_, __, out):
            return (visit(site, out[0]), *out[1:]) if isinstance(out, tuple) else visit(site, out)

        stack.enter_context(module.register_forward_hook(hook))

    def before(module, site):
        stack.enter_context(module.register_forward_pre_hook(lambda _, x: visit(site, x[0])))

    with contextlib.ExitStack() as stack, torch.no_grad():
        after(body.embed_tokens, "embed")
        after(body.norm, "norm")
        for i, layer in enumerate(body.layers):
            after(layer, f"blocks.{i}")
            after(layer.self_attn, f"blocks.{i}.attention")
            after(layer.mlp, f"blocks.{i}.mlp")
            before(layer.self_attn.o_proj, f"blocks.{i}.attention.heads")
            before(layer.mlp.down_proj, f"blocks.{i}.mlp.hidden")
        out = model(torch.tensor([ids]), output_attentions=True)
    for i, weights in enumerate(out.attentions):
        found[PATTERNS[i]] = weights[0].numpy().swapaxes(0, 1)
        heads = f"blocks.{i}.attention.heads"
        found[heads] = found[heads].reshape(-1, HEADS, HEAD_DIM)
    return out.logits[0].numpy(), found


def gain(site, features):
    return 1 + 0.2 * noise(site, features)


@recorded("sites", ["scaled"])
def their_sites(_, scratch):
    model = random_model(scratch, SIZES)
    return their_pass(model, PROMPTS[0], lambda site, x: x * gain(site, x.shape[1:]))[1]


def test_every_site_under_hooks_at_all_equals_transformers_recording(tmp_path):
    expected = their_sites("scaled")
    gains = {site: gain(site, expected[site].shape[1:]) for site in SITES}
    hooks = {site: Hook(lambda x, _, own: x * own, gains[site]) for site in SITES}
    llm = load(write_model(tmp_path, SIZES), mesh="tensor=4", max_seq_len=128)
    found = llm.activations(PROMPTS[0], SITES + PATTERNS, hooks)
    for site in SITES + PATTERNS:
        assert_close(found[site], expected[site], err_msg=site)


# Patterns take whole rows, and the others share a flat pass.
@pytest.mark.slow
@pytest.mark.parametrize("sites", [SITES + PATTERNS, SITES[:-6]], ids=["whole", "flat"])
def test_every_site_equals_transformers(theirs, llm, sites):
    for ids, found in zip(PROMPTS, llm.activations(PROMPTS, sites), strict=True):
        expected = their_pass(theirs[1], ids)[1]
        assert list(found) == sites
        for site in sites:
            assert found[site].shape == expected[site].shape
            assert_close(found[site], expected[site])


@pytest.mark.slow
def test_hooks_at_every_site_act_as_in_transformers_in_every_call(theirs, llm):
    """Each prompt is changed from another position on, and each feature by its own factor."""
    firsts, rng = np.array([3, 30, 0]), np.random.default_rng(0)
    plain = their_pass(theirs[1], PROMPTS[0])[1]
    gains = {site: rng.uniform(0.5, 1.3, (3, *plain[site].shape[1:])) for site in SITES}

    def scale(x, position, own):
        return jnp.where(position >= own["first"], x * own["gain"], x)

    hooks = {s: Hook(scale, {"first": firsts, "gain": gains[s]}, per_prompt=True) for s in SITES}
    done = llm.generate(PROMPTS, hooks=hooks, capture=SITES, max_gen_len=3, ignore_eos=True, seed=0)
    rows = [each.prompt_tokens + each.tokens for each in done]
    logits, scores = llm.logits(rows, hooks=hooks), llm.score(rows, hooks=hooks)
    stepped, _ = llm.step([row[:8] for row in rows], llm.new_cache(3), hooks=hooks)
    for i, row in enumerate(rows):
        changed = np.arange(len(row))[:, None] >= firsts[i]
        expected, values = their_pass(
            theirs[1], row, lambda s, x, i=i, at=changed: np.where(at, x * gains[s][i].ravel(), x)
        )
        logprobs = log_softmax(expected)[range(len(row) - 1), row[1:]]
        assert_close(logits[i], expected)
        assert_close(stepped[i], expected[:8])
        assert_close(scores[i].logprobs, logprobs)
        assert_close(done[i].logprobs, logprobs[-3:])
        for site in SITES:
            assert_close(done[i].activations[site], values[site][-4:-1])


@pytest.mark.slow
def test_a_plain_function_ablates_a_head(theirs, llm):
    site = "blocks.1.attention.heads"
    kept = np.arange(HEADS * HEAD_DIM) // HEAD_DIM != 4
    expected, _ = their_pass(theirs[1], PROMPTS[0], lambda s, x: x * kept if s == site else x)
    assert_close(llm.logits(PROMPTS[0], hooks={site: lambda x: x.at[..., 4, :].set(0)}), expected)
