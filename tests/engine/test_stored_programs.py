"""A later model loads programs without tracing them, and never one that would differ."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from support import ROOT, load

from jaxllama.engine import program_names
from jaxllama.model import linear
from jaxllama.model.mlp import MLP
from jaxllama.ops import cpu
from jaxllama.ops.cpu.library import processor_features

pytestmark = [
    pytest.mark.compiles_at_once,
    pytest.mark.skipif(
        jax.default_backend() != "cpu" or not (cpu.choose_variant() and processor_features()),
        reason="only the C++ back end stores programs, on Linux",
    ),
]


@pytest.fixture
def folder(tmp_path):
    usual = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", usual)


@pytest.fixture
def lowered():
    names = []

    def note(event, *_, fun_name="", **__):
        if event.endswith("jaxpr_to_mlir_module_duration") and "forward" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def first_logprob(llm):
    return llm.generate([1, 5, 9], max_gen_len=1, temperature=0).logprobs[0]


def name_for(llm, **static):
    pool = llm._engine.runner.pool_shape
    return program_names.program_name(linear.row_parallel, static, llm.model, pool)


def test_a_second_model_traces_nothing_and_a_damaged_file_is_made_again(folder, lowered):
    expected = first_logprob(load())
    assert (first_logprob(load()), len(lowered)) == (expected, 1)
    (path,) = folder.glob("forward-*.program")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert [first_logprob(load()) for _ in range(2)] == [expected] * 2
    assert len(lowered) == 2


@pytest.mark.slow
def test_programs_for_a_mesh_with_int4_and_an_adapter_are_stored_too(folder, lowered):
    adapter = ROOT / "tests" / "data" / "adapter-v1"
    settings = {"mesh": "data=2,stage=2,tensor=2", "quantize": "int4", "adapter": adapter}
    first, second = (
        load(**settings).generate([[1, 5, 9], [1, 7]], max_gen_len=12, seed=0) for _ in range(2)
    )
    assert [done.logprobs for done in second] == [done.logprobs for done in first]
    assert 0 < len(lowered) == len(list(folder.glob("forward-*.program")))


@pytest.mark.slow
def test_replaced_code_is_run_and_is_never_stored(folder, monkeypatch):
    with monkeypatch.context() as patch:
        jax.clear_caches()
        patch.setattr(MLP, "__call__", lambda _, x: jnp.zeros_like(x))
        without_mlp = first_logprob(load())
    assert not list(folder.glob("*.program"))
    assert first_logprob(load()) != without_mlp
    jax.clear_caches()
    monkeypatch.setattr(MLP, "__call__", lambda _, x: jnp.zeros_like(x))
    assert first_logprob(load()) == without_mlp


def test_all_that_shapes_a_program_changes_its_name(monkeypatch):
    llm = load()
    names = [name_for(llm), name_for(llm, steps=4), name_for(llm, steps=4.0)]
    assert name_for(load()) == names[0]
    others = [{"dtype": "float16"}, {"quantize": "int8"}, {"cache_dtype": "int8"}]
    others += [{"cache_tokens": 512}, {"mesh": "tensor=2"}]
    names += [name_for(load(**settings)) for settings in others]
    with jax.default_matmul_precision("highest"):
        names.append(name_for(llm))
    monkeypatch.setattr("jaxllama.ops.paged.MOST_PAIRS", 64)
    names.append(name_for(llm))
    monkeypatch.setattr(jnp, "sin", jnp.zeros_like)
    names.append(name_for(llm))
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")
    names.append(name_for(llm))
    norm = llm.model.blocks[1].mlp_norm
    norm.config = dataclasses.replace(norm.config, norm_eps=0.5)
    names.append(name_for(llm))
    assert len(set(names) - {None}) == len(names)


def test_what_cannot_be_described_has_no_name(monkeypatch):
    class Own(MLP):
        pass

    llm = load()
    assert name_for(llm, hook=abs) is None
    with monkeypatch.context() as patch:
        patch.setattr(program_names, "_IMPORTED_SOURCE", "before an edit")
        assert name_for(llm) is None
    with monkeypatch.context() as patch:
        patch.setattr(jax.nn, "silu", lambda x: x)
        assert name_for(llm) is None
    assert name_for(llm)
    object.__setattr__(llm.model.blocks[0].mlp, "__class__", Own)
    assert name_for(llm) is None
