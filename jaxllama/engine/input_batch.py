"""Builds the arrays that one step takes, from the requests in it.

Each array is one replica's, then the next one's, along its first axis. A step gets arrays of its
own, because the device may read them while the host prepares the next.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxllama.engine.request import Request, Row
from jaxllama.engine.scheduler import SchedulerOutput
from jaxllama.model.batched_lora import NO_ADAPTER
from jaxllama.ops import Ragged
from jaxllama.sampling.options import Options
from jaxllama.sampling.sampler import LogitAdjustments, SamplingMetadata, SamplingTensors

PADDING = -1  # the token that the embedding turns into zeros
# Stands for the last step's sample 0, which the host has not yet seen. Sample i is this less i.
FIRST_PLACEHOLDER = -2

DraftTokens = Mapping[Row, Sequence[int]]

_UNUSED_SAMPLE = (Options(temperature=0), 0)


class InputBatch(NamedTuple):
    """All that a step takes from the host."""

    # The rows' tokens end to end, which `rows` divides. Without `rows`, they are whole sequences.
    tokens: Int[Array, " tokens"] | Int[Array, "rows length"]
    rows: Ragged | None
    hook_params: tuple[Any, ...]  # each `Request.hook_params`, with a first axis over the rows
    logits_indices: Int[Array, " samples"] | None = None  # after which one is sampled
    sampling: SamplingMetadata | None = None  # where the same program samples
    adapter_ids: Int[Array, " rows"] | None = None  # where the program takes named adapters


class BatchRow(NamedTuple):
    """One row of an `InputBatch`."""

    request: Request
    tokens: Sequence[int]
    start: int = 0  # the position of the first
    pages: Sequence[int] | np.ndarray = ()  # its page table, at least up to the last token
    decoding: bool = False


class BatchShape(NamedTuple):
    """What each replica's part of a batch is padded to."""

    tokens: int
    rows: int
    pages: int  # of the longest row
    hook_params: Sequence[jax.ShapeDtypeStruct] = ()  # of one row
    has_adapters: bool = False


def build_batch(by_replica: Sequence[Sequence[BatchRow]], shape: BatchShape) -> InputBatch:
    table = np.zeros((len(by_replica) * shape.rows, shape.pages), np.int32)
    runs = np.zeros((len(by_replica), shape.rows, 3), np.int32)
    for replica, rows in enumerate(by_replica):
        for i, row in enumerate(rows):
            table[replica * shape.rows + i, : len(row.pages)] = row.pages
            runs[replica, i] = len(row.tokens), row.start, row.decoding
    tokens = [[token for row in rows for token in row.tokens] for rows in by_replica]
    requests = [[row.request for row in rows] for rows in by_replica]
    padded = _padded(tokens, shape.tokens, PADDING)
    return _input_batch(padded, _ragged(runs, table), requests, shape)


def _padded(by_replica: Sequence[Sequence[int]], size: int, padding: int = 0) -> Any:
    array = np.full((len(by_replica), size), padding, np.int32)
    for own, values in zip(array, by_replica, strict=True):
        own[: len(values)] = values
    return array.ravel()


def _ragged(runs: Int[np.ndarray, "replicas rows 3"], table: Any) -> Ragged:
    """From each row's size, its start and whether it decodes."""
    size, start, decoding = np.moveaxis(runs, -1, 0)
    offset: Any = np.where(size, size.cumsum(1, np.int32) - size, size)
    return Ragged(offset.ravel(), size.flatten(), start.flatten(), table, decoding.ravel() > 0)


def build_uncached_batch(rows: Sequence[BatchRow], replicas: int, shape: BatchShape) -> InputBatch:
    """For a pass with no KV cache, in which each row is whole and padded to `shape.tokens`."""
    tokens: Any = np.full((replicas * shape.rows, shape.tokens), PADDING, np.int32)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row.tokens)] = row.tokens
    requests = [[row.request for row in rows]]
    return _input_batch(tokens, None, requests, shape._replace(rows=len(tokens)))


def _input_batch(
    tokens: Any, rows: Ragged | None, by_replica: Sequence[Sequence[Request]], shape: BatchShape
) -> InputBatch:
    """With the inputs that are each row's own."""
    batch = InputBatch(tokens, rows, _hook_params(by_replica, shape))
    if not shape.has_adapters:
        return batch
    ids = [[request.adapter_id for request in own] for own in by_replica]
    return batch._replace(adapter_ids=_padded(ids, shape.rows, NO_ADAPTER))


def _hook_params(by_replica: Sequence[Sequence[Request]], shape: BatchShape) -> tuple[Any, ...]:
    count = len(by_replica) * shape.rows
    arrays = tuple(np.zeros((count, *like.shape), like.dtype) for like in shape.hook_params)
    for leaf, array in enumerate(arrays):
        for replica, requests in enumerate(by_replica):
            for i, request in enumerate(requests, replica * shape.rows):
                array[i] = request.hook_params[leaf]
    return arrays


def build_sampling_metadata(
    request: Request | None, count: int, vocab_size: int
) -> SamplingMetadata:
    """For `count` draws of one request, or of padding."""
    sample = (request.options, request.seed) if request else _UNUSED_SAMPLE
    tensors = jax.tree.map(lambda x: x.repeat(count, 0), SamplingTensors.of([sample]))
    adjustments = LogitAdjustments.zeros(count, vocab_size)
    if request:
        adjustments.set(slice(None), request.options, len(request.prompt), request.end_ids)
    return SamplingMetadata(tensors, adjustments)


