"""A forward pass over rows that share beginnings, as a question's choices do, computing each once.

Rows are sorted, so that each shares the most with the one before it, and what is new in each is a
piece of a flat step. A row's table lists slots of the borrowed pages, so that rows can part at any
token. A layer stores all of a step's keys before any row attends, so a piece can follow another in
the same step.
"""

import collections
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxllama.engine.input_batch import Batch, BatchShape, Piece, pack
from jaxllama.engine.turns import Borrowed, Turns
from jaxllama.hooks.traced_hooks import Bound, Params, TracedHooks, changes
from jaxllama.model import PAGE_SIZE, Pool, Transformer, pages_for
from jaxllama.model.sites import layers_needed
from jaxllama.utils.arithmetic import bucket, ceil_div, shared_length

_LENGTHS = (512,)  # the buckets of the longest row
_MOST_PIECES = 64  # in a step
# When others wait for pages, it gives its own up after this many times the work of starting again.
_PATIENCE = 4

Values = dict[str, np.ndarray]  # by site, with a first axis over a row's tokens


class _Row(NamedTuple):
    group: int  # the first prompt with its hooks' parameters; only rows of one group share anything
    tokens: tuple[int, ...]


class _Branch(NamedTuple):
    row: _Row
    piece: Piece  # its pages are the slots of the row's tokens, up to the piece's end


def site_values(
    turns: Turns, rows: list[list[int]], hooks: TracedHooks, sites: tuple[str, ...]
) -> Generator[tuple[int, Values], None, None]:
    """The index of each row that is not empty, and its values."""
    owners, groups = collections.defaultdict(list), dict[bytes, int]()
    for i, row in enumerate(rows):
        if row:
            owners[_Row(groups.setdefault(hooks.salt(i), i), tuple(row))].append(i)
    lengths, sizes = [len(row.tokens) for row in owners], turns.model.backend.buckets.prefill
    longest = max(lengths, default=0)
    work = max(longest, ceil_div(sum(lengths), turns.capacity.replicas))
    tokens = bucket(min(work, sizes[-1]), sizes)
    shape = BatchShape(tokens, min(tokens // 4, _MOST_PIECES), bucket(longest, _LENGTHS))
    while owners:
        with turns.borrow(min(pages_for(longest + tokens), turns.capacity.pages)) as borrowed:
            for done, values in _values(borrowed, sorted(owners), shape, hooks, sites):
                for i in owners.pop(done):
                    yield i, {site: x.copy() for site, x in values.items()}


def _values(
    borrowed: Borrowed,
    ordered: list[_Row],
    shape: BatchShape,
    hooks: TracedHooks,
    sites: tuple[str, ...],
) -> Iterator[tuple[_Row, Values]]:
    """Of at least one of the rows, and of all unless others are waiting for pages.

    The next row's values overwrite the last's.
    """
    each = ceil_div(len(ordered), len(borrowed.pages))
    longest = max(len(row.tokens) for row in ordered)
    plans = [
        _steps(ordered[replica * each : (replica + 1) * each], _slots(pages), shape)
        for replica, pages in enumerate(borrowed.pages)
    ]
    latest: Values = {}  # of each replica's last row
    done = 0
    for number, step in enumerate(itertools.zip_longest(*plans, fillvalue=())):
        if borrowed.is_contested and done and number >= _PATIENCE * ceil_div(longest, shape.tokens):
            return
        batch = pack([[branch.piece for branch in own] for own in step], shape)
        params = hooks.pack([[branch.row.group for branch in own] for own in step], shape.rows)
        found = borrowed.run(_forward, batch, params, hooks=hooks.bound, sites=sites)
        new = {site: np.asarray(found[site]) for site in sites}
        latest = latest or {
            site: np.zeros((len(plans), longest, *x.shape[2:]), x.dtype) for site, x in new.items()
        }
        for replica, branches in enumerate(step):
            offset = 0
            for row, (tokens, start, slots, *_) in branches:
                for site, x in new.items():
                    latest[site][replica, start : len(slots)] = x[replica, offset:][: len(tokens)]
                offset += len(tokens)
                if len(slots) == len(row.tokens):
                    done += 1
                    yield row, {site: x[replica, : len(slots)] for site, x in latest.items()}


def _slots(pages: Sequence[int]) -> list[int]:
    return [page * PAGE_SIZE + slot for page in pages for slot in range(PAGE_SIZE)]


def _steps(ordered: list[_Row], slots: list[int], shape: BatchShape) -> Iterator[list[_Branch]]:
    """A slot is used again only in a later step, once no row's beginning lies in it."""
    step: list[_Branch] = []
    held: list[int] = []
    free = slots[: shape.tokens]
    for before, row in itertools.pairwise([_Row(0, ()), *ordered]):
        tokens = row.tokens
        held = held[: shared_length(before.tokens, tokens)] if before.group == row.group else []
        while (start := len(held)) < len(tokens):
            if not free or len(step) == shape.rows:
                yield step
                step, free = [], sorted(set(slots).difference(held))[: shape.tokens]
            held, free = held + free[: len(tokens) - start], free[len(tokens) - start :]
            step.append(_Branch(row, Piece(tokens[start : len(held)], start, held)))
    if step:
        yield step


def _forward(
    model: Transformer,
    pool: Pool,
    batch: Batch,
    params: Params,
    *,
    hooks: Bound,
    sites: tuple[str, ...],
) -> tuple[Pool, dict[str, Array]]:
    tokens, rows = batch
    rows = rows._replace(table=rows.table.reshape(len(rows.table), -1, PAGE_SIZE))
    found, filled = model.read_sites(tokens[None], sites, changes(hooks, params), pool, rows)
    assert filled is not None
    if model.backend.mesh.shape["stage"] > 1:
        return filled, found
    # Once nothing keeps their keys, the compiler leaves out the layers after the last site.
    depth = layers_needed(model.config, sites)
    return filled[:depth] + pool[depth:], found
