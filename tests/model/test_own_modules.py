"""Users' own modules, and dropped and repeated blocks, against a model in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_models import MIXED, NARROW, numpy_logits, random_tensors, write_converted
from flax import nnx
from small_models import write_model
from support import assert_close, load, log_softmax, random_ids, slow

import jaxllama

IDS = random_ids(20)
DENSE = dataclasses.replace(NARROW, moe=None, n_layers=3, ffn_dim=100)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_converted(tmp_path_factory.mktemp("dense"), DENSE)


class Wrapper(nnx.Module):
    def __init__(self, inner, call=lambda inner, x: inner(x)):
        self.inner, self.call = inner, call

    def __call__(self, x):
        return self.call(self.inner, x)


def scaled(module, factor):
    return Wrapper(module, lambda inner, x: factor * inner(x))


def override(module, factor=2):
    class Scaled(type(module)):
        def __call__(self, *arguments):
            return factor * super().__call__(*arguments)

    module.__class__ = Scaled


def assert_generates_as(llm, config, tensors):
    """Two rows share the steps, so a module that mixed them would show."""
    prompts = [IDS, IDS[5:12]]
    results = llm.generate(prompts, max_gen_len=4, ignore_eos=True, temperature=0)
    for prompt, done in zip(prompts, results, strict=True):
        logits = numpy_logits(config, tensors, prompt + done.tokens)[len(prompt) - 1 : -1]
        assert done.tokens == logits.argmax(1).tolist()
        assert_close(done.logprobs, log_softmax(logits).max(1))


def with_layers(layers):
    """The config and tensors of a model that is stored with these layers of DENSE."""
    config, tensors = dataclasses.replace(DENSE, n_layers=len(layers)), random_tensors(DENSE)
    moved = {
        name.replace(f"blocks.{old}.", f"blocks.{new}."): tensor
        for new, old in enumerate(layers)
        for name, tensor in tensors.items()
        if name.startswith(f"blocks.{old}.")
    }
    return config, {n: x for n, x in tensors.items() if "blocks" not in n} | moved


@pytest.mark.parametrize("mesh", ["tensor=3", slow("data=2,tensor=4")])
def test_each_kind_of_module_can_be_subclassed_wrapped_or_replaced(dense, mesh):
    llm, tensors, rngs = load(dense, mesh=mesh), random_tensors(DENSE), nnx.Rngs(0)
    model, (first, second, third) = llm.model, llm.model.blocks

    def scale(factor, *paths):
        tensors.update({f"{path}.weight": factor * tensors[f"{path}.weight"] for path in paths})

    for module in (first.attention, first.attention.k, first.mlp_norm, first.mlp.down, model.norm):
        override(module, 1.25)
    scale(1.25, "norm", *(f"blocks.0.{n}" for n in ("attention.out", "attention.k", "mlp_norm")))
    scale(1.25, "blocks.0.mlp.down")

    second.mlp, second.attention.out = scaled(second.mlp, 0.5), scaled(second.attention.out, 0.5)
    model.embed, model.unembed = scaled(model.embed, 0.5), scaled(model.unembed, 0.5)
    scale(0.5, "blocks.1.mlp.down", "blocks.1.attention.out", "embed", "unembed")
    second.attention, model.blocks[1] = Wrapper(second.attention), Wrapper(second)

    third.attention.q = lora = nnx.LoRA(64, 2, 64, base_module=third.attention.q, rngs=rngs)
    lora.lora_b[...] += 0.1
    tensors["blocks.2.attention.q.weight"] += np.asarray(lora.lora_a[...] @ lora.lora_b[...]).T
    third.attention.v = nnx.Linear(64, 32, use_bias=False, rngs=rngs)
    tensors["blocks.2.attention.v.weight"] = third.attention.v.kernel[...].T
    third.mlp.down = nnx.Linear(100, 64, use_bias=False, rngs=rngs)
    tensors["blocks.2.mlp.down.weight"] = third.mlp.down.kernel[...].T
    third.attention_norm = nnx.RMSNorm(64, epsilon=DENSE.norm_eps, rngs=rngs)
    tensors["blocks.2.attention_norm.weight"] = np.ones(64)

    assert model.cache_layers() == 3
    assert_generates_as(llm, DENSE, tensors)
    # The sites inside a wrapper are still there.
    scale(3, "blocks.1.attention.v")
    hooked = model([IDS], hooks={"blocks.1.attention.v": lambda v: 3 * v})
    assert_close(hooked[0], numpy_logits(DENSE, tensors, IDS))


@pytest.mark.slow
def test_a_router_and_a_shared_expert_can_be_wrapped(tmp_path):
    llm, tensors = load(write_converted(tmp_path, MIXED), mesh="tensor=3"), random_tensors(MIXED)
    mlp = llm.model.blocks[1].mlp
    mlp.router, mlp.shared = scaled(mlp.router, -1), scaled(mlp.shared, -1)
    for path in ("router", "shared.down"):
        tensors[f"blocks.1.mlp.{path}.weight"] *= -1
    assert_generates_as(llm, MIXED, tensors)
    override(mlp.experts.up)
    with pytest.raises(jaxllama.Error, match=r"blocks\.1: mlp\.experts\.up is a Scaled"):
        llm.generate(IDS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_biases_and_the_norms_of_queries_and_keys_are_kept(family, tmp_path):
    options = {"model_type": family, "attention_bias": True, "tie_word_embeddings": True}
    llm = load(write_model(tmp_path, options), mesh="tensor=3", max_seq_len=128)
    block, expected = llm.model.blocks[0], llm.model([IDS])
    for name in ("q", "out", "q_norm", "k_norm"):
        setattr(block.attention, name, Wrapper(getattr(block.attention, name)))
    block.attention_norm, llm.model.embed = Wrapper(block.attention_norm), Wrapper(llm.model.embed)
    assert_close(llm.model([IDS]), expected)


def test_blocks_can_be_dropped_and_repeated(dense):
    llm = load(dense)
    first, _, third = llm.model.blocks
    stream = llm.stream(IDS, max_gen_len=9, ignore_eos=True)
    next(stream)
    old = llm.new_cache()
    twice = Wrapper(third, lambda block, x: block(block(x)))
    llm.model.blocks = nnx.List([first, twice, first])
    with pytest.raises(jaxllama.Error, match=r"4 layers of attention.*another call is open"):
        llm.generate(IDS)
    stream.close()
    assert_generates_as(llm, *with_layers([0, 2, 2, 0]))
    with pytest.raises(jaxllama.Error, match="more attention layers than this KV cache"):
        llm.step([IDS], old)
    with pytest.raises(jaxllama.Error, match=r"blocks\.1: .* passes the site mlp twice"):
        llm.activations(IDS, "blocks.1.mlp")


@pytest.mark.slow
@pytest.mark.parametrize("layers", [[2], [0, 1, 1, 2], []])
def test_every_call_follows_the_blocks_as_they_are(dense, layers):
    llm, (config, tensors) = load(dense, mesh="tensor=2"), with_layers(layers or [0])
    llm.model.blocks = nnx.List([llm.model.blocks[i] for i in layers])
    if not layers:
        for path in ("attention.out", "mlp.down"):
            tensors[f"blocks.0.{path}.weight"] *= 0
    expected = numpy_logits(config, tensors, IDS)
    assert_close(llm.step([IDS], llm.new_cache())[0][0], expected)
    assert_close(llm.model.token_logprobs([IDS])[0], log_softmax(expected)[range(19), IDS[1:]])
    assert len(llm.hidden_states(IDS)) == len(layers) + 1


def mean_so_far(v, x):
    return jnp.cumsum(v(x), axis=1).repeat(2, axis=2) / jnp.arange(1, x.shape[1] + 1)[:, None]


def test_a_module_that_mixes_tokens_gets_whole_rows(dense):
    llm = load(dense)
    llm.model.blocks[1].attention = Wrapper(llm.model.blocks[1].attention.v, mean_so_far)
    # So does attention with queries of zero, and an output matrix that only orders the features.
    tensors = random_tensors(DENSE)
    tensors["blocks.1.attention.q.weight"] *= 0
    feature = np.arange(64) // 2
    tensors["blocks.1.attention.out.weight"] = np.eye(64)[feature // 16 * 32 + feature % 16]
    assert_generates_as(llm, DENSE, tensors)
    assert_close(llm.logits([IDS[:4], IDS])[1], numpy_logits(DENSE, tensors, IDS))
    with pytest.raises(jaxllama.Error, match="attention is a Wrapper that mixes tokens"):
        llm.step([IDS], llm.new_cache())


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: x.at[:, -1].set(0),
        slow(lambda f, x: x.at[0].set(0)),
        slow(lambda f, x: x - x.mean(1, keepdims=True)),
    ],
)
def test_a_module_that_would_read_padding_or_other_prompts_is_refused(dense, call):
    llm = load(dense)
    llm.model.blocks = nnx.List([Wrapper(None, call)])
    for run in (llm.generate, llm.logits):
        with pytest.raises(jaxllama.Error, match=r"blocks\.0 depends on later tokens or on its"):
            run(IDS)


class Gains(nnx.Module):
    def __init__(self):
        self.learnt, self.fixed, self.seen = nnx.Param(2.0), {"all": [1.0]}, []

    def __call__(self, x):
        self.seen.append(x)
        return x * self.learnt * sum(self.fixed["all"])


def test_python_values_in_a_module_reach_the_next_call(dense, compiles):
    llm = load(dense)
    llm.model.blocks = nnx.List([gains := Gains()])
    embedded = random_tensors(DENSE)["embed.weight"][IDS]

    def assert_gain(gain):
        assert_close(llm.activations(IDS, "blocks.0")["blocks.0"], gain * embedded)
        assert_close(llm.model([IDS], capture="blocks.0")[1]["blocks.0"][0], gain * embedded)

    assert_gain(2)
    gains.fixed["all"].append(3.0)
    assert_gain(8)
    compiles.clear()
    assert_gain(8)
    assert not compiles


def test_a_new_param_is_split_like_the_one_that_it_replaces(dense):
    mlp = load(dense, mesh="tensor=2").model.blocks[0].mlp
    x, weight = np.ones((1, 64), np.float32), np.arange(6400, dtype=np.float32).reshape(100, 64)
    for new in (nnx.Param(weight), weight):
        mlp.up.weight = new
        assert_close(mlp.up(x), x @ weight.T)
    with pytest.raises(jaxllama.Error, match="new bias must replace one of the same shape"):
        mlp.up.bias = nnx.Param(np.ones(100))


@pytest.mark.parametrize(
    ("name", "call", "layers"),
    [
        ("mlp", lambda f, x: f(x.reshape(-1, 64)).reshape(x.shape), 3),
        ("mlp", lambda f, x: nnx.jit(lambda f, x: f(x))(f, x), 3),
        ("mlp", lambda f, x: jax.nn.softmax(f(x)).at[..., 3].set(0), 3),
        ("mlp", lambda f, x: jnp.where(x > jax.lax.top_k(x, 5)[0][..., -1:], x, 0), 3),
        ("mlp", lambda f, x: f(x) - x.mean(1, keepdims=True), None),
        ("mlp", lambda f, x: f(jnp.roll(x, 1, axis=1)), None),
        ("mlp", lambda f, x: f(x) - x.mean(0), None),
        ("mlp", lambda f, x: x.at[:, 0].set(0), None),
        ("mlp", lambda f, x: x + np.ones((256, 64))[: x.shape[1]], None),
        ("attention", lambda f, x: 0 * x, 2),
        ("attention", lambda f, x: f(x) + f(-x), 4),
        ("attention", lambda f, x: nnx.remat(lambda f, x: f(x))(f, x), None),
        ("attention", lambda f, x: f(x.swapaxes(0, 1)).swapaxes(0, 1), None),
    ],
)
def test_the_cache_has_a_layer_for_each_call_of_attention(dense, name, call, layers):
    block = (model := load(dense).model).blocks[1]
    setattr(block, name, Wrapper(getattr(block, name), call))
    assert model.cache_layers() == layers


def test_a_jitted_wrapper_cannot_bring_a_trace_of_whole_rows_to_a_step(dense):
    llm, call = load(dense), jax.jit(lambda block, x: block(x))
    llm.model.blocks[0] = Wrapper(llm.model.blocks[0], call)
    jax.eval_shape(llm.model, np.ones((1, 8), np.int32))
    assert llm.model.cache_layers() is None


@pytest.mark.parametrize(
    ("mesh", "call", "message"),
    [
        ("tensor=1", lambda f, x: f(x)[..., :5], r"mlp\.up is a Wrapper that must return.*100\)"),
        ("tensor=1", lambda f, x: (f(x), None), "returned a tuple"),
        ("tensor=1", lambda f, x, mask: f(x), "cannot be called with one array.*mask"),
        ("tensor=1", lambda f, x: f(x[..., :5]), "takes 64 features"),
        ("tensor=2", lambda f, x: x @ f.weight[...].T, "only a shard"),
        ("tensor=2", lambda f, x: f(x) / f.weight[...].std(), "reads a weight itself"),
        ("stage=2", lambda f, x: f(x), r"blocks\.0\.mlp\.up is a Wrapper.*without 'stage'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dense, mesh, call, message, compiles):
    llm = load(dense, mesh=mesh)
    llm.model.blocks[0].mlp.up = Wrapper(llm.model.blocks[0].mlp.up, call)
    tokens = jnp.asarray(np.array([IDS], np.int32))  # which has a small program of its own
    compiles.clear()
    for run in (llm.model, llm.model.token_logprobs, llm.generate):
        with pytest.raises(jaxllama.Error, match=message):
            run(tokens)
    assert not compiles


def test_a_module_from_elsewhere_must_be_split_as_the_model_is(dense):
    model = load(dense, mesh="tensor=2").model
    mlp, model.blocks[0].mlp = model.blocks[0].mlp, Wrapper(None, lambda _, x: mlp(x))
    with pytest.raises(jaxllama.Error, match=r"mlp is a Wrapper\. The MLP that it calls is no"):
        model([IDS])
    model.blocks[0] = load(dense, mesh="tensor=2", dtype="bfloat16").model.blocks[0]
    with pytest.raises(jaxllama.Error, match=r"blocks\.0.* comes from a model with another"):
        model([IDS])


def test_a_function_is_no_module(dense):
    llm = load(dense)
    with pytest.raises(jaxllama.Error, match="got a Sequential"):
        llm.model.blocks = nnx.Sequential(*llm.model.blocks)
    llm.model.blocks[2].mlp = jnp.zeros_like
    for run in (llm.model, llm.generate):
        with pytest.raises(jaxllama.Error, match=r"blocks\.2\.mlp is a function"):
            run([IDS])


@pytest.mark.parametrize("layers", [[0], [1, 0], [0, 0], [0, 1, 1]])
def test_the_blocks_of_stages_cannot_move(dense, layers):
    llm = load(dense, mesh="stage=2")
    llm.model.blocks = nnx.List([llm.model.blocks[i] for i in layers])
    for run in (llm.model, llm.generate, llm.hidden_states):
        with pytest.raises(jaxllama.Error, match="dropped, repeated or moved"):
            run([IDS])


def test_a_replaced_module_has_no_sites_inside_it(dense):
    model = load(dense).model
    model.blocks[0].mlp = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    model.blocks[1].mlp = Wrapper(model.blocks[1].mlp, lambda mlp, x: x)
    with pytest.raises(jaxllama.Error, match=r"no site .* module of your own has replaced"):
        model([IDS], capture="blocks.0.mlp.gate")
    with pytest.raises(jaxllama.Error, match=r"blocks\.1: .* skips the site mlp\.gate"):
        model([IDS], capture="blocks.*.mlp.gate")


def test_modules_can_be_called_alone_on_a_mesh(dense):
    block, tensors = load(dense, mesh="tensor=3").model.blocks[0], random_tensors(DENSE)
    x = np.random.default_rng(0).standard_normal((1, 1, 64), np.float32)
    weight = {n: tensors[f"blocks.0.attention.{n}.weight"] for n in ("k", "v", "out")}
    assert_close(block.attention.k(x), x @ weight["k"].T)
    assert_close(block.attention.out(x), x @ weight["out"].T)
    heads = (x @ weight["v"].T).reshape(1, 1, 2, 16).repeat(2, axis=2)  # of a token that is alone
    assert_close(block.attention(x), heads.reshape(x.shape) @ weight["out"].T)


def test_the_models_own_call_serves_only_when_it_is_called():
    llm, expected = load(), 2 * load().logits(IDS)
    override(llm.model)
    assert_close(llm.model([IDS])[0], expected)
    for call in (llm.model.token_logprobs, llm.generate):
        with pytest.raises(jaxllama.Error, match="model is a Scaled"):
            call([IDS])


def test_no_part_of_an_adapter_is_lost_to_a_wrapper(tmp_path):
    llm = load()
    llm.add_adapter(2)
    llm.save_adapter(tmp_path / "whole")
    llm.model.blocks[1].mlp = Wrapper(llm.model.blocks[1].mlp)
    with pytest.raises(jaxllama.Error, match=r"adapter to blocks\.1\.mlp\.inner\.down"):
        llm.save_adapter(tmp_path / "moved")
    with pytest.raises(jaxllama.Error, match=r"adapter changes blocks\.1\.mlp\.down"):
        llm.set_adapter(tmp_path / "whole")
    llm.set_adapter(None)
    llm.add_adapter(2, targets="attention")
    assert len(llm.model.lora_weights()) == 4 * llm.config.n_layers
