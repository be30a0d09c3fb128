"""`llm.without_adapter()`: the base inside the block, and the same adapter after it."""

import jax
import numpy as np
import pytest
from adapter_files import IDS, TIED, examples, merged_logits, write_peft
from flax import nnx
from support import assert_close, load

import jaxllama
from jaxllama.lora.peft_format import read_adapter
from jaxllama.training import calls


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A tied model, its adapter's folder, and its logits without the adapter and with it."""
    folder = tmp_path_factory.mktemp("adapter")
    products, llm = write_peft(folder, TIED), load(TIED)
    base = llm.logits(IDS)
    llm.set_adapter(folder)
    return llm, folder, base, merged_logits(products, lambda _: 2, TIED)


def variables(llm):
    return [node for _, node in nnx.iter_graph(llm.model) if isinstance(node, nnx.Variable)]


def test_it_is_the_base_inside_and_the_same_variables_after(adapted):
    llm, _, base, expected = adapted
    before = variables(llm)
    with pytest.raises(KeyError), llm.without_adapter():
        with llm.without_adapter():
            np.testing.assert_array_equal(llm.logits(IDS), base)
        assert_close(llm.model([IDS])[0], base)
        raise KeyError
    assert list(map(id, variables(llm))) == list(map(id, before))
    assert_close(llm.logits(IDS), expected)


def test_blocks_may_end_in_any_order(adapted):
    llm, _, base, expected = adapted
    first, second = llm.without_adapter(), llm.without_adapter()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        np.testing.assert_array_equal(llm.logits(IDS), base)
    assert_close(llm.logits(IDS), expected)


def test_a_second_round_compiles_nothing(adapted):
    llm, traces = adapted[0], []
    traced = jax.jit(lambda model: traces.append(len(model.lora_weights())))

    def both():
        llm.logits(IDS), traced(llm.model)
        with llm.without_adapter():
            llm.logits(IDS), traced(llm.model)
        return len(llm._engine.programs.compiled)

    assert both() == both()
    assert traces == [16, 0]


def test_calls_that_would_lose_an_adapter_are_refused_inside(adapted, tmp_path):
    llm, folder, _, expected = adapted
    with llm.without_adapter():
        for call, arguments in [
            ("set_adapter", [folder]),
            ("set_adapter", [None]),
            ("add_adapter", []),
            ("save_adapter", [tmp_path]),
            ("finetune", [examples(4)]),
        ]:
            with pytest.raises(jaxllama.Error, match=f"{call} cannot run inside"):
                getattr(llm, call)(*arguments)
    assert_close(llm.logits(IDS), expected)


def test_an_adapter_that_another_thread_finishes_meanwhile_is_kept(adapted):
    llm, folder, base, expected = adapted
    before = llm.model.tied_lora
    with llm.without_adapter():
        calls.install(llm._engine, read_adapter(folder, llm.config))
        np.testing.assert_array_equal(llm.logits(IDS), base)
    assert llm.model.tied_lora is not before
    assert_close(llm.logits(IDS), expected)


def test_it_is_refused_under_jit(adapted):
    llm, _, _, expected = adapted

    @jax.jit
    def reference(model):
        with llm.without_adapter():
            return model.token_logprobs([IDS])

    with pytest.raises(jaxllama.Error, match="under jit"):
        reference(llm.model)
    assert_close(llm.logits(IDS), expected)


def test_with_no_adapter_it_does_nothing_and_closing_inside_is_no_fault():
    llm = load()
    with llm.without_adapter():
        llm.add_adapter(2)
    assert llm.model.lora_weights()
    with llm.without_adapter():
        llm.close()
    with pytest.raises(jaxllama.Error, match="closed"), llm.without_adapter():
        pass


def test_a_model_whose_adapter_resized_it_has_no_base(tmp_path):
    rows = np.zeros((500, 64), "f4")
    extra = {f"base_model.model.{path}.weight": rows for path in ("model.embed_tokens", "lm_head")}
    write_peft(tmp_path, TIED, {}, extra=extra, modules_to_save=["embed_tokens", "lm_head"])
    llm = load(TIED, adapter=tmp_path)
    with pytest.raises(jaxllama.Error, match="second model"), llm.without_adapter():
        pass
    assert llm.model.lora_weights()
