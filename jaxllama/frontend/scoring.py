"""What a model makes of given tokens: logits and log-probabilities."""

import contextlib
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.errors import NumericalError
from jaxllama.frontend.outputs import Score
from jaxllama.frontend.passes import Passes, site_values, whole_rows
from jaxllama.model import Transformer
from jaxllama.model.sites import NORM
from jaxllama.sampling.sampler import TOP_LOGPROBS
from jaxllama.utils.arithmetic import bucket, round_up

_LOGIT_ROWS = 128  # at a time: all of a long prompt's logits would take gigabytes
_FEW_LOGIT_ROWS = 16  # at a time, where the above would add over an eighth to a call's results


def logits(passes: Passes) -> list[np.ndarray]:
    turns = passes.turns
    # Each pass reads the whole output matrix, and its rows are held beside the results.
    is_large = sum(map(len, passes.rows)) >= 8 * _LOGIT_ROWS
    size = round_up(_LOGIT_ROWS if is_large else _FEW_LOGIT_ROWS, turns.capacity.replicas)
    found = [np.empty((len(row), turns.model.config.vocab_size), np.float32) for row in passes.rows]
    # Positions from many rows share a pass over the output matrix.
    wanted = (
        (state, target)
        for i, values in whole_rows(passes, (NORM,))
        for state, target in zip(values[NORM], found[i], strict=True)
    )
    while group := list(itertools.islice(wanted, size)):
        states, targets = zip(*group, strict=True)
        _copy_rows(turns.run(_logits, _padded(np.stack(states), size)), targets)
    return found


def _copy_rows(source: Array, targets: Sequence[np.ndarray]) -> None:
    for target, row in zip(targets, np.asarray(source), strict=False):
        target[:] = row


def score(passes: Passes, firsts: list[int], top_logprobs: int) -> list[Score]:
    """Scores each row's tokens from its index in `firsts` on."""
    turns, rows = passes.turns, passes.rows
    size = round_up(_LOGIT_ROWS, turns.capacity.replicas)
    logprobs: list[list[float]] = [[] for _ in rows]
    greedy = [True] * len(rows)
    tops: list[list[dict[int, float]]] = [[] for _ in rows]
    top = top_logprobs and min(bucket(top_logprobs, (TOP_LOGPROBS,)), turns.model.config.vocab_size)
    # The last token decides nothing, unless a hook sees the whole row, as it does in `logits`.
    fed = rows if passes.hooks.for_length else [row[:-1] for row in rows]
    with contextlib.closing(site_values(passes._replace(rows=fed), (NORM,))) as found:
        # Positions from many rows share a pass over the output matrix. Each is a copy, because a
        # view would keep all the states of its row.
        wanted = (
            (i, own[NORM][at - 1].copy(), rows[i][at])
            for i, own in found
            for at in range(firsts[i], len(rows[i]))
        )
        while group := list(itertools.islice(wanted, size)):
            owners, states, targets = zip(*group, strict=True)
            x, ids = _padded(np.stack(states), size), _padded(np.array(targets, np.int32), size)
            outputs = [np.asarray(out).tolist() for out in turns.run(_logprobs, x, ids, top=top)]
            for i, value, is_best, top_values, top_ids in zip(owners, *outputs, strict=False):
                if np.isnan(value):
                    raise NumericalError(
                        f"The logits for prompt {i} are NaN or infinite. Load the model in a wider "
                        "dtype, and check any changed weights or hooks."
                    )
                logprobs[i].append(value)
                greedy[i] &= is_best
                if top:
                    tops[i].append(dict(zip(top_ids[:top_logprobs], top_values, strict=False)))
    return [
        Score(
            tokens=row[firsts[i] :],
            logprobs=logprobs[i],
            total=float(sum(logprobs[i])),
            is_greedy=greedy[i],
            top_logprobs=tops[i] if top else None,
        )
        for i, row in enumerate(rows)
    ]


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size, *x.shape[1:]), x.dtype)
    padded[: len(x)] = x
    return padded


def _logits(model: Transformer, state: None, x: Array) -> tuple[None, Array]:
    return None, model.unembed(x)


def _logprobs(
    model: Transformer, state: None, x: Array, targets: Array, *, top: int
) -> tuple[None, tuple[Array, ...]]:
    """The targets' log-probabilities, whether each is the best, and the `top` values and ids."""
    logits, lines = model.unembed(x), jnp.arange(len(targets))
    is_best = logits[lines, targets] >= logits.max(-1)
    if not top:
        chosen = model.backend.logprobs_of(logits, targets)
        return None, (chosen, is_best, *jnp.zeros((2, len(targets), 0)))
    # From one array, because clients tell a greedy token by its equality with the best value.
    logprobs = model.backend.log_softmax(logits)
    return None, (logprobs[lines, targets], is_best, *jax.lax.top_k(logprobs, top))