class Draws(NamedTuple):
    """The tokens that a step samples, by replica. A row has one more for each draft token."""

    rows: list[list[Row]]
    indices: list[list[int]]  # of those rows, in the `PersistentBatch`


@dataclasses.dataclass(slots=True)
class _Entry:
    """A row's place in a `PersistentBatch`."""

    index: int
    pages: list[int] | None = None  # `Row.pages`, which grows in place and is otherwise replaced
    num_pages: int = 0  # of those, in the table
    placeholder: int = PADDING  # for its latest sample


class PersistentBatch:
    """Each row's page table and sampling parameters, in arrays that are updated in place.

    A row keeps its index there for as long as it is in every step. So a step writes only what is
    new, and then gathers its own arrays. Index 0 is padding.
    """

    def __init__(self, max_rows: int, pages: int, most_samples: int, vocab_size: int) -> None:
        capacity = 2 * max_rows + 1  # since the last step's rows leave after the next's have come
        self._entries: dict[Row, _Entry] = {}
        self._free = list(range(capacity - 1, 0, -1))
        self._most_samples = most_samples
        self._tables = np.zeros((capacity, pages), np.int32)
        self._tensors, self._adjustments = build_sampling_metadata(None, capacity, vocab_size)

    def prepare(
        self, step: SchedulerOutput, shape: BatchShape, draft_tokens: DraftTokens
    ) -> tuple[InputBatch, Draws]:
        """This runs for every row of every step, so it makes one pass and calls little."""
        by_replica, entries = [], self._entries
        for own in step.by_replica:
            tokens: list[int] = []
            runs: list[int] = []
            sampled: list[Row] = []
            indices: list[int] = []
            logits_indices: list[int] = []
            for scheduled in own:
                row, start, size = scheduled.row, scheduled.start, scheduled.size
                entry = entries.get(row) or self._add(row)
                if entry.pages is not row.pages or entry.num_pages != len(row.pages):
                    self._write_pages(entry, row)
                if start < len(row.tokens):
                    tokens += row.tokens[start : start + size]
                if start + size > len(row.tokens):
                    tokens.append(entry.placeholder)
                if scheduled.reaches_last_token:
                    entry.placeholder = FIRST_PLACEHOLDER - len(sampled)
                    sampled.append(row)
                    indices.append(entry.index)
                    logits_indices.append(len(tokens) - 1)
                if drafts := scheduled.num_draft_tokens:
                    sampled += [row] * drafts
                    indices += [entry.index] * drafts
                    logits_indices += range(len(tokens), len(tokens) + drafts)
                    tokens += draft_tokens[row]
                runs += size + drafts, start, scheduled.decoding, entry.index
            by_replica.append((tokens, runs, logits_indices, sampled, indices))
        if len(entries) > sum(map(len, step.by_replica)):
            self.keep_only([scheduled.row for scheduled in step.rows])

        all_tokens, all_runs, all_logits_indices, *draws = map(list, zip(*by_replica, strict=True))
        columns = _padded(all_runs, 4 * shape.rows).reshape(-1, shape.rows, 4)
        needs_requests = shape.hook_params or shape.has_adapters
        batch = _input_batch(
            _padded(all_tokens, shape.tokens, PADDING),
            _ragged(columns[..., :3], self._tables.take(columns[..., 3].ravel(), 0)),
            [[s.row.request for s in own] for own in step.by_replica if needs_requests],
            shape,
        )
        wanted = _padded(all_logits_indices, self._most_samples, shape.tokens)
        return batch._replace(logits_indices=wanted), Draws(*draws)

    def keep_only(self, rows: Sequence[Row]) -> None:
        for row in self._entries.keys() - rows:
            self._free.append(self._entries.pop(row).index)

    def sampling_metadata(
        self, draws: Draws, size: int, zeros: LogitAdjustments, needs_bitmasks: bool
    ) -> SamplingMetadata:
        """For `size` draws in each replica.

        `zeros` are on the devices already, and save transferring what no row uses.
        """
        indices = _padded(draws.indices, size)
        tensors = SamplingTensors(*(x.take(indices, 0) for x in self._tensors))
        own = self._adjustments
        if not (needs_bitmasks or own.prompt_length[indices].any()):
            return SamplingMetadata(tensors, zeros)
        # The masks are by far the largest part.
        has_masks = needs_bitmasks or own.masked_until[indices].any()
        gathered = (
            x.take(indices, 0) if has_masks or x is not own.masks else zero
            for x, zero in zip(own, zeros, strict=True)
        )
        return SamplingMetadata(tensors, LogitAdjustments(*gathered))

    def _add(self, row: Row) -> _Entry:
        entry = self._entries[row] = _Entry(self._free.pop())
        request, at = row.request, slice(entry.index, entry.index + 1)
        new = SamplingTensors.of([(request.options, request.seed)])
        for array, values in zip(self._tensors, new, strict=True):
            array[at] = values
        if self._adjustments.prompt_length[entry.index]:  # the last row's here
            for array in self._adjustments:
                array[at] = 0
        if request.options.adjusts_logits:
            self._adjustments.set(at, request.options, len(request.prompt), request.end_ids)
        return entry

    def _write_pages(self, entry: _Entry, row: Row) -> None:
        if entry.pages is not row.pages:
            entry.pages, entry.num_pages, self._tables[entry.index] = row.pages, 0, 0
        new, first = row.pages[entry.num_pages :], row.pages_behind + entry.num_pages
        self._tables[entry.index, first : first + len(new)] = new
        entry.num_pages = len(row.pages)
