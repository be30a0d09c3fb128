"""Continuous batching: moves one call's prompts through its slots.

The host knows each row's position without seeing its tokens, so it queues the next step before it
reads the last one's results, and the device never waits for it. A row that turns out to have
ended has only written to its own pages.
"""

import collections
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxllama.decode.options import Options
from jaxllama.decode.programs import Snapshot
from jaxllama.decode.prompts import Request
from jaxllama.decode.results import Chunk
from jaxllama.decode.row import Row
from jaxllama.decode.sampling import Sampling
from jaxllama.decode.shapes import bucket, prefill_chunks
from jaxllama.decode.step import Recipe, Sampled, advance, put_row
from jaxllama.model import PAGE_SIZE
from jaxllama.ops import Span

if TYPE_CHECKING:
    from jaxllama.decode.engine import Engine

_IDLE = (Options(temperature=0), 0)


class _Queued(NamedTuple):
    """A step that the device may still be working on."""

    sampled: Sampled
    rows: list[Row | None]
    budgets: list[int]  # how many of the tokens are each row's


class Scheduler:
    def __init__(
        self, engine: "Engine", run: Snapshot, requests: list[Request], recipe: Recipe, cached: bool
    ) -> None:
        self.engine, self.run, self.recipe, self.cached = engine, run, recipe, cached
        self.backend = run.model.backend
        self.abandoned = False
        self.unfinished = len(requests)
        # The batch size is fixed for the call, so no seed or limit leads to a new program.
        size = min(bucket(len(requests), self.backend.batch_sizes), engine.max_batch_size)
        self.slots: list[Row | None] = [None] * size
        self.history: Any = np.zeros((size, engine.reader.max_seq_len), np.int32)
        self.waiting: collections.deque[Request | Row] = collections.deque(requests)
        self.in_flight: collections.deque[_Queued] = collections.deque()
        self._chunks: list[Chunk] = []
        self._salt = repr((run.version, recipe.hooks)).encode()
        self._began, self._compile_s = time.perf_counter(), run.programs.compile_s

    @property
    def running(self) -> list[Row]:
        return [row for row in self.slots if row]

    def turn(self) -> list[Chunk]:
        """Admits a prompt if it can, and otherwise decodes. Returns the results that arrived."""
        if not self._admit():
            self._collect(keep=int(self._decode()))
        chunks, self._chunks = self._chunks, []
        return chunks

    def suspend(self) -> None:
        """Gives up every page. Rows keep their tokens, and recompute the rest later."""
        self.in_flight.clear()
        for row in sorted(self.running, key=lambda row: -row.request.index):
            self._evict(row)

    def _admit(self) -> bool:
        if not self.waiting or all(self.slots):
            return False
        row = self.waiting[0]
        if isinstance(row, Request):
            row = self.waiting[0] = Row(row, self.engine.reader, self._salt)
        done = self._claim_prompt_pages(row) if self.cached else 0
        if done is None:
            return False
        if row.queued == len(row.request.prompt):
            row.cached_tokens = done
        slot = self.slots.index(None)
        self.slots[slot] = row
        self.waiting.popleft()

        history: Any = np.zeros((1, self.engine.reader.max_seq_len), np.int32)
        history[0, : row.queued] = row.tokens
        if self.cached:
            history = self._prefill(row, history, done)
        _, self.history = self.run(put_row, None, self.history, np.int32(slot), history)
        self._collect(keep=0)
        return True

    def _claim_prompt_pages(self, row: Row) -> int | None:
        """Gives the row its pages and returns how many tokens they already hold, or None."""
        pages = self.engine.pages
        # The last token is always computed, because its logits are needed.
        shared = pages.find(row.page_keys(row.queued - 1))
        if self._wants_contiguous:
            shared = shared[: next((i for i, page in enumerate(shared) if page != i), None)]
        needed = _pages_for(row.queued) - sum(not pages.is_idle(page) for page in shared)
        # Rows that are running need room to grow, or this one would be evicted at once.
        if needed + len(self.running) > pages.available:
            if self.running:
                return None
            self.engine.suspend_all()
        row.pages = [pages.share(page) for page in shared]
        self._grow(row, row.queued)
        return len(shared) * PAGE_SIZE

    def _prefill(self, row: Row, history: np.ndarray, done: int) -> jax.Array:
        for start, count, width in prefill_chunks(done, row.queued, self.backend.prefill_widths):
            extended, sampled = self._call([row], history, [start], [count], [1], width)
        self.engine.pages.publish(row.pages, row.page_keys(row.queued))
        self._queue(sampled, [row], [1])
        return extended

    def _decode(self) -> bool:
        """Queues a step for the running rows, and says whether any needed one."""
        steps = self.backend.steps_per_call if self.cached else 1
        while self.cached and not self._make_room(steps):
            pass
        budgets = [min(steps, row.request.end - row.queued) if row else 0 for row in self.slots]
        if not any(budgets):
            return False
        lengths = [row.queued if row else 1 for row in self.slots]
        if self.cached:
            starts, counts, width = [length - 1 for length in lengths], [1] * len(lengths), 1
        else:
            starts, counts, width = [0] * len(lengths), lengths, bucket(max(lengths))
        self.history, sampled = self._call(
            self.slots, self.history, starts, counts, budgets, width, steps
        )
        self._queue(sampled, list(self.slots), budgets)
        return True

    def _make_room(self, steps: int) -> bool:
        """Gives every row the pages for `steps` more tokens, or takes one measure to free some."""
        wanted = {row: min(row.queued + steps, row.request.end) - 1 for row in self.running}
        missing = sum(max(0, _pages_for(n) - len(row.pages)) for row, n in wanted.items())
        if missing <= self.engine.pages.available:
            for row, length in wanted.items():
                self._grow(row, length)
            return True
        if self.in_flight:
            self._collect(keep=0)
        elif len(wanted) > 1:
            self._evict(max(wanted, key=lambda row: row.request.index))
        else:
            self.engine.suspend_all(spare=self)
        return False

    def _grow(self, row: Row, length: int) -> None:
        for i in range(len(row.pages), _pages_for(length)):
            row.pages.append(self.engine.pages.take(i if self._wants_contiguous else None))

    @property
    def _wants_contiguous(self) -> bool:
        return self.backend.cudnn and len(self.slots) == 1

    def _call(
        self, rows: list[Any], history: Any, starts: list[int], counts: list[int],
        budgets: list[int], width: int, steps: int = 1,
    ) -> tuple[jax.Array, Sampled]:  # fmt: skip
        table: Any = np.zeros((len(rows), _pages_for(self.engine.reader.max_seq_len)), np.int32)
        for pages, row in zip(table, rows, strict=True):
            if row:
                pages[: len(row.pages)] = row.pages
        contiguous = (
            self._wants_contiguous
            and width == 1
            and rows[0].pages == list(range(len(rows[0].pages)))
        )
        start, count, budget = np.array([starts, counts, budgets], np.int32)
        sampling = Sampling.of([(r.request.options, r.request.seed) if r else _IDLE for r in rows])
        pool, outputs = self.run(
            advance, self.engine.pool if self.cached else None,
            history, Span(start, count, table, contiguous), budget, sampling,
            width=width, steps=steps, recipe=self.recipe,
        )  # fmt: skip
        if self.cached:
            self.engine.pool = pool
        return outputs

    def _queue(self, sampled: Sampled, rows: list[Row | None], budgets: list[int]) -> None:
        for row, budget in zip(rows, budgets, strict=True):
            if row:
                row.queued += budget
        self.in_flight.append(_Queued(jax.copy_to_host_async(sampled), rows, budgets))

    def _collect(self, keep: int) -> None:
        """Waits for all but the newest `keep` calls, and hands their tokens to their rows."""
        while len(self.in_flight) > keep:
            sampled, rows, budgets = self.in_flight.popleft()
            sampled = jax.tree.map(np.asarray, sampled)
            compile_s = self.run.programs.compile_s - self._compile_s
            now = time.perf_counter() - self._began - compile_s
            for slot, (row, budget) in enumerate(zip(rows, budgets, strict=True)):
                if row and budget and not row.finish_reason:
                    self._chunks.append(row.accept(sampled, slot, budget, now, compile_s))
                    if row.finish_reason:
                        self.unfinished -= 1
                        self._vacate(row)

    def _evict(self, row: Row) -> None:
        # Ctrl-C in another call's turn can stop this halfway. It is then done again, and must
        # neither lose the row nor queue it twice.
        if not self.waiting or self.waiting[0] is not row:
            self.waiting.appendleft(row)
        self._vacate(row)

    def _vacate(self, row: Row) -> None:
        # The last token was sampled but never fed, so the cache does not have it.
        self.engine.pages.publish(row.pages, row.page_keys(len(row.tokens) - 1))
        self.engine.pages.release(row.pages)
        row.pages, row.queued = [], len(row.tokens)
        self.slots[self.slots.index(row)] = None


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
