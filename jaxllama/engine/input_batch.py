"""Builds the arrays that one step takes, from the requests in it.

Each array is one replica's, then the next one's, along its first axis.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxllama.engine.request import Request
from jaxllama.ops import Ragged
from jaxllama.sampling.options import Options
from jaxllama.sampling.sampler import LogitAdjustments, SamplingMetadata, SamplingTensors

PADDING = -1  # the token that the embedding turns into zeros

_UNUSED_SAMPLE = (Options(temperature=0), 0)


class InputBatch(NamedTuple):
    """All that a step takes from the host. Unlike vLLM's, it is built anew for each step."""

    # The rows' tokens end to end, which `rows` divides. Without `rows`, they are whole sequences.
    tokens: Int[Array, " tokens"] | Int[Array, "rows length"]
    rows: Ragged | None
    hook_params: tuple[Any, ...]  # each `Request.hook_params`, with a first axis over the rows
    logits_indices: Int[Array, " samples"] | None = None  # the tokens after which one is sampled
    sampling: SamplingMetadata | None = None  # where the same program samples


class BatchRow(NamedTuple):
    """One row of an `InputBatch`."""

    request: Request
    tokens: Sequence[int]
    start: int = 0  # the position of the first
    pages: Sequence[int] | np.ndarray = ()  # its page table, at least up to the last token
    decoding: bool = False
    pages_behind: int = 0  # that come before `pages`, and that none of the tokens can see


class BatchShape(NamedTuple):
    """What each replica's part of a batch is padded to."""

    tokens: int
    rows: int
    pages: int  # of the longest row
    hook_params: Sequence[jax.ShapeDtypeStruct] = ()  # of one row


def build_batch(by_replica: Sequence[Sequence[BatchRow]], shape: BatchShape) -> InputBatch:
    replicas = len(by_replica)
    tokens = np.full((replicas, shape.tokens), PADDING, np.int32)
    offset, size, start = np.zeros((3, replicas, shape.rows), np.int32)
    table = np.zeros((replicas, shape.rows, shape.pages), np.int32)
    decoding = np.zeros((replicas, shape.rows), bool)
    for replica, rows in enumerate(by_replica):
        filled = 0
        for i, row in enumerate(rows):
            at = replica, i
            tokens[replica, filled : filled + len(row.tokens)] = row.tokens
            offset[at], size[at], start[at] = filled, len(row.tokens), row.start
            decoding[at] = row.decoding
            table[at][row.pages_behind : row.pages_behind + len(row.pages)] = row.pages
            filled += len(row.tokens)
    fields: list[Any] = [
        x.reshape(-1, *x.shape[2:]) for x in (offset, size, start, table, decoding)
    ]
    flat: Any = tokens.ravel()
    return InputBatch(flat, Ragged(*fields), _hook_params(by_replica, shape))


def build_uncached_batch(rows: Sequence[BatchRow], replicas: int, shape: BatchShape) -> InputBatch:
    """For a pass with no KV cache, in which each row is whole and padded to `shape.tokens`."""
    tokens: Any = np.full((replicas * shape.rows, shape.tokens), PADDING, np.int32)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row.tokens)] = row.tokens
    return InputBatch(tokens, None, _hook_params([rows], shape._replace(rows=len(tokens))))


def _hook_params(by_replica: Sequence[Sequence[BatchRow]], shape: BatchShape) -> tuple[Any, ...]:
    count = len(by_replica) * shape.rows
    arrays = tuple(np.zeros((count, *like.shape), like.dtype) for like in shape.hook_params)
    for leaf, array in enumerate(arrays):
        for replica, rows in enumerate(by_replica):
            for i, row in enumerate(rows, replica * shape.rows):
                array[i] = row.request.hook_params[leaf]
    return arrays


def build_sampling_metadata(
    requests: Sequence[Request | None],
    vocab_size: int,
    fill_bitmasks: Callable[[int, np.ndarray], None] | None = None,
    no_adjustments: LogitAdjustments | None = None,
) -> SamplingMetadata:
    """The sampling parameters (temperature, seed, biases and so on) of each token that is drawn.

    Args:
        requests: the owner of each draw, or None for padding. With draft tokens, one has several.
        fill_bitmasks: takes the index of a constrained request's first draw, and writes its masks.
        no_adjustments: zeros that are already on the devices, which save a large transfer.
    """
    tensors = SamplingTensors.of([(r.options, r.seed) if r else _UNUSED_SAMPLE for r in requests])
    is_plain = not fill_bitmasks and not any(r and r.options.adjusts_logits for r in requests)
    if is_plain and no_adjustments is not None:
        return SamplingMetadata(tensors, no_adjustments)
    adjustments, end = LogitAdjustments.zeros(len(requests), vocab_size), 0
    for _, group in itertools.groupby(requests, key=id):
        request, *others = group
        draws = slice(end, end := end + 1 + len(others))
        if request:
            adjustments.set(draws, request.options, len(request.prompt), request.end_ids)
            if request.constraint and fill_bitmasks:
                fill_bitmasks(draws.start, adjustments.constrain(draws))
    return SamplingMetadata(tensors, adjustments)
