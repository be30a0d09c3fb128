"""The default KV cache on a GPU, and how it gives way. CPU devices stand in for the cards."""

import json
import types

import jax
import pytest
from support import TINY, load, random_ids, run_command

import jaxllama
from jaxllama import loading
from jaxllama.distributed import gpu_memory, hosts
from jaxllama.frontend import device_memory
from jaxllama.model import PAGE_SIZE
from jaxllama.model_loader.weights import Weights
from jaxllama.ops import Backend, memory
from jaxllama.planner import mesh_search

FULL, ROW = 32 * 256, 256  # the tiny model's tokens: of a whole batch, and of one row
PROMPT = random_ids(9)


@pytest.fixture
def card(monkeypatch):
    """Each device has `card.size` bytes, of which the arrays that a test makes take their part."""
    card, older = types.SimpleNamespace(size=10**9), {id(x): x for x in jax.live_arrays()}

    def free_bytes(device):
        own = (x for x in jax.live_arrays() if id(x) not in older and device in x.devices())
        shards = (s.data for x in list(own) for s in x.addressable_shards if s.device == device)
        return card.size - sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())

    for variable in gpu_memory.VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(memory, "is_gpu", lambda _: True)
    monkeypatch.setattr(memory, "free_gpu_bytes", free_bytes)
    monkeypatch.setattr(device_memory, "_loaded", {})
    return card


def fit(card, models, tokens):
    """Gives the card room for that many tiny models, and that many cached tokens between them."""
    prepared = loading.prepare(TINY, mesh="tensor=1", dtype="float32", max_seq_len=ROW)
    hardware = mesh_search.Hardware(10**9)
    one = mesh_search.estimate_on(prepared.workload, prepared.backend.mesh.shape, hardware)
    card.size = models * (one.weight_bytes + one.working_bytes) + tokens * one.token_bytes


def tokens_of(llm):
    return llm.stats().cache_pages * PAGE_SIZE


def is_allocated(llm):
    return llm._engine.runner.kv_cache is not None


def continuation(llm):
    return llm.generate(PROMPT, max_gen_len=4, temperature=0, ignore_eos=True).tokens


def test_python_leaves_a_fifth_a_command_nothing_and_a_shared_card_half(card, monkeypatch):
    def tokens(from_python):
        prepared = loading.prepare(TINY, mesh="tensor=1", dtype="float32", max_seq_len=ROW)
        with prepared.start(from_python) as llm:
            return tokens_of(llm)

    fit(card, 1, 1281)
    assert (tokens(True), tokens(False)) == (1024, 1280)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert tokens(False) == 640
    fit(card, 1, ROW + 1)
    assert tokens(True) == ROW


@pytest.mark.parametrize(
    ("model", "quantize", "least"), [("llama3-8b", None, 400_000), ("llama3-70b", "int8", 8192)]
)
def test_the_plan_for_an_h100_is_what_load_does(model, quantize, least, card, capsys, monkeypatch):
    flags = [f"--model={model}", "--json", *([f"--quantize={quantize}"] if quantize else [])]
    (plan,) = json.loads(run_command(capsys, "plan", *flags)[1])["meshes"]
    assert plan["default_cache_tokens"] >= plan["python_cache_tokens"] >= 8192
    assert plan["default_cache_tokens"] >= least and plan["batch_size"] == 256

    def place(*_):
        card.size -= plan["weight_bytes"]

    monkeypatch.setattr(Backend, "buckets", Backend.buckets._replace(decode=(1, 256)))
    monkeypatch.setattr(loading, "_backend", lambda _, mesh, *__: Backend(mesh=mesh, dtype=None))
    monkeypatch.setattr(Weights, "place", place)
    monkeypatch.setattr(device_memory, "register", lambda *_, **__: None)
    monkeypatch.setattr(loading, "LLMEngine", lambda *_, **sizes: sizes)
    monkeypatch.setattr(loading, "LLM", lambda sizes, _: sizes)
    for key, from_python in (("default_cache_tokens", False), ("python_cache_tokens", True)):
        card.size = round(0.92 * 78 * 2**30)
        prepared = loading.prepare(model, mesh="tensor=1", quantize=quantize, random_weights=True)
        sizes = prepared.start(from_python)
        assert (sizes["cache_tokens"], sizes["max_batch_size"]) == (plan[key], 256)


def test_a_second_model_shrinks_an_idle_cache_and_the_first_gives_the_same_tokens(card):
    first = load()
    expected = continuation(first)
    fit(card, 2, 2 * ROW - PAGE_SIZE)
    with pytest.raises(jaxllama.Error, match="does not fit"):
        load(cache_tokens=ROW)  # since the first keeps one row
    assert tokens_of(first) == FULL and is_allocated(first)

    fit(card, 2, FULL)
    second = load()
    assert min(tokens_of(first), tokens_of(second)) > FULL / 3
    assert tokens_of(first) + tokens_of(second) <= ROW + 0.8 * (FULL - ROW) + PAGE_SIZE
    assert continuation(first) == expected


