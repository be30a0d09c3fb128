"""Calls from threads and tasks share one batch, and what befalls one leaves the others alone."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama.engine.core import EngineCore
from jaxllama.engine.input_batch import PersistentBatch
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.frontend.generation import GenerationCall
from jaxllama.tokenizer.detokenizer import ReplyParser

LONG = {"max_gen_len": 150, "ignore_eos": True, "seed": 1}
SHORT = {"max_gen_len": 6, "ignore_eos": True, "seed": 1}
PROMPTS = [random_ids(20 + i, i) for i in range(16)]
POISON = 501  # which `random_ids` never gives


@pytest.fixture(scope="module")
def alone():
    return load()


@pytest.fixture(scope="module")
def llm():
    return load()


def held_pages(llm):
    return llm._engine.loop.run(llm._engine.stats).cache_pages_held


def last(chunks):
    return list(chunks)[-1].completion


@pytest.fixture
def together(monkeypatch):
    """Holds the first step back until this many calls have come, however threads are scheduled."""

    def hold(calls):
        step, arrived = EngineCore.step, threading.Event()

        def once_all_are_there(self):
            if len(self.calls) >= calls:
                arrived.set()
            return arrived.is_set() and step(self)

        monkeypatch.setattr(EngineCore, "step", once_all_are_there)

    return hold


@pytest.mark.slow
@pytest.mark.parametrize(("cache_tokens", "rows"), [(None, 8), (3 * 192, 3)])
def test_rows_from_eight_threads_equal_their_runs_alone(alone, steps, together, cache_tokens, rows):
    expected = [alone.generate(prompt, **LONG) for prompt in PROMPTS]
    llm = load(cache_tokens=cache_tokens)
    steps.clear()
    together(8)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda prompt: llm.generate(prompt, **LONG), PROMPTS))

    for got, own in zip(results, expected, strict=True):
        assert got.tokens == own.tokens
        assert_close(got.logprobs, own.logprobs)
    assert max(len(step.rows) for step in steps) >= rows
    segments = [segment for step in steps for segment in step.rows]
    assert (
        sum(not segment.decoding and segment.reaches_last_token for segment in segments) <= 2 * 16
    )
    assert sum(s.size for s in segments) <= 1.5 * sum(len(prompt) + 150 for prompt in PROMPTS)


def test_tasks_share_steps_whatever_their_settings(alone, llm, steps, together):
    settings = [{"temperature": 0}, {"top_logprobs": 3}, {"repetition_penalty": 1.5}]
    expected = [alone.generate(PROMPTS[0], **SHORT, **own) for own in settings]
    whole = alone.generate(PROMPTS[1], **SHORT)
    steps.clear()
    together(4)

    async def streamed():
        return "".join([chunk.text async for chunk in llm.astream(PROMPTS[1], **SHORT)])

    async def main():
        calls = (llm.agenerate(PROMPTS[0], **SHORT, **own) for own in settings)
        return await asyncio.gather(streamed(), *calls)

    text, *results = asyncio.run(main())
    assert text == whole.text
    assert [done.tokens for done in results] == [done.tokens for done in expected]
    assert [list(top) for top in results[1].top_logprobs] == [
        list(top) for top in expected[1].top_logprobs
    ]
    assert max(len(step.rows) for step in steps) == 4


def test_async_calls_take_what_the_others_take(alone, llm):
    async def main():
        uncached = await llm.agenerate(PROMPTS[:2], use_cache=False, **SHORT)
        return [done.tokens for done in uncached], await llm.agenerate([])

    expected = [done.tokens for done in alone.generate(PROMPTS[:2], **SHORT)]
    assert asyncio.run(main()) == (expected, [])
    with pytest.raises(jaxllama.Error, match="Did you mean temperature"):
        llm.astream("a", temprature=1)


def test_a_cancelled_task_frees_its_rows_and_leaves_their_prefixes(alone, steps):
    llm, prompt = load(), random_ids(40)
    expected = alone.generate(PROMPTS[0], **LONG).tokens

    async def main():
        victim = asyncio.create_task(llm.agenerate([prompt] * 500, **LONG))
        chunks = llm.astream(PROMPTS[0], **LONG)
        tokens = []
        while not any(s.row.request.prompt == prompt for p in steps[-9:] for s in p.rows):
            await asyncio.sleep(0.01)
        async for chunk in chunks:
            tokens += chunk.tokens
            victim.cancel()
        return victim.cancelled(), tokens

    assert asyncio.run(main()) == (True, expected)
    assert held_pages(llm) == 0
    assert llm.generate(prompt, max_gen_len=1).timing.cached_tokens == 32


def test_leaving_an_async_stream_frees_its_rows(llm):
    async def main():
        async for _ in llm.astream(PROMPTS, **LONG):
            break

    asyncio.run(main())
    assert held_pages(llm) == 0


@pytest.mark.parametrize("kernels", ["", slow("none")])
def test_a_nan_row_ends_only_its_own_call_and_prefixes_survive(alone, kernels, monkeypatch):
    stem, expected = random_ids(32), alone.generate(PROMPTS[0], **SHORT).tokens
    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", kernels)
    llm = load()
    weight = llm.model.embed.weight
    weight[...] = weight[...].at[POISON].set(jnp.nan)
    bystander = llm.stream(PROMPTS[0], **SHORT)
    next(bystander)

    with pytest.raises(jaxllama.Error, match="of prompt 1 are NaN"):
        llm.generate([[1, 2], [*stem, POISON]], **SHORT)

    assert last(bystander).tokens == expected
    # These pages were computed in one step with the NaN that followed them.
    after = llm.generate([*stem, 7], **SHORT)
    assert after.timing.cached_tokens == 32
    assert after.tokens == alone.generate([*stem, 7], **SHORT).tokens
    assert held_pages(llm) == 0


def failing(x):
    def fail(_):
        raise RuntimeError("from the hook")

    return jax.pure_callback(fail, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("call", ["generate", "score"])
def test_a_step_that_fails_ends_only_its_own_call(alone, llm, call):
    bystander = llm.stream(PROMPTS[0], **SHORT)
    next(bystander)
    with pytest.raises(Exception, match="from the hook"):
        getattr(llm, call)([PROMPTS[1]] * 2, hooks={"blocks.0": failing})
    assert last(bystander).tokens == alone.generate(PROMPTS[0], **SHORT).tokens
    assert held_pages(llm) == 0


def test_a_scoring_step_that_fails_ends_only_its_own_call(alone, llm, monkeypatch):
    bystander = llm.stream(PROMPTS[0], **LONG)
    next(bystander)
    monkeypatch.setattr(ModelRunner, "execute_on_cache", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.score(PROMPTS)
    assert last(bystander).tokens == alone.generate(PROMPTS[0], **LONG).tokens
    assert held_pages(llm) == 0


def test_a_step_of_ones_own_needs_no_pages_and_outlives_a_lost_cache(alone, monkeypatch):
    llm, rows = load(cache_tokens=32), np.array([random_ids(200, seed) for seed in range(3)])
    step, turns = EngineCore.step, itertools.count()

    def losing_it(self):
        if self.calls and next(turns) == 2:
            self.reset_cache()
        return step(self)

    monkeypatch.setattr(EngineCore, "step", losing_it)
    logits, _ = llm.step(rows, llm.new_cache(3))
    assert next(turns) > 5
    assert_close(logits, alone.model(rows))


def test_scoring_and_drafting_start_again_when_the_cache_is_lost(alone, llm, monkeypatch):
    rows = [random_ids(200, seed) for seed in range(3)]
    expected = alone.score(rows), alone.superpose(PROMPTS[0], temperature=1)
    step, turns = EngineCore.step, itertools.count()

    def losing_it_twice(self):
        if self.calls and next(turns) in (2, 11):
            self.reset_cache()
        return step(self)

    monkeypatch.setattr(EngineCore, "step", losing_it_twice)
    assert_close([s.logprobs for s in llm.score(rows)], [s.logprobs for s in expected[0]])
    assert 2 < next(turns) < 9
    drafts = llm.superpose(PROMPTS[0], temperature=1)
    assert next(turns) > 12
    assert [d.tokens for d in drafts.alive] == [d.tokens for d in expected[1].alive]
    assert held_pages(llm) == 0


def test_a_long_prompt_joins_a_stream_in_chunks(steps):
    llm = load(max_seq_len=1024)
    stream = llm.stream(PROMPTS[0], **LONG)
    next(stream)
    steps.clear()
    llm.generate(random_ids(900), max_gen_len=1)
    with_chunks = [p.rows for p in steps if not p.rows[-1].decoding]
    assert max(step[-1].size for step in with_chunks) == 167
    assert all([segment.decoding for segment in step] == [True, False] for step in with_chunks)


def test_the_batch_shrinks_with_the_rows_that_run(llm, monkeypatch):
    sizes, prepare = [], PersistentBatch.prepare
    rows = [{"prompt": [1, i], "max_gen_len": limit} for i, limit in enumerate((4, 4, 13))]
    stream = llm.stream(rows, ignore_eos=True)
    next(stream)
    monkeypatch.setattr(
        PersistentBatch, "prepare", lambda *args: sizes.append(args[2].tokens) or prepare(*args)
    )
    list(stream)
    assert sizes == [8, 8, 1, 1]  # and a lone row takes up to eight steps in each


def test_a_stream_that_nobody_reads_gives_up_its_place(alone, steps):
    llm = load(max_batch_size=1)
    idle = llm.stream(PROMPTS[0], **LONG)
    next(idle)
    llm.generate(PROMPTS[1], **SHORT)
    assert len(steps) < 40
    assert last(idle).tokens == alone.generate(PROMPTS[0], **LONG).tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["score", "superpose"])
def test_other_work_takes_turns_with_a_stream_inside_the_cache(alone, kind, monkeypatch):
    llm, rows = load(cache_tokens=256), [random_ids(100, seed) for seed in range(24)]
    work = {
        "score": lambda model: [score.logprobs for score in model.score(rows)],
        "superpose": lambda model: [r.alive[0].score for r in model.superpose(rows, max_gen_len=3)],
    }[kind]
    expected, tokens = work(alone), alone.generate(PROMPTS[0], **LONG).tokens
    order, began, ended = [], threading.Event(), threading.Event()
    run, finish = ModelRunner.execute_on_cache, GenerationCall.process_samples

    def note_work(self, *arguments, **keywords):
        order.append("work")
        if not began.is_set():
            began.set()
            # The work waits here, with its pages, until the other call has reached the engine.
            while llm._engine.loop._inbox.empty() and not ended.wait(0.01):
                pass
        return run(self, *arguments, **keywords)

    monkeypatch.setattr(ModelRunner, "execute_on_cache", note_work)
    monkeypatch.setattr(
        GenerationCall, "process_samples", lambda *args: finish(*args) and not order.append("row")
    )
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(work, llm)
        began.wait()
        try:
            # Each needs most of the pool, so neither can run while the other has its pages.
            assert llm.generate(PROMPTS[0], **LONG).tokens == tokens
        finally:
            ended.set()
        assert_close(found.result(), expected, 2e-3 if kind == "superpose" else 1e-4)
    assert (order[0], order[-1], order.count("row")) == ("work", "work", 1)
    assert held_pages(llm) == 0


def test_a_row_longer_than_the_cache_is_still_scored(alone):
    row = random_ids(100)
    expected = log_softmax(alone.logits(row))[np.arange(99), row[1:]]
    assert_close(load(cache_tokens=32).score(row).logprobs, expected)


def test_the_same_call_twice_gives_the_same_bits_though_its_prompt_is_then_cached():
    llm, prompt = load(dtype="bfloat16"), random_ids(34)
    first, second = (llm.generate(prompt, **SHORT) for _ in range(2))
    assert second.timing.cached_tokens == 32
    assert (first.tokens, first.logprobs) == (second.tokens, second.logprobs)


def test_closing_ends_calls_on_other_threads():
    llm = load()
    stream = llm.stream([PROMPTS[0]] * 5000, **LONG)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(list, stream)
        llm.close()
        with pytest.raises(jaxllama.Error, match="closed"):
            reading.result()


@pytest.mark.slow
@pytest.mark.parametrize("draft", [None, TINY])
def test_only_an_idle_cache_is_freed_or_resized(draft):
    llm, greedy = load(cache_tokens=1024, draft=draft), {"temperature": 0, "max_gen_len": 20}
    engine, expected = llm._engine, llm.generate([1, 5], **greedy).tokens
    stream = llm.stream([1, 5], **greedy)
    first = next(stream)
    assert not engine.free_cache() and not engine.resize_cache(400)
    assert [token for chunk in (first, *stream) for token in chunk.tokens] == expected

    assert llm.free_cache() and engine.runner.kv_cache is None
    assert llm.generate([1, 5], **greedy).tokens == expected
    assert engine.resize_cache(400) and engine.stats().cache_pages == 25
    assert llm.generate([1, 5], **greedy).tokens == expected


@pytest.mark.parametrize("stop", [None, "never said"])
def test_the_caller_detokenizes_unless_a_stop_string_can_end_the_row(llm, monkeypatch, stop):
    threads, push = set(), ReplyParser.push
    monkeypatch.setattr(
        ReplyParser, "push", lambda *args: threads.add(threading.current_thread()) or push(*args)
    )
    llm.generate(PROMPTS[0], stop=stop, **SHORT)
    assert threads == {llm._engine.loop._thread if stop else threading.current_thread()}


def test_a_busy_event_loop_delays_no_step_and_then_catches_up(llm, alone, monkeypatch):
    has_ended, finish = threading.Event(), GenerationCall.process_samples
    options = LONG | {"max_gen_len": 60}

    async def read():
        chunks = llm.astream(PROMPTS[0], **options)
        first = await anext(chunks)
        assert has_ended.wait(60)  # which blocks the event loop
        return [first, *[chunk async for chunk in chunks]]

    expected = alone.generate(PROMPTS[0], **options).tokens
    monkeypatch.setattr(
        GenerationCall, "process_samples", lambda *args: finish(*args) and not has_ended.set()
    )
    chunks = asyncio.run(read())
    assert len(chunks) <= 2 and [token for chunk in chunks for token in chunk.tokens] == expected


def test_a_row_inherits_no_adjustment_from_the_row_whose_place_it_takes(alone):
    special = [{"logit_bias": {7: 100}}, {"min_gen_len": 9}, {"presence_penalty": 2}]
    rows = [{"prompt": PROMPTS[0], "max_gen_len": 9, "seed": 1} | own for own in special * 2]
    rows += [{"prompt": PROMPTS[0], "max_gen_len": 9, "seed": 1, "presence_penalty": 1e-9}] * 6
    found = load(max_batch_size=2).generate(rows)
    assert [done.tokens for done in found] == [alone.generate(row).tokens for row in rows]


def test_a_call_that_is_cancelled_as_it_joins_takes_no_place_in_a_step(alone):
    llm, is_held, may_go_on = load(), threading.Event(), threading.Event()
    loop, expected = llm._engine.loop, alone.generate(PROMPTS[0], **SHORT).tokens
    llm.generate(PROMPTS[0], **SHORT)  # which compiles for one row alone

    async def leave_and_come():
        leaving = asyncio.create_task(llm.agenerate(PROMPTS[1], **SHORT))
        while loop._inbox.qsize() < 2:  # its call, and its wait
            await asyncio.sleep(0.001)
        leaving.cancel()
        await asyncio.wait([leaving])
        sent, coming = loop._inbox.qsize(), asyncio.create_task(llm.agenerate(PROMPTS[0], **SHORT))
        while loop._inbox.qsize() < sent + 2:
            await asyncio.sleep(0.001)
        may_go_on.set()
        return await coming

    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run, lambda: (is_held.set(), may_go_on.wait(60)))
        is_held.wait()
        assert asyncio.run(leave_and_come()).tokens == expected
