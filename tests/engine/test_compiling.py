"""When the engine compiles, how much, and what it says meanwhile."""

import sys
import threading
import types
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from shared_programs import REQUESTED_EVENT
from support import TINY, load, random_ids, slow

import jaxllama
from jaxllama.engine import programs
from jaxllama.engine.programs import Computation, ProgramCache

LONG = {"max_gen_len": 100, "ignore_eos": True}


@pytest.mark.slow
def test_a_thousand_mixed_requests_compile_eight_programs():
    llm, rng = load(cache_tokens=1024), np.random.default_rng(0)

    def request():
        return {
            "prompt": random_ids(int(rng.choice([1, 5, 31, 60, 200])), int(rng.integers(99))),
            "max_gen_len": int(rng.integers(1, 9)),
            "temperature": float(rng.choice([0, 0.7])),
            "top_k": int(rng.integers(50)),
            "repetition_penalty": float(rng.choice([1, 1.2])),
            "top_logprobs": int(rng.choice([0, 1, 20])),
        }

    calls = [[request() for _ in range(size)] for size in (1, 2, 5, 42) * 20]
    with ThreadPoolExecutor(4) as threads:
        assert sum(map(len, threads.map(llm.generate, calls))) == 1000
    assert len(llm._engine.programs.compiled) == 8


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"cache_tokens": 400}, {}),
        ({"draft": "lookup"}, {"temperature": 0}),
        slow({"draft": TINY}, {"temperature": 0}),
        slow({}, {"use_cache": False, "max_gen_len": 40}),
    ],
    ids=["preemptions", "lookup", "model", "uncached"],
)
def test_nothing_compiles_after_a_streams_first_token(compiles, settings, options, monkeypatch):
    monkeypatch.setattr("jaxllama.engine.speculation.worthwhile", lambda *_: 3)
    prompts = [random_ids(length) for length in (3, 40, 100)]
    stream = load(**settings).stream(prompts, **LONG | options)
    next(stream)
    assert compiles
    compiles.clear()
    assert sum(bool(chunk.completion) for chunk in stream) == 3
    assert not compiles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "mesh"),
    [(None, "tensor=1"), (None, "stage=2,tensor=2"), ("none", "tensor=1")],
)
def test_no_program_copies_the_cache(monkeypatch, kernels, mesh):
    if kernels:
        monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", kernels)
    llm = load(mesh=mesh, dtype="bfloat16", cache_tokens=2**19)
    prompts = [random_ids(3), random_ids(20)]
    llm.generate(prompts, max_gen_len=3)
    llm.score(prompts)
    llm.superpose(prompts, max_gen_len=2)
    heads = llm.config.n_kv_heads // llm.mesh.shape["tensor"]
    keys_bytes = 2**19 * heads * llm.config.head_dim * 2  # of one layer on one device
    for (function, *_), program in llm._engine.programs.compiled.items():
        assert program.memory_analysis().temp_size_in_bytes < keys_bytes, function.__name__


@pytest.mark.slow
@pytest.mark.compiles_at_once
def test_a_stream_goes_on_while_another_call_compiles(monkeypatch):
    llm, lower = load(), Computation.lower
    compiling, streamed = threading.Event(), threading.Event()
    stream = llm.stream([1, 5], **LONG)
    next(stream)

    def slowly(self, *arguments):
        compiling.set()
        assert streamed.wait(60)
        return lower(self, *arguments)

    monkeypatch.setattr(Computation, "lower", slowly)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(llm.generate, random_ids(200), max_gen_len=2)
        compiling.wait()
        done = list(stream)[-1].completion
        streamed.set()
        assert len(done.tokens) == 100
        assert other.result().timing.compile_s > 0


def test_two_calls_that_both_lack_a_program_compile_it_once(monkeypatch, compiles):
    llm, both_have_looked = load(), threading.Barrier(2, timeout=60)
    monkeypatch.setattr(programs, "announce", lambda _: both_have_looked.wait())
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda token: llm.generate([1, token], max_gen_len=1), (5, 6)))
    assert compiles.count(REQUESTED_EVENT) == len(llm._engine.programs.compiled)


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_wait_for_the_compiler_is_announced_on_a_terminal(capsys, monkeypatch, on_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    llm = load()
    for expected in ("Compiling 3 programs...\n" * on_terminal, ""):
        llm.generate([1, 5], max_gen_len=2)
        assert capsys.readouterr() == ("", expected)


def test_progress_shows_a_bar(capsys):
    llm, prompts = load(), [[1, 5], [1, 6, 7], [1]]
    calls = [
        (lambda **bar: llm.generate(prompts, max_gen_len=2, **bar), "3/3", "prompt"),
        (
            lambda **bar: list(llm.stream([1], max_gen_len=5, ignore_eos=True, **bar)),
            "5/5",
            "token",
        ),
        (lambda **bar: llm.generate([1], max_gen_len=5, ignore_eos=True, **bar), "5/5", "token"),
        (lambda **bar: llm.score(prompts, **bar), "3/3", "prompt"),
        (lambda **bar: llm.logits(prompts, **bar), "3/3", "prompt"),
        (lambda **bar: llm.superpose(prompts, max_gen_len=1, **bar), "3/3", "prompt"),
    ]
    for call, count, unit in calls:
        call()
        assert capsys.readouterr() == ("", "")
        call(progress=True)
        out, err = capsys.readouterr()
        assert (out, count in err, unit in err) == ("", True, True)
        with pytest.raises(jaxllama.Error, match="progress must be true or false"):
            call(progress="no")


def test_programs_compile_side_by_side(monkeypatch):
    llm, lower, all_have_begun = load(), ProgramCache._lower, threading.Barrier(3, timeout=60)

    def waiting(*arguments):
        lowered = lower(*arguments)
        return types.SimpleNamespace(compile=lambda: (all_have_begun.wait(), lowered.compile())[1])

    monkeypatch.setattr(programs.os, "cpu_count", lambda: 3)
    monkeypatch.setattr(ProgramCache, "_lower", waiting)
    assert len(llm.generate([1, 5], max_gen_len=2, ignore_eos=True).tokens) == 2
    assert len(llm._engine.programs.compiled) == 3


def test_a_program_that_failed_to_compile_is_tried_again(monkeypatch):
    llm = load()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        failing = types.SimpleNamespace(compile=lambda: 1 / 0)
        patch.setattr(ProgramCache, "_lower", lambda *_: failing)
        llm.generate([1, 5], max_gen_len=2)
    futures.wait(list(llm._engine.programs._compiling.copy().values()))
    assert len(llm.generate([1, 5], max_gen_len=2, ignore_eos=True).tokens) == 2