def test_a_second_model_that_has_room_changes_nothing(card):
    first = load()
    continuation(first)
    assert tokens_of(load()) == tokens_of(first) == FULL and is_allocated(first)


@pytest.mark.parametrize("reason", ["given", "busy", "busy in another process"])
def test_a_cache_that_cannot_shrink_keeps_its_room(reason, card, monkeypatch):
    first = load(cache_tokens=FULL if reason == "given" else None)
    stream = first.stream(PROMPT, max_gen_len=200, ignore_eos=True)
    if reason == "busy":
        next(stream)
    fit(card, 2, FULL + 2 * ROW)
    if reason == "busy in another process":

        def gather(value):
            is_survey = isinstance(value, list) and all(x[1] is True for x in value)
            return [value, [(number, False) for number, _ in value] if is_survey else value]

        monkeypatch.setattr(
            device_memory, "hosts", types.SimpleNamespace(**vars(hosts) | {"gather": gather})
        )
    with pytest.raises(jaxllama.Error, match="does not fit"):
        load(cache_tokens=3 * ROW)
    assert ROW <= tokens_of(load()) <= 2 * ROW and tokens_of(first) == FULL
    stream.close()


def test_a_load_that_fails_gives_the_room_back(card, monkeypatch):
    first, seen = load(), []

    def fail(*_):
        seen.append(tokens_of(first))
        raise jaxllama.Error("A file is damaged.")

    fit(card, 2, FULL)
    monkeypatch.setattr(Weights, "place", fail)
    with pytest.raises(jaxllama.Error, match="damaged"):
        load()
    assert seen[0] < FULL == tokens_of(first)


def test_only_the_caches_on_the_same_devices_give_way(card):
    meshes = [jax.make_mesh((1,), ("tensor",), devices=[d]) for d in jax.devices()[:2]]
    here, there = (load(mesh=mesh) for mesh in meshes)
    with device_memory.make_room(here.mesh, card.size):
        assert (tokens_of(here), tokens_of(there)) == (ROW, FULL)
        assert device_memory.most_room(here.mesh) == 0 < device_memory.most_room(there.mesh)
    assert tokens_of(here) == FULL


def test_a_cache_whose_size_was_given_only_lends_its_memory(card):
    llm = load(cache_tokens=FULL)
    expected = continuation(llm)
    with device_memory.make_room(llm.mesh, 1000):
        assert is_allocated(llm)
    with device_memory.make_room(llm.mesh, card.size):
        assert tokens_of(llm) == FULL and not is_allocated(llm)
    assert continuation(llm) == expected


def test_a_users_own_cache_takes_its_room_for_good(card):
    llm = load()
    fit(card, 1, FULL + ROW)
    first = llm.new_cache(1)
    assert tokens_of(llm) == FULL
    llm.new_cache(2)
    assert tokens_of(llm) == FULL - 2 * ROW and first.lengths == (0,)


@pytest.mark.slow
def test_finetune_borrows_the_caches_room(card, monkeypatch):
    from jaxllama.training.trainer import Trainer

    llm, seen, accumulate = load(), [], Trainer.accumulate
    expected = continuation(llm)
    fit(card, 1, FULL)
    monkeypatch.setattr(
        Trainer,
        "accumulate",
        lambda *a: seen.append((tokens_of(llm), is_allocated(llm))) or accumulate(*a),
    )
    llm.finetune([{"text": "One example to learn."}], steps=1, progress=False)
    assert seen == [(ROW, False)] and tokens_of(llm) == FULL
    with llm.without_adapter():
        assert continuation(llm) == expected


def test_training_may_count_on_all_of_an_idle_cache(card):
    llm = load(cache_tokens=FULL, max_batch_size=8)
    mesh = llm.model.backend.mesh
    before = device_memory.most_lent(mesh)
    continuation(llm)
    assert device_memory.most_lent(mesh) == pytest.approx(before, abs=50_000)
    assert memory.free_bytes(mesh) < before - 500_000


def test_only_as_many_programs_compile_at_once_as_there_is_room_to_autotune(card):
    llm = load()
    assert llm._engine.programs.room_for_compiles() > 16
    fit(card, 1, FULL)
    continuation(llm)
    assert llm._engine.programs.room_for_compiles() == 1


def test_a_pass_over_a_whole_row_borrows_the_caches_room(card):
    llm, site = load(), "blocks.0.attention.pattern"
    expected = llm.activations(PROMPT, [site])[site]
    continuation(llm)
    assert is_allocated(llm)
    fit(card, 1, FULL)
    assert (llm.activations(PROMPT, [site])[site] == expected).all()
    assert not is_allocated(llm) and tokens_of(llm) == FULL
