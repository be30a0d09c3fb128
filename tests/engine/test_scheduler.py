"""The scheduler alone, against a model made of integers, through random arrivals and departures."""

import collections
import itertools
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, slow

from jaxllama.engine.request import CachedWindow, Request, RequestQueue, Row
from jaxllama.engine.scheduler import Scheduler, SchedulerConfig

PAGE = 2
BUDGET = 12
LONGEST = 40
OWN_CACHE = {"has_own_cache": True, "max_cache_hit": 0, "max_cache_write": 0}


def next_token(salt, tokens):
    """3 ends a row, and comes up about once in 20."""
    value = hash((salt[0], *tokens)) % 61
    return 3 if value >= 58 else value % 3


def alone(salt, prompt, end):
    tokens = list(prompt)
    while len(tokens) < end and tokens[len(prompt) :][-1:] != [3]:
        tokens.append(next_token(salt, tokens))
    return tokens


class Simulation:
    """Runs a step ahead of its results, as the engine does. A slot holds all that led up to it."""

    def __init__(
        self,
        replicas=1,
        rows=3,
        pages=LONGEST // PAGE,
        drafts=0,
        multi_steps=1,
        window=None,
        loras=None,
    ):
        self.loras = loras
        self.window = window and CachedWindow(window, PAGE)
        self.config = SchedulerConfig(
            replicas=replicas, max_rows=rows, pages=pages, page_size=PAGE, multi_steps=multi_steps
        )
        self.scheduler, self.drafts = Scheduler(self.config), drafts
        self.slots, self.in_flight = {}, []
        self.unfinished, self.finished = {}, []
        self.computed, self.steps = collections.Counter(), 0

    def arrive(self, key, rows, kind=None):
        queue = RequestQueue(key, salt=bytes([key]), token_budget=BUDGET, max_loras=self.loras)
        for prompt, more in rows:
            end = min(len(prompt) + more, LONGEST)
            if kind == "superposed":  # which holds pages for its whole length
                end = min(end, self.config.pages * PAGE)
                prompt = prompt[: end - 1]
            # Some rows read their whole history, as those with a penalty do.
            keeps_pages = more % 4 == 0 and end <= self.config.pages * PAGE
            request = Request(
                index=0,
                prompt=prompt,
                end=end,
                window=None if keeps_pages or kind else self.window,
                adapter=(self.loras and more % 5) or None,
                is_recomputable=kind != "superposed",
                **(OWN_CACHE if kind == "own cache" else {}),
            )
            queue.waiting.append(Row(request, queue))
        self.unfinished[queue] = set(queue.waiting)
        self.scheduler.add(queue)
        return queue

    def leave(self, queue):
        del self.unfinished[queue]
        self.scheduler.remove(queue)

    def step(self):
        if self.drafts and self.steps % 3:
            self.read()
        step = self.scheduler.schedule((lambda row: self.drafts) if self.drafts else None)
        launched = self.launch(step) if step else []
        self.read()
        self.in_flight = launched
        if any(scheduled.num_draft_tokens for scheduled, _ in launched):
            self.read()
        self.steps += 1

    def launch(self, step):
        assert len(step.rows) <= self.config.max_rows
        assert len({s.row.request.adapter for s in step.rows} - {None}) <= (self.loras or 0)
        unread = {scheduled.row: tokens for scheduled, tokens in self.in_flight}
        launched = []
        for replica, own in enumerate(step.by_replica):
            assert len(own) <= self.config.rows_per_replica
            tokens = sum(s.size + s.num_draft_tokens for s in own)
            assert tokens == step.num_tokens[replica] <= step.token_budget
            for scheduled in own:
                assert (scheduled.row.queue.batch_key, scheduled.row.replica) == (
                    step.batch_key,
                    replica,
                )
                sampled = self.feed(scheduled, unread.get(scheduled.row, []))
                launched += [(scheduled, sampled)] * scheduled.reaches_last_token
        return launched

    def feed(self, scheduled, unread):
        row, salt = scheduled.row, scheduled.row.queue.salt
        own = (row.tokens + unread)[: scheduled.start + scheduled.size]
        assert len(own) == scheduled.start + scheduled.size > scheduled.start
        sampled = [next_token(salt, own)]
        while len(sampled) <= scheduled.extra_steps:
            sampled.append(next_token(salt, own + sampled))
        tokens = own + sampled[:-1] + [0] * scheduled.num_draft_tokens
        assert len(tokens) < row.request.end
        table, first = dict(enumerate(row.pages, row.pages_behind)), 0
        if window := row.request.window:
            first = max(0, scheduled.start + 1 - window.tokens)
            assert row.pages_behind >= (first - 1) // PAGE
            assert len(row.pages) <= window.pages(BUDGET)
        for at in range(first, 0 if row.request.has_own_cache else len(tokens)):
            slot, meaning = (row.replica, table[at // PAGE], at % PAGE), (salt, tokens[: at + 1])
            if at >= scheduled.start:
                self.slots[slot] = meaning
            assert self.slots[slot] == meaning
        self.computed[row] += scheduled.size
        while len(sampled) <= scheduled.num_draft_tokens and sampled[-1] == 0:
            sampled.append(next_token(salt, own + sampled))
        return sampled

    def read(self):
        launched, self.in_flight = self.in_flight, []
        for scheduled, tokens in launched:
            row = scheduled.row
            if row in self.unfinished.get(row.queue, ()):
                self.scheduler.update_from_output(scheduled, tokens)
                if 3 in tokens or len(row.tokens) == row.request.end:
                    self.scheduler.finish(row)
                    if 3 in tokens:
                        del row.tokens[row.tokens.index(3) + 1 :]
                    self.finished.append(row)
                    self.unfinished[row.queue].remove(row)
                    if not self.unfinished[row.queue]:
                        self.leave(row.queue)

    def lose_the_cache(self):
        self.scheduler.reset_cache()
        self.slots, self.in_flight = {}, []
        self.computed.clear()


PROMPTS = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(1, 24),
    st.lists(st.integers(0, 2), max_size=5),
)
CALLS = st.tuples(
    st.integers(0, 1), st.lists(st.tuples(PROMPTS, st.integers(1, 39)), min_size=1, max_size=6)
)
KINDS = ["arrive"] * 8 + ["leave", "pause", "pause", "superposed", "own cache", "fail"]
EVENTS = st.tuples(st.sampled_from(KINDS), CALLS, st.integers(0, 99), st.integers(0, 12))
SIMULATIONS = st.builds(
    Simulation,
    replicas=st.integers(1, 3),
    rows=st.integers(1, 6),
    pages=st.sampled_from([20, 21, 30, 45, 200]),
    drafts=st.sampled_from([0, 0, 3]),
    multi_steps=st.sampled_from([1, 4]),
    loras=st.sampled_from([None, 1, 2]),
)


@st.composite
def windowed_simulations(draw):
    """From the smallest pool that is allowed."""
    window = draw(st.sampled_from([1, 2, 3, 6, 7, 16]))
    return Simulation(
        replicas=draw(st.integers(1, 2)),
        rows=draw(st.integers(1, 6)),
        pages=CachedWindow(window, PAGE).pages()
        + draw(st.sampled_from([0, 1, 5, 12, 20, 30, 200])),
        drafts=draw(st.sampled_from([0, 0, 3])),
        multi_steps=draw(st.sampled_from([1, 4])),
        window=window,
    )


@pytest.mark.parametrize("examples", [80, slow(300)])
def test_no_page_leaks_no_row_starves_and_nothing_is_computed_more_than_twice(examples):
    check_many(SIMULATIONS, examples)


@pytest.mark.parametrize("examples", [40, slow(120)])
def test_the_same_holds_with_a_window_and_the_pages_behind_it_are_given_back(examples):
    check_many(windowed_simulations(), examples)


def check_many(simulations, examples):
    events = st.lists(EVENTS, min_size=3, max_size=20)
    settings(max_examples=examples)(given(simulations, events)(check_through))()


def check_through(simulation, events):
    for kind, call, choice, steps in events:
        queues = list(simulation.unfinished)
        queue = queues[choice % len(queues)] if queues else None
        if kind == "arrive":
            simulation.arrive(*call)
        elif kind == "leave" and queue:
            simulation.leave(queue)
        elif kind == "pause" and queue:
            queue.paused = not queue.paused
        elif kind in ("superposed", "own cache"):
            simulation.arrive(*call, kind)
        elif kind == "fail":
            simulation.lose_the_cache()
        for _ in range(steps):
            simulation.step()

    # What is paused stays so, and must hold nothing else up.
    most_steps = simulation.steps + 2 * LONGEST * sum(map(len, simulation.unfinished.values())) + 50
    while not all(queue.paused for queue in simulation.unfinished):
        simulation.step()
        assert simulation.steps < most_steps
    for queue in list(simulation.unfinished):
        simulation.leave(queue)

    assert {pool.num_free for pool in simulation.scheduler.kv_cache_manager.block_pools} == {
        simulation.config.pages
    }
    for row in simulation.finished:
        assert row.tokens == alone(row.queue.salt, row.request.prompt, row.request.end)
        assert row.request.is_recomputable or not row.was_preempted
        assert simulation.computed[row] <= 2 * len(row.tokens)


def test_a_crowd_in_a_small_pool_is_preempted_and_still_finishes():
    simulation = Simulation(rows=6)
    simulation.arrive(0, [([1, i, i, 1], 39) for i in range(12)])
    while simulation.unfinished:
        simulation.step()
    assert any(row.was_preempted for row in simulation.finished)
    assert sum(simulation.computed.values()) <= 2 * sum(len(r.tokens) for r in simulation.finished)


def run_to_the_end(simulation):
    """The most rows that ran in one step."""
    most = 0
    while simulation.unfinished:
        simulation.step()
        most = max(most, len(simulation.in_flight))
        assert simulation.steps < 2000
    return most


@pytest.mark.parametrize("first_was_preempted", [False, True])
@pytest.mark.parametrize("pages", range(22, 60, 7))
def test_preempted_rows_are_never_short_of_pages_for_having_shared_some(pages, first_was_preempted):
    simulation = Simulation(rows=6, pages=pages, window=16)
    prompt = next([i] * 17 for i in itertools.count(4) if 3 not in alone(b"\0", [i] * 17, LONGEST))
    rows = simulation.arrive(0, [(prompt, 39)] * 6).waiting
    for row in rows:
        row.was_preempted = first_was_preempted or row is not rows[0]
    run_to_the_end(simulation)
    assert [row.tokens for row in simulation.finished] == [alone(b"\0", prompt, LONGEST)] * 6


def test_nor_do_they_offer_a_page_that_they_will_have_to_trade():
    simulation, prompt = Simulation(pages=200, window=7), list(range(4, 13))
    (preempted,) = simulation.arrive(0, [(prompt, 39)]).waiting
    preempted.was_preempted = True
    (later,) = simulation.arrive(0, [(prompt, 39)]).waiting
    simulation.step()
    assert preempted.pages and later.pages and not set(preempted.pages) & set(later.pages)


def test_a_window_lets_more_rows_run_in_a_pool():
    def most_rows(window):
        simulation = Simulation(rows=6, pages=30, window=window)
        simulation.arrive(0, [([i] * 25, 15) for i in range(4, 16)])
        return run_to_the_end(simulation)

    assert most_rows(None) < most_rows(3)


def test_a_prefix_is_reused_when_only_its_window_is_still_cached():
    simulation, prompt = Simulation(pages=6, window=5), list(range(4, 35))
    for _ in range(2):
        simulation.arrive(0, [(prompt, 1)])
        run_to_the_end(simulation)
    assert [row.cached_tokens for row in simulation.finished] == [0, 30]


@given(st.sampled_from(["row", "other key", "superposed"]), st.integers(0, 9))
def test_what_needs_the_whole_pool_gets_it_though_small_rows_never_stop_coming(kind, delay):
    simulation, large = Simulation(), None
    for step in range(delay + 40):
        simulation.arrive(0, [([1, step], 5)])
        if step == delay and kind == "superposed":
            large = simulation.arrive(1, [([2] * (LONGEST - 3), 3)], kind)
        elif step == delay:
            large = simulation.arrive(int(kind == "other key"), [([2] * (LONGEST - 1), 1)])
        simulation.step()
    assert large not in simulation.unfinished


def test_a_call_does_not_wait_behind_anothers_long_list():
    simulation = Simulation(pages=200)
    simulation.arrive(0, [([1, i], 5) for i in range(100)])
    simulation.step()
    late = simulation.arrive(0, [([2], 2)])
    for _ in range(10):
        simulation.step()
    assert late not in simulation.unfinished


def test_decoding_rows_go_first_and_prompts_share_the_rest_of_the_budget():
    simulation = Simulation(rows=4, pages=200)
    simulation.arrive(0, [([1], 9)])
    simulation.step()
    simulation.arrive(0, [([2] * 3, 1), ([0] * 30, 1)])
    sizes = [
        (s.size, s.decoding, s.reaches_last_token) for s in simulation.scheduler.schedule().rows
    ]
    assert sizes == [(1, True, True), (3, False, True), (8, False, False)]


def test_it_needs_no_jax():
    code = "import sys, jaxllama.engine.scheduler; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_busy_adapter_gives_its_slot_up_to_one_that_waits():
    simulation, busy, rare = Simulation(rows=6, pages=200, loras=1), ([0], 6), ([1], 7)
    simulation.arrive(0, [busy])
    simulation.step()
    waiting = simulation.arrive(0, [rare])
    for _ in range(20):
        simulation.arrive(0, [busy])
        simulation.step()
    assert waiting not in simulation.unfinished
