"""Chooses each step's examples from the seed alone, and pads them to a few shapes."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxllama.training.examples import Example
from jaxllama.utils.arithmetic import ceil_div, round_up

_NARROWEST = 128  # below this, compiling another width costs more than the padding


class Batch(NamedTuple):
    """-1 is padding in `tokens`, and no loss in `targets`."""

    tokens: np.ndarray
    targets: np.ndarray


def hold_out(examples: list[Example], count: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on, and `count` others."""
    held = set(_shuffled(len(examples), seed, 0)[:count].tolist())
    kept = [example for i, example in enumerate(examples) if i not in held]
    return kept, [examples[i] for i in sorted(held)]


def for_step(examples: list[Example], step: int, size: int, seed: int) -> list[Example]:
    """Each pass has its own order, and a batch may span two. `step` counts from 0."""
    places = (divmod(i, len(examples)) for i in range(step * size, (step + 1) * size))
    return [examples[_shuffled(len(examples), seed, 1 + epoch)[i]] for epoch, i in places]


def padded(examples: Sequence[Example], rows: int, longest: int) -> Iterator[Batch]:
    """Batches of `rows`, each as wide as the `longest` example there can be, or a half, etc."""
    ordered = sorted(examples, key=lambda example: -len(example.ids))
    for group in (ordered[i : i + rows] for i in range(0, len(ordered), rows)):
        batch = Batch(*np.full((2, rows, width_for(len(group[0].ids), longest)), -1, np.int32))
        for row, example in enumerate(group):
            end = len(example.ids) - 1
            batch.tokens[row, :end] = example.ids[:-1]
            batch.targets[row, :end] = np.where(example.taught, example.ids, -1)[1:]
        yield batch


def width_for(length: int, longest: int) -> int:
    width = longest - 1
    while ceil_div(width, 2) >= max(length - 1, _NARROWEST):
        width = ceil_div(width, 2)
    return round_up(width, 8)


def count_taught(examples: Sequence[Example]) -> int:
    return sum(int(example.taught.sum()) for example in examples)


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, stream: int) -> np.ndarray:
    # NumPy keeps the raw bits the same from release to release, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, stream]).random_raw(count), kind="stable")
