"""The other features, on mixtures of experts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_models import MIXED, NARROW, numpy_logits, random_tensors
from support import assert_close, load, log_softmax, random_ids, slow

import jaxllama
from convert import convert
from jaxllama.checkpoint import QuantizedTensor, open_checkpoint, stored_formats
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.lazy import whole

IDS = random_ids(30)
MODELS = {"narrow": NARROW, "mixed": MIXED}
UNEVEN = "stage=2,tensor=3"


def values_of(tensor):
    """By the formulas in docs/quantization.md."""
    if not isinstance(tensor, QuantizedTensor):
        return whole(tensor)
    arrays = {key: whole(array).astype(np.float64) for key, array in tensor.arrays.items()}
    if "zeros" not in arrays:
        return arrays["codes"] * arrays["scales"] * arrays.get("gains", 1)
    groups = np.broadcast_to(whole(tensor.arrays["groups"])[..., None, :], tensor.shape)
    zeros, scales = (np.take_along_axis(arrays[key], groups, -1) for key in ("zeros", "scales"))
    return (arrays["codes"] - zeros / 8) * scales


def digest(folder):
    stored = open_checkpoint(folder)
    return fingerprint(stored.config, stored.tensors.items(), np.dtype("float32"))


@pytest.mark.parametrize(
    ("name", "mesh", "quantize"),
    [
        ("narrow", "tensor=3", "int4"),
        slow("mixed", UNEVEN, "int4"),
        slow("mixed", UNEVEN, "int8"),
        slow("narrow", "tensor=1", "int8"),
    ],
)
def test_quantised_experts_run_and_save_as_they_were_rounded(
    folder_of, name, mesh, quantize, tmp_path
):
    config = MODELS[name]
    converted = convert(folder_of(config), tmp_path / "converted", quantize=quantize)
    stored, original = open_checkpoint(converted), random_tensors(config)
    rounded = {key: values_of(tensor) for key, tensor in stored.tensors.items()}
    formats = stored_formats(stored)
    assert "blocks.1.mlp.router.weight" not in formats
    for key in (f"blocks.1.mlp.experts.{matrix}.weight" for matrix in ("gate", "up", "down")):
        assert formats[key].name == quantize
        assert np.std(rounded[key] - original[key]) < 0.15 * {"int4": 0.1, "int8": 0.01}[quantize]

    llm = load(folder_of(config), mesh=mesh, quantize=quantize)
    assert_close(llm.model([IDS])[0], numpy_logits(config, rounded, IDS))
    llm.save(tmp_path / "saved")
    assert digest(tmp_path / "saved") == digest(converted)


@pytest.mark.parametrize(("name", "mesh"), [("mixed", UNEVEN), ("narrow", "tensor=3")])
def test_floats_are_saved_as_they_were_loaded(folder_of, name, mesh, tmp_path):
    load(folder_of(MODELS[name]), mesh=mesh).save(tmp_path / "saved")
    assert digest(tmp_path / "saved") == digest(folder_of(MODELS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_random_experts_are_the_same_on_every_mesh(folder_of, quantize):
    one, split = (
        load(folder_of(MIXED), mesh=mesh, quantize=quantize, random_weights=True).model
        for mesh in ("tensor=1", UNEVEN)
    )
    assert_close(one([IDS]), split([IDS]))
    first, second, *_ = jax.tree.leaves(one.blocks[1].mlp.experts.up)[0]
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("mesh", ["tensor=1", slow(UNEVEN)])
def test_the_routers_logits_are_a_site_that_steers_the_choice(folder_of, mesh):
    """Banning the last expert gives the model that never had it."""
    tensors, site, found = random_tensors(MIXED), "blocks.1.mlp.router", {}
    fewer = {key: x[:3] for key, x in tensors.items() if key.startswith(site)}
    numpy_logits(MIXED, tensors | fewer, IDS, found)
    assert not np.allclose(
        numpy_logits(MIXED, tensors | fewer, IDS), numpy_logits(MIXED, tensors, IDS)
    )
    ban = jaxllama.Hook(lambda x, position, last: jnp.where(jnp.arange(4) == last, -jnp.inf, x), 3)
    sites = [*found, "blocks.0.mlp.hidden"]
    got = load(folder_of(MIXED), mesh=mesh).activations(IDS, sites, hooks={site: ban})
    assert_close(got[site][:, :3], found[site])
    assert_close(got["blocks.2.mlp.router"], found["blocks.2.mlp.router"])
    assert got["blocks.0.mlp.hidden"].shape == (30, 96)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("blocks.1.mlp.hidden", "That layer is a mixture of experts.*'blocks.1.mlp.router'"),
        ("blocks.0.mlp.router", "That layer is dense.*'blocks.0.mlp.hidden'"),
        ("blocks.3.mlp.router", "'blocks.0' to 'blocks.2'.*'blocks.N.mlp.router'"),
    ],
)
def test_a_site_of_the_other_kind_of_layer_is_refused(folder_of, site, message):
    with pytest.raises(jaxllama.Error, match=f"no site '{site}'.*{message}"):
        load(folder_of(MIXED)).activations(IDS, site)


@pytest.mark.slow
def test_the_pattern_shows_the_chunks(folder_of):
    site, chunk = "blocks.0.attention.pattern", np.arange(30) // 12
    seen = load(folder_of(MIXED)).activations(IDS, site)[site].sum(1) > 0
    np.testing.assert_array_equal(seen, np.tril(chunk == chunk[:, None]))


@pytest.mark.slow
def test_a_draft_model_changes_no_token(folder_of):
    small = dataclasses.replace(
        NARROW, dim=8, n_layers=1
    )  # or its drafts would not be worth making
    with load(folder_of(MIXED), draft=folder_of(small)) as llm:
        done = llm.generate(IDS[:20], temperature=0, max_gen_len=12, ignore_eos=True)
        known = llm.tokenizer.vocab_size
    logits = numpy_logits(MIXED, random_tensors(MIXED), IDS[:20] + done.tokens)
    assert done.timing.guessed_tokens > 0
    assert done.tokens == logits[19:-1, :known].argmax(1).tolist()


@pytest.mark.slow
def test_one_superposed_draft_is_greedy_decoding(folder_of):
    (draft,) = load(folder_of(MIXED)).superpose(IDS[:21], n_drafts=1, max_gen_len=6).alive
    logits = numpy_logits(MIXED, random_tensors(MIXED), IDS[:21] + draft.tokens)
    assert draft.tokens == logits[20:-1].argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixed", {"mesh": "tensor=3"}),
        ("narrow", {"dtype": "bfloat16", "quantize": "int4"}),
        ("narrow", {"dtype": "bfloat16", "mesh": "tensor=3"}),
    ],
)
def test_reproducible_logprobs_are_the_same_bits_in_any_batch(folder_of, name, settings):
    options = {"max_gen_len": 5, "ignore_eos": True, "temperature": 0}
    with load(folder_of(MODELS[name]), reproducible=True, **settings) as llm:
        done = llm.generate([IDS[:21], random_ids(50), random_ids(3)], **options)[0]
        llm.free_cache()
        assert llm.generate(IDS[:21], **options).logprobs == done.logprobs
        assert llm.score(IDS[:21] + done.tokens).logprobs[-5:] == done.logprobs
    if "dtype" not in settings:
        logits = numpy_logits(MIXED, random_tensors(MIXED), IDS[:21] + done.tokens)
        assert_close(done.logprobs, log_softmax(logits)[range(20, 25), done.tokens])


def test_an_image_is_refused_by_name_however_large():
    photo = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**21}}
    with pytest.raises(jaxllama.Error, match="has image input"):
        load().chat([{"role": "user", "content": [photo]}])
    with pytest.raises(jaxllama.Error, match="images"):
        load().score({"prompt": "What is this?", "images": ["cat.png"]})


@pytest.mark.parametrize("site", ["blocks.0.mlp.hidden", "blocks.1.mlp.router"])
def test_a_site_is_refused_once_a_layer_of_the_other_kind_is_in_its_place(folder_of, site):
    blocks = (llm := load(folder_of(MIXED))).model.blocks
    blocks[0], blocks[1] = blocks[1], blocks[0]
    with pytest.raises(jaxllama.Error, match=f"no site .{site}.. That layer is"):
        llm.logits(IDS, hooks={site: lambda x: 0 * x})


def test_a_notebook_shows_the_experts(folder_of):
    assert "1 of 4 experts" in load(folder_of(MIXED))._repr_html_()
