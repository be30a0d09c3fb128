"""With `reproducible=True`, every way to a token's logits or log-probability gives its bits."""

import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from checkpoint.checkpoint_files import edit_json, edit_safetensors
from numpy.testing import assert_array_equal
from support import REFERENCE, ROOT, TINY, assert_close, load, random_ids, users_environment
from training.adapter_files import write_peft

import jaxllama
from jaxllama import ops

OPTIONS = {"ignore_eos": True, "full_logprobs": True, "seed": 1}


def agrees_with_logits(llm, done):
    logits = llm.logits(done.prompt_tokens + done.tokens)[len(done.prompt_tokens) - 1 : -1]
    return np.array_equal(done.full_logprobs, llm.model.backend.log_softmax(logits))


def agree_with_scores(llm, results):
    scores = llm.score([done.prompt_tokens for done in results], [done.tokens for done in results])
    return [score.logprobs for score in scores] == [done.logprobs for done in results]


def stepped(llm, row):
    cache, parts = llm.new_cache(), []
    for piece in np.split(row, [29, 58, 59]):
        logits, cache = llm.step([piece], cache)
        parts.append(np.asarray(logits)[0])
    return np.concatenate(parts)


def assert_same(got, expected):
    """As far as `got` goes."""
    count = len(got.tokens)
    assert (got.tokens, got.logprobs) == (expected.tokens[:count], expected.logprobs[:count])
    assert_array_equal(got.full_logprobs, expected.full_logprobs[:count])


def crowd(seed):
    """Prompts that share beginnings, and that outgrow a small pool as they run."""
    rng, shared = np.random.default_rng(seed), random_ids(48, seed)
    lengths = rng.integers(17, 48, 6), rng.integers(1, 12, 6)
    prompts = [shared[:a] + random_ids(b, seed + 1) * 2 for a, b in zip(*lengths, strict=True)]
    # The second soon repeats itself, which gives "lookup" something to guess.
    styles = {"temperature": 0.7}, {"temperature": 0, "repetition_penalty": 0.1}
    return [
        {"prompt": prompt, "max_gen_len": int(rng.integers(100, 130)), "seed": i, **styles[i % 2]}
        for i, prompt in enumerate([*prompts, random_ids(270, seed)])
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "draft"), [(None, "lookup"), ("int4", TINY)], ids=["", "int4"]
)
def test_a_token_has_the_same_bits_however_it_is_reached(steps, monkeypatch, quantize, draft):
    settings = {"dtype": "bfloat16", "quantize": quantize, "max_seq_len": 400, "cache_tokens": 400}
    plain = load(reproducible=True, **settings)
    guessing = load(reproducible=True, draft=draft, **settings)
    monkeypatch.setattr("jaxllama.engine.speculation.worthwhile", lambda *_: 3)
    for seed in range(2):
        requests = crowd(seed)
        steps.clear()
        alone = [plain.generate([request], **OPTIONS)[0] for request in requests]
        assert any(s.extra_steps for step in steps for s in step.rows)
        assert all(agrees_with_logits(plain, done) for done in alone)
        assert agree_with_scores(plain, alone)

        for llm in (plain, guessing):
            steps.clear()
            together = llm.generate(requests, **OPTIONS)
            for got, expected in zip(together, alone, strict=True):
                assert len(got.tokens) == len(expected.tokens)
                assert_same(got, expected)
            batches = [step.rows for step in steps]
            assert any(s.row.was_preempted for step in batches for s in step)
            assert any(
                not s.reaches_last_token for step in batches for s in step
            )  # a prompt was cut
            assert any(len({s.decoding for s in step}) == 2 for step in batches)
            assert any(done.timing.cached_tokens for done in together)
        assert any(done.timing.acceptance_rate for done in together)

    (uncached,) = plain.generate([requests[1] | {"max_gen_len": 3}], use_cache=False, **OPTIONS)
    assert_same(uncached, alone[1])
    row = random_ids(60)
    assert_array_equal(stepped(plain, row), plain.logits(row))
    (trained_on,) = plain.model.token_logprobs([alone[0].prompt_tokens + alone[0].tokens])
    assert trained_on[-len(alone[0].tokens) :].tolist() == alone[0].logprobs


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_bits_differ_without_it(quantize):
    llm = load(dtype="float32", quantize=quantize)  # 16 bits can hide a tiny difference
    assert not agrees_with_logits(llm, llm.generate(random_ids(20), max_gen_len=40, **OPTIONS))


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """An OLMo with LayerNorm's gains, every bias, clipping and scaled logits."""
    folder = shutil.copytree(REFERENCE / "olmo-clipped", tmp_path_factory.mktemp("olmo") / "model")
    options = ["include_bias", "layer_norm_with_affine", "bias_for_layer_norm", "scale_logits"]
    edit_json(folder / "config.json", **dict.fromkeys(options, True))
    block = {"att_proj.bias": 192, "attn_out.bias": 64, "ff_proj.bias": 320, "ff_out.bias": 64}
    block |= {f"{n}_norm.{leaf}": 64 for n in ("attn", "ff") for leaf in ("weight", "bias")}
    sizes = {f"blocks.{i}.{name}": size for i in range(2) for name, size in block.items()}
    sizes |= {"ln_f.weight": 64, "ln_f.bias": 64, "ff_out.bias": 512}
    rng = np.random.default_rng(0)
    added = {f"model.transformer.{n}": rng.normal(size=s).astype("f2") for n, s in sizes.items()}
    edit_safetensors(folder / "model.safetensors", added)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_olmo", "settings"),
    [
        (True, {"dtype": "float32", "mesh": "tensor=3"}),
        (
            False,
            {
                "dtype": "float16",
                "mesh": "data=2,stage=2",
                "quantize": "int8",
                "cache_dtype": "int8",
            },
        ),
    ],
    ids=["olmo", "int8"],
)
def test_other_models_with_an_adapter(biased, tmp_path, is_olmo, settings):
    source = biased if is_olmo else TINY
    write_peft(tmp_path, source)
    llm = load(source, adapter=tmp_path, reproducible=True, **settings)
    prompts = [random_ids(length) for length in (40, 33, 45)]
    together = llm.generate(prompts, max_gen_len=12, **OPTIONS)
    assert all(agrees_with_logits(llm, done) for done in together)
    assert agree_with_scores(llm, together)
    if is_olmo:
        usual = load(source, adapter=tmp_path, **settings)
        assert_close(llm.logits(prompts[0]), usual.logits(prompts[0]))


