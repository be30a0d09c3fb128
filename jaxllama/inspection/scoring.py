"""What a model makes of given tokens: hidden states, logits and log-probabilities."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.arithmetic import bucket, round_up
from jaxllama.engine.batch import PADDING
from jaxllama.engine.results import Score
from jaxllama.engine.traced import TracedHooks
from jaxllama.engine.turns import Turns
from jaxllama.errors import NumericalError
from jaxllama.inspection import branching
from jaxllama.model import Transformer, pages_for
from jaxllama.progress import Advance

_LOGIT_ROWS = 128  # at a time: all of a long prompt's logits would take gigabytes
_FEW_LOGIT_ROWS = 16  # at a time, where the above would add over an eighth to a call's results
_WIDTHS = (32,)  # the buckets of whole rows
_WORTH_SHARING = 0.25  # of the tokens


class Passes(NamedTuple):
    """A call's checked rows, and how to run them."""

    turns: Turns
    rows: list[list[int]]
    hooks: TracedHooks
    advance: Advance  # by each row that is done


def hidden_states(passes: Passes) -> list[np.ndarray]:
    found = dict(_streams(passes, every_layer=True))
    return [found[i] for i in range(len(passes.rows))]


def logits(passes: Passes) -> list[np.ndarray]:
    turns = passes.turns
    # Each pass reads the whole output matrix, and its rows are held beside the results.
    is_large = sum(map(len, passes.rows)) >= 8 * _LOGIT_ROWS
    size = round_up(_LOGIT_ROWS if is_large else _FEW_LOGIT_ROWS, turns.capacity.replicas)
    found = [np.empty((len(row), turns.model.config.vocab_size), np.float32) for row in passes.rows]
    # Positions from many rows share a pass over the output matrix.
    wanted = (
        (state, target)
        for i, (last,) in _streams(passes, every_layer=False)
        for state, target in zip(last, found[i], strict=True)
    )
    while group := list(itertools.islice(wanted, size)):
        states, targets = zip(*group, strict=True)
        _copy_rows(turns.run(_logits, _padded(np.stack(states), size)), targets)
    return found


def _copy_rows(source: Array, targets: Sequence[np.ndarray]) -> None:
    for target, row in zip(targets, np.asarray(source), strict=False):
        target[:] = row


def score(passes: Passes, firsts: list[int]) -> list[Score]:
    """Scores each row's tokens from its index in `firsts` on."""
    turns, rows = passes.turns, passes.rows
    size = round_up(_LOGIT_ROWS, turns.capacity.replicas)
    logprobs: list[list[float]] = [[] for _ in rows]
    greedy = [True] * len(rows)
    with contextlib.closing(
        _last_states(passes._replace(rows=[row[:-1] for row in rows]))
    ) as found:
        # Positions from many rows share a pass over the output matrix. Each is a copy, because a
        # view would keep all the states of its row.
        wanted = (
            (i, last[at - 1].copy(), rows[i][at])
            for i, last in found
            for at in range(firsts[i], len(rows[i]))
        )
        while group := list(itertools.islice(wanted, size)):
            owners, states, targets = zip(*group, strict=True)
            x, ids = _padded(np.stack(states), size), _padded(np.array(targets, np.int32), size)
            values, best = (np.asarray(out).tolist() for out in turns.run(_logprobs, x, ids))
            for i, value, is_best in zip(owners, values, best, strict=False):
                if np.isnan(value):
                    raise NumericalError(
                        f"The logits for prompt {i} are NaN or infinite. Load the model in a wider "
                        "dtype, and check any changed weights or hooks."
                    )
                logprobs[i].append(value)
                greedy[i] &= is_best
    return [
        Score(tokens=row[first:], logprobs=values, total=float(sum(values)), is_greedy=is_greedy)
        for row, first, values, is_greedy in zip(rows, firsts, logprobs, greedy, strict=True)
    ]


def _last_states(passes: Passes) -> Generator[tuple[int, np.ndarray], None, None]:
    turns, rows, hooks, advance = passes
    too_long = pages_for(max(map(len, rows), default=0)) > turns.capacity.pages
    # A hook sees whole rows here as it does in `logits`, unless that would waste much.
    if too_long or (hooks and branching.saved_share(rows) < _WORTH_SHARING):
        yield from ((i, last) for i, (last,) in _streams(passes, every_layer=False))
        return
    advance(rows.count([]))
    with contextlib.closing(branching.last_states(turns, rows, hooks)) as found:
        for i, last in found:
            advance(1)
            yield i, last


def _streams(passes: Passes, every_layer: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Each row's index and its (layers, tokens, dim) states, from a pass that needs no cache.

    Rows of like length go together.
    """
    turns, rows, hooks, advance = passes
    backend = turns.model.backend
    order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
    for width, alike in itertools.groupby(order, key=lambda i: bucket(len(rows[i]), _WIDTHS)):
        each = 1 if len(rows) == 1 else max(1, backend.buckets.prefill[-1] // width)
        while group := list(itertools.islice(alike, each * backend.replicas)):
            tokens = np.full((each * backend.replicas, width), PADDING, np.int32)
            for line, i in enumerate(group):
                tokens[line, : len(rows[i])] = rows[i]
            layers = turns.run(_forward, tokens, hooks=hooks, every_layer=every_layer)
            advance(len(group))
            yield from zip(group, _unpadded(layers, [len(rows[i]) for i in group]), strict=True)


def _unpadded(layers: list[Array], lengths: list[int]) -> list[np.ndarray]:
    """Each row's own states. It empties `layers`, so that each is freed once it is copied."""
    count, dim = len(layers), layers[0].shape[-1]
    found = [np.empty((count, length, dim), layers[0].dtype) for length in lengths]
    for layer in range(count):
        for states, padded in zip(found, np.asarray(layers.pop(0)), strict=False):
            states[layer] = padded[: states.shape[1]]
    return found


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size, *x.shape[1:]), x.dtype)
    padded[: len(x)] = x
    return padded


def _forward(
    model: Transformer, state: None, tokens: Array, *, hooks: TracedHooks, every_layer: bool
) -> tuple[None, list[Array]]:
    streams, _ = model.run(model.embed(tokens), hooks=dict(hooks))
    return None, streams if every_layer else streams[-1:]


def _logits(model: Transformer, state: None, x: Array) -> tuple[None, Array]:
    return None, model.to_logits(x)


def _logprobs(
    model: Transformer, state: None, x: Array, targets: Array
) -> tuple[None, tuple[Array, Array]]:
    logits = model.to_logits(x)
    chosen = logits[jnp.arange(len(targets)), targets]
    return None, (chosen - jax.nn.logsumexp(logits, -1), chosen >= logits.max(-1))
