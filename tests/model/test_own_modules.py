"""Padding in `model(tokens)`, and a user's own `__call__`, which is used or refused by name."""

import numpy as np
import pytest
from flax import nnx
from support import assert_close, load, random_ids, slow

import jaxllama

IDS = random_ids(6)


def test_negative_ids_are_padding_wherever_they_stand():
    llm = load()
    rows = np.array([[-1, -1, *IDS], [*IDS[:2], -5, *IDS[2:], -1]])
    logits = np.asarray(llm.model(rows))
    for row, own in zip(rows, logits, strict=True):
        assert_close(own[row >= 0], llm.logits(IDS))
        assert not own[row < 0].any()


@pytest.mark.parametrize(("tokens", "message"), [(IDS, "shape"), ([[0.5]], "integers")])
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(jaxllama.Error, match=message):
        load().model(tokens)


def override(model, path):
    """Gives the module a class of its own, whose `__call__` doubles the result."""
    module = dict(nnx.iter_modules(model))[path]

    class Doubled(type(module)):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module.__class__ = Doubled
    return module


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (("blocks", 0), r"blocks\.0: the block"),
        (("blocks", 0, "attention"), r"blocks\.0: attention"),
        (("blocks", 0, "attention", "k"), r"blocks\.0: attention\.k"),
        (("blocks", 0, "attention", "out"), r"blocks\.0: attention\.out"),
        (("blocks", 1, "mlp", "up"), r"blocks\.1: mlp\.up"),
    ],
)
def test_a_call_that_the_pass_would_skip_is_refused_by_name(path, name):
    llm = load()
    override(llm.model, path)
    for call in (llm.model, llm.model.token_logprobs, llm.generate):
        with pytest.raises(jaxllama.Error, match=f"{name} is a Doubled with its own __call__"):
            call([IDS])


def test_a_wrapper_is_refused_by_name():
    attention = (model := load().model).blocks[0].attention
    attention.q = nnx.LoRA(64, 2, 64, base_module=attention.q, rngs=nnx.Rngs(0))
    with pytest.raises(jaxllama.Error, match=r"attention\.q is a LoRA"):
        model([IDS])


@pytest.mark.parametrize(
    ("path", "scaled"),
    [
        (("blocks", 0, "mlp_norm"), ()),
        slow(("blocks", 1, "mlp"), ("down",)),
        slow(("norm",), ()),
        slow(("embed",), ()),
        slow(("unembed",), ()),
    ],
)
def test_a_call_of_ones_own_is_used(path, scaled):
    llm, edited = load(), load()
    override(llm.model, path)
    dict(nnx.iter_modules(edited.model))[(*path, *scaled)].weight[...] *= 2
    assert_close(llm.logits(IDS), edited.logits(IDS))


def test_an_mlps_call_is_refused_only_where_a_site_inside_it_is_used():
    llm = load()
    override(llm.model, ("blocks", 0, "mlp"))
    with pytest.raises(jaxllama.Error, match=r"mlp is a Doubled.*mlp\.hidden"):
        llm.activations(IDS, ["blocks.0.mlp.hidden"])


def test_the_models_own_call_serves_only_when_it_is_called():
    llm, expected = load(), 2 * load().logits(IDS)
    override(llm.model, ())
    assert_close(llm.model([IDS])[0], expected)
    for call in (llm.model.token_logprobs, llm.generate):
        with pytest.raises(jaxllama.Error, match="model is a Doubled"):
            call([IDS])


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.inner(x)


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
