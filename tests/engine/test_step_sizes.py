"""A GPU's step sizes under the real scheduler: how much is padding, and what a call compiles."""

import dataclasses

import numpy as np
import pytest

from jaxllama.engine.request import Request, RequestQueue, Row
from jaxllama.engine.scheduler import Scheduler, SchedulerConfig
from jaxllama.engine.shapes import Shapes
from jaxllama.ops.gpu import GpuBackend
from jaxllama.structured.constraints import checked_constraint

BUCKETS = GpuBackend.buckets
SHAPES = Shapes(
    buckets=BUCKETS,
    scheduler=SchedulerConfig(
        replicas=1, max_rows=256, pages=25_000, page_size=16, mixed_budget=BUCKETS.mixed_budget
    ),
    max_seq_len=8192,
    samples_per_row=1,
    fused=BUCKETS.decode,
)


def request(prompt, new, first=0, **fields):
    return Request(index=0, prompt=[first] * prompt, end=prompt + new, **fields)


def computed_for_each_real_token(sizes, count, prompt, new, steps_between):
    """Requests of long-tailed lengths with these means arrive at random."""
    rng, scheduler = np.random.default_rng(0), Scheduler(SHAPES.scheduler)
    lengths = (rng.lognormal(-0.32, 0.8, (count, 2)) * (prompt, new)).astype(int) + 2
    arrivals = rng.exponential(steps_between, count).cumsum()
    queue = RequestQueue(None, b"", SHAPES.budget(sizes))
    scheduler.add(queue)
    real = computed = arrived = turn = 0
    while arrived < count or scheduler.running or queue.waiting:
        while arrived < count and arrivals[arrived] <= turn:
            queue.waiting.append(Row(request(*lengths[arrived].tolist(), first=arrived), queue))
            arrived += 1
        turn += 1
        if step := scheduler.schedule():
            real, computed = real + step.num_tokens[0], computed + SHAPES.size_of(step, sizes)
            for scheduled in step.rows:
                if scheduled.reaches_last_token:
                    scheduler.update_from_output(scheduled, [0])
                    if not scheduled.row.needs_steps:
                        scheduler.finish(scheduled.row)
    return computed / real


LOADS = {
    "offline": (600, 200, 200, 0),
    "long prompts": (300, 1500, 100, 0),
    "long replies": (300, 50, 400, 0),
    "a busy server": (500, 200, 200, 1.2),
    "a half-full server": (400, 200, 200, 2.5),
    "a calmer server": (250, 200, 200, 5),
}


@pytest.mark.parametrize("load", LOADS)
def test_a_mixed_load_is_padded_little(load):
    sizes = SHAPES.sizes_for([request(200, 200)], rows=256, minimal=False).tokens
    assert computed_for_each_real_token(sizes, *LOADS[load]) <= 1.15


def test_the_coarse_sizes_alone_would_pad_much():
    assert computed_for_each_real_token(BUCKETS.coarse, *LOADS["a calmer server"]) > 1.5


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(1, [1, 512]), (2, [1, 8, 128, 512, 2048]), (32, [1, 8, 32, 128, 512, 2048])],
)
def test_few_prompts_wait_for_few_programs(rows, expected):
    assert SHAPES.sizes_for([request(300, 50)], rows, minimal=False).tokens == expected


@pytest.mark.parametrize(
    ("rows", "tokens", "samples"),
    [(1, [1, 128], [1]), (20, [32, 128], [32]), (40, [1, 8, 32, 96, 128], [1, 8, 32, 96])],
)
def test_a_small_batch_with_hooks_decodes_at_one_size(rows, tokens, samples):
    assert SHAPES.sizes_for([request(30, 50)], rows, minimal=True) == (tokens, samples)


@pytest.mark.parametrize("sizes", [[1, 128, 256], SHAPES.every_size.tokens])
@pytest.mark.parametrize("rows", [1, 8, 90, 256])
def test_a_constrained_step_never_has_a_size_that_samples_in_the_same_program(sizes, rows):
    scheduler, queue = Scheduler(SHAPES.scheduler), RequestQueue(None, b"", SHAPES.budget(sizes))
    constrained = request(1, 3, constraint=checked_constraint(regex="a+"))
    queue.waiting.extend(Row(constrained, queue) for _ in range(rows))
    scheduler.add(queue)
    for _ in range(2):
        step = scheduler.schedule()
        assert step.needs_bitmasks and SHAPES.size_of(step, sizes) not in SHAPES.fused


@pytest.mark.parametrize("minimal", [False, True])
@pytest.mark.parametrize("max_rows", [1, 5, 40, 256, 300, 2000])
def test_a_call_with_draft_tokens_asks_only_for_sizes_that_the_engine_has(max_rows, minimal):
    scheduler = dataclasses.replace(SHAPES.scheduler, max_rows=max_rows)
    shapes = dataclasses.replace(SHAPES, scheduler=scheduler, samples_per_row=8)
    for rows in (1, 2, 20, 33, max_rows):
        sizes = shapes.sizes_for([request(300, 50)], rows, minimal)
        assert set(sizes.tokens) <= set(shapes.every_size.tokens)
        assert set(sizes.samples) <= set(shapes.every_size.samples)
