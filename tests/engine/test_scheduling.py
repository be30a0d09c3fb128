"""Whatever shares the batch and the pool with a row, it gives what it gives alone."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, load, log_softmax, random_ids, slow

from jaxllama import ops
from jaxllama.engine import loop, model_runner
from jaxllama.frontend import generation, llm_engine
from jaxllama.ops.gpu import GpuBackend

STEM = random_ids(70)


def request(length, limit, seed, shared=0):
    return {
        "prompt": STEM[:shared] + random_ids(length, seed),
        "max_gen_len": limit,
        "seed": seed,
        "temperature": seed % 2,
        # A row that stops early has steps in flight.
        "stop_token_ids": range(0, 500, 11) if seed % 3 == 2 else (),
        "ignore_eos": True,
    }


def crowd(seed=0):
    """Each needs most of the small pool."""
    return [request(40 + i, 40, seed + 3 * i) for i in range(3)]


@pytest.fixture(scope="module")
def alone():
    return load()


@pytest.fixture(scope="module")
def small():
    return load(cache_tokens=112, max_batch_size=3)


def check(alone, prompts, results):
    for prompt, got in zip(prompts, results, strict=True):
        expected = alone.generate(prompt)
        assert (got.tokens, got.text) == (expected.tokens, expected.text)
        logits = alone.logits(prompt["prompt"] + got.tokens)[len(prompt["prompt"]) - 1 : -1]
        assert_close(got.logprobs, log_softmax(logits)[range(len(logits)), got.tokens])


def completions(chunks):
    return [c.completion for c in sorted(chunks, key=lambda c: c.index) if c.completion]


def assert_no_page_is_held(llm):
    llm.generate([1], max_gen_len=1)
    assert llm._engine.loop.run(llm._engine.stats).cache_pages_held == 0


REQUESTS = st.builds(
    request,
    st.integers(1, 30),
    st.integers(1, 40),
    st.integers(0, 50),
    st.sampled_from([0, 16, 40]),
)


@pytest.mark.parametrize(
    ("devices", "cache_tokens", "like_a_gpu"),
    [(1, 112, False), slow(1, 1024, False), slow(4, 160, False), slow(1, 112, True)],
)
def test_rows_of_a_ragged_batch_equal_their_runs_alone(
    alone, devices, cache_tokens, like_a_gpu, monkeypatch
):
    with monkeypatch.context() as patch:
        if like_a_gpu:
            patch.setattr(
                ops,
                "choose_backend",
                lambda _, mesh, dtype, *__: GpuBackend(mesh=mesh, dtype=dtype),
            )
        llm = load(mesh=f"tensor={devices}", cache_tokens=cache_tokens, max_batch_size=3)

    @settings(max_examples=12)
    @given(st.lists(REQUESTS, min_size=2, max_size=7))
    def holds(prompts):
        check(alone, prompts, llm.generate(prompts))
        assert_no_page_is_held(llm)

    holds()
    chunks = list(llm.stream(crowd()))
    check(alone, crowd(), completions(chunks))
    # In a small pool the rows run alone, and so take several steps at a time.
    steps_alone = 4 if like_a_gpu else 8
    assert max(len(chunk.tokens) for chunk in chunks) == (steps_alone if cache_tokens < 1024 else 1)


@pytest.mark.parametrize("devices", [1, slow(4)])
def test_without_the_cache(alone, devices):
    llm = load(mesh=f"tensor={devices}", max_batch_size=3)
    prompts = [request(3 + 4 * seed, 12 - seed, seed) for seed in range(6)]
    check(alone, prompts, llm.generate(prompts, use_cache=False))


def test_a_short_prompt_beside_a_long_one(alone):
    prompts = [request(3, 20, 0), request(200, 20, 1)]
    check(load(), prompts, alone.generate(prompts))


def test_a_prompt_of_several_chunks():
    llm = load(max_seq_len=600)
    prompts = [request(530, 3, 0), request(530, 3, 1)]
    check(llm, prompts, [llm.generate(prompt) for prompt in prompts])


def test_a_shared_prefix_is_computed_and_stored_once(alone):
    # Unshared, two of these rows would not fit at once.
    llm = load(cache_tokens=112, max_batch_size=3)
    prompts = [request(2, 9, 3 * i, shared=64) for i in range(2)]
    chunks = list(llm.stream(prompts))
    assert [chunk.index for chunk in chunks[:2]] == [0, 1]
    assert [done.timing.cached_tokens for done in completions(chunks)] == [0, 64]
    check(alone, prompts, completions(chunks))


def test_a_lone_row_leaves_other_conversations_cached():
    llm, chats = load(cache_tokens=256), [random_ids(50, seed) for seed in range(3)]
    for cached in (0, 48):
        for chat in chats:
            assert llm.generate(chat, max_gen_len=8).timing.cached_tokens == cached


def test_open_streams_that_exhaust_the_pool_take_turns(alone, small):
    batches = [crowd(seed) for seed in range(3)]
    turns = list(itertools.zip_longest(*map(small.stream, batches)))
    for prompts, chunks in zip(batches, zip(*turns, strict=True), strict=True):
        check(alone, prompts, completions(filter(None, chunks)))
    assert_no_page_is_held(small)


def test_calls_from_threads(alone, small):
    batches = [crowd(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for prompts, results in zip(batches, threads.map(small.generate, batches), strict=True):
            check(alone, prompts, results)


@pytest.mark.parametrize("taken", [0, 1, 10])
def test_an_abandoned_stream_frees_its_pages(small, taken):
    stream = small.stream(crowd())
    assert len(list(itertools.islice(stream, taken))) == taken
    del stream
    assert_no_page_is_held(small)


def interrupt_at(line, call):
    """Raises KeyboardInterrupt before the engine's nth line, and says whether it got so far."""
    files, counter = (
        {m.__file__ for m in (generation, llm_engine, loop, model_runner)},
        itertools.count(),
    )

    def trace(frame, event, _):
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in files else None

    usual = sys.gettrace()
    sys.settrace(trace)
    with contextlib.suppress(KeyboardInterrupt):
        call()
    sys.settrace(usual)
    return next(counter) > line


@pytest.mark.slow
def test_ctrl_c_at_any_line_spoils_neither_an_open_stream_nor_later_calls(alone, small):
    bystander, victim = request(60, 4, 0), request(62, 3, 1)
    expected = [alone.generate(prompt).tokens for prompt in (bystander, victim)]
    for line in itertools.count():
        stream = small.stream(bystander)
        next(stream)
        if not interrupt_at(line, lambda: small.generate(victim)):
            break
        assert [list(stream)[-1].completion.tokens, small.generate(victim).tokens] == expected, line
        assert_no_page_is_held(small)
    assert line > 100
