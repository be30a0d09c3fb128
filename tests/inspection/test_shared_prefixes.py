"""Scoring rows that share beginnings, against each row's own logits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, load, log_softmax, random_ids, slow

from jaxllama.engine.request import Request, RequestQueue, Row
from jaxllama.engine.scheduler import Scheduler, SchedulerConfig
from jaxllama.frontend.forward import PackedCall, plan_packs


@pytest.fixture(scope="module")
def plain():
    return load(max_seq_len=1024)


class Simulated(PackedCall):
    """Its cache holds, in each slot, all that led up to that token."""

    def __init__(self, packs, shape):
        self.own_cache, self._packs, self._shape = None, [pack for _, pack in packs], shape
        self.slots, self.fed, self._program, self._slots = {}, [], None, None

    def _batch(self, by_replica):
        return by_replica

    def execute_on_cache(self, _, by_replica, loras):
        for replica, rows in enumerate(by_replica):
            assert len(rows) <= self._shape.rows
            assert sum(len(row.tokens) for row in rows) <= self._shape.tokens
            for request, tokens, start, slots, *_ in rows:
                assert tokens == request.prompt[start : len(slots)]
                new = {(replica, slots[at]): prefix(request, at) for at in range(start, len(slots))}
                self.slots |= new
                self.fed += new.values()
            for request, _, _, slots, *_ in rows:
                found = [self.slots[replica, slot] for slot in slots]
                assert found == [prefix(request, at) for at in range(len(slots))]


def prefix(request, at):
    return hash((request.salt, *request.prompt[: at + 1]))


STEMS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 20])), min_size=1, max_size=4
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([b"", b"", b"hooked"]), STEMS), min_size=1, max_size=60),
    st.sampled_from([5, 6, 200]),
    st.integers(1, 3),
)
def test_every_chunk_finds_its_prompts_tokens_in_its_slots(prompts, pages, replicas):
    requests = [
        Request(index=i, prompt=[t for t, count in stem for _ in range(count)], end=0, salt=salt)
        for i, (salt, stem) in enumerate(prompts)
    ]
    shape, packs = plan_packs(requests, 32, 16 * pages, replicas)
    scheduler = Scheduler(SchedulerConfig(replicas=replicas, max_rows=8, pages=pages, page_size=16))
    call, queue = Simulated(packs, shape), RequestQueue(0, b"", shape.tokens, samples=False)
    queue.waiting.extend(Row(request, queue) for request, _ in packs)
    scheduler.add(queue)
    while step := scheduler.schedule():
        call.launch(call, step)
        for scheduled in step.rows:
            if scheduled.reaches_last_token:
                scheduler.finish(scheduled.row)

    assert not queue.waiting and not scheduler.running
    distinct = {prefix(request, at) for request in requests for at in range(len(request.prompt))}
    assert set(call.fed) == distinct
    assert len(call.fed) <= len(distinct) + sum(pack[0].shared for _, pack in packs)


@pytest.fixture
def fed(monkeypatch):
    """The tokens that each step gives its first replica."""
    counts, launch = [], PackedCall.launch
    monkeypatch.setattr(
        PackedCall, "launch", lambda *args: counts.append(args[2].num_tokens[0]) or launch(*args)
    )
    return counts


def test_each_long_question_is_computed_once_for_all_its_choices(plain, fed):
    questions = [[3 + i, *random_ids(499, i)] for i in range(6) for _ in range(4)]
    plain.score(questions, [[3 + i, *random_ids(5, i)] for i in range(24)])
    assert 0 <= sum(fed) - 6 * (500 + 4 * 5) < 6 * 16  # a page that is not full is not cached


def test_scoring_leaves_room_in_a_small_cache_and_uses_every_replica():
    requests = [Request(index=i, prompt=[i, *random_ids(19)], end=0) for i in range(100)]
    _, packs = plan_packs(requests, 256, capacity=1024, replicas=1)
    assert max(len(request.prompt) for request, _ in packs) <= 20 + 256

    scheduler = Scheduler(SchedulerConfig(replicas=4, max_rows=1, pages=64, page_size=16))
    queue = RequestQueue(0, b"", 256, samples=False, max_rows=4)
    queue.waiting.extend(Row(request, queue) for request, _ in packs)
    scheduler.add(queue)
    assert all(scheduler.schedule().by_replica)


def test_a_long_shared_beginning_is_computed_once_across_packed_requests(plain, fed):
    examples, answers = random_ids(480), [[3 + i, *random_ids(40, i)] for i in range(70)]
    scores = plain.score(examples, answers)
    assert sum(fed) == 480 + 70 * 40
    last = log_softmax(plain.model(np.array([examples + answers[-1]]))[0])[479:-1]
    assert_close(scores[-1].logprobs, last[np.arange(41), answers[-1]])


@pytest.mark.parametrize(
    ("mesh", "kernels"),
    [("tensor=1", ""), slow("tensor=1", "none"), slow("data=2,stage=2,tensor=2", "")],
)
def test_choices_score_as_they_do_alone(plain, mesh, kernels, monkeypatch):
    examples = random_ids(530)  # longer than a pass
    questions = [examples + random_ids(n) for n in (1, 20, 45)] + [random_ids(33), [1]]
    choices = [[], [7], [8], random_ids(5), random_ids(5), random_ids(40)]
    pairs = [(q, choice) for choice in choices for q in questions]
    hooks = {"blocks.0": lambda x: x + 0.1}
    logits = [plain.logits(q + choice, hooks=hooks) for q, choice in pairs]

    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", kernels)
    monkeypatch.setattr("jaxllama.frontend.forward._uncached_values", None)
    scores = load(mesh=mesh, max_seq_len=1024).score(*zip(*pairs, strict=True), hooks=hooks)

    for (question, choice), score, own in zip(pairs, scores, logits, strict=True):
        expected = log_softmax(own)[len(question) - 1 : -1]
        assert score.tokens == choice
        assert_close(score.logprobs, expected[np.arange(len(choice)), choice])