@pytest.mark.slow
def test_gradients_are_those_without_it(biased):
    def gradient(reproducible):
        model = load(biased, mesh="tensor=2", cache_dtype="int8", reproducible=reproducible).model
        tokens = np.array([random_ids(9)])
        loss = jax.grad(lambda m: m.backend.logprobs_of(m(tokens), tokens).mean())
        return jax.tree.leaves(jax.jit(loss)(model))

    for got, expected in zip(gradient(True), gradient(False), strict=True):
        assert np.any(expected)
        assert_close(got, expected)


_AS_A_USER = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from engine.test_reproducible import OPTIONS, agree_with_scores, load, random_ids
llm = load(sys.argv[1], dtype="bfloat16", reproducible=True)
done = llm.generate(random_ids(20), max_gen_len=12, temperature=0, **OPTIONS)
print(agree_with_scores(llm, [done]))
"""


@pytest.mark.slow
def test_with_all_of_xlas_optimisations_and_three_threads(biased):
    env = users_environment() | {"JAXLLAMA_NUM_THREADS": "3", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", _AS_A_USER, biased]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_it_is_refused_before_any_file_is_read(monkeypatch):
    with pytest.raises(jaxllama.Error, match="reproducible must be true or false, got 'no'"):
        load("missing", reproducible="no")
    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", "none")
    with pytest.raises(jaxllama.Error, match=r"reproducible=True needs the C\+\+ kernels"):
        load("missing", reproducible=True)


def test_it_is_refused_on_gpus():
    mesh = types.SimpleNamespace(local_devices=[types.SimpleNamespace(platform="gpu")])
    with pytest.raises(jaxllama.Error, match=r"reproducible=True is only for CPUs.*JAX_PLATFORMS"):
        ops.reproducible_variant(mesh)
