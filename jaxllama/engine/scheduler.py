"""Decides each step: which rows run, on which tokens, and in which pages. Nothing here needs JAX.

This is continuous batching with chunked prefill. A step has a budget of tokens in each replica. It
goes to decoding rows first, then to chunks of prompts, then to draft tokens. The scheduler knows a
row's position without seeing its last token, so a step is scheduled while the one before it runs.

Calls share a step's rows evenly. A row that loses its place to another call keeps its pages.
A step has rows of only so many named adapters, and those of the oldest rows come first.

When the KV cache is full, the latest row is preempted. That happens to it at most once, because it
comes back with pages for all that it may generate. So no token is computed more than twice.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from jaxllama.engine.kv_cache_manager import KVCacheManager
from jaxllama.engine.request import RequestQueue, Row
from jaxllama.utils.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    replicas: int  # the size of the mesh's `data` axis. Each has its own pages.
    max_rows: int  # in a step, over all replicas
    pages: int  # in each replica
    page_size: int
    mixed_budget: int | None = None  # a lower budget for a step that decoding rows must wait for
    multi_steps: int = 1  # that a row takes in one launch when it decodes alone

    @property
    def rows_per_replica(self) -> int:
        return ceil_div(self.max_rows, self.replicas)


@dataclasses.dataclass(slots=True)
class ScheduledRow:
    """One row's part of a step: a chunk of its prompt, or the token that it decodes."""

    row: Row
    start: int  # the position of its first token in this step
    size: int  # without its draft tokens
    decoding: bool
    reaches_last_token: bool  # of the row, so that the next one is sampled
    num_draft_tokens: int = 0  # that follow its own
    extra_steps: int = 0  # in each of which it is fed its last sample


@dataclasses.dataclass
class SchedulerOutput:
    """One step."""

    batch_key: Hashable
    token_budget: int  # of each replica
    by_replica: list[list[ScheduledRow]]
    max_rows: int = 0  # over all replicas
    max_loras: int | None = None
    needs_bitmasks: bool = False  # for structured outputs. They follow from the step before.

    def __post_init__(self) -> None:
        # Whoever adds to the step keeps these up to date. Each replica's tokens include drafts.
        self.num_tokens = [sum(s.size + s.num_draft_tokens for s in own) for own in self.by_replica]
        self.prefilling = [scheduled.row for scheduled in self.rows if not scheduled.decoding]

    @property
    def rows(self) -> list[ScheduledRow]:
        return list(itertools.chain.from_iterable(self.by_replica))

    @property
    def is_single_decode(self) -> bool:
        """Whether each replica has at most one row, which decodes and can take several steps."""
        alone = all(len(own) <= 1 for own in self.by_replica)
        return alone and not (self.prefilling or self.needs_bitmasks)

    def budget_left(self, replica: int) -> int:
        return self.token_budget - self.num_tokens[replica]

    @property
    def adapters(self) -> list[Any]:
        """The named ones that its rows take."""
        each = (scheduled.row.request.adapter for own in self.by_replica for scheduled in own)
        return list(filter(None, dict.fromkeys(each)))

    def has_lora_slot_for(self, row: Row) -> bool:
        adapter = row.request.adapter
        return adapter is None or len({adapter, *self.adapters}) <= (self.max_loras or 0)


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.kv_cache_manager = KVCacheManager(config.replicas, config.pages, config.page_size)
        self.running: list[Row] = []  # oldest first
        self._queues: collections.deque[RequestQueue] = collections.deque()  # in order of admission
        # Only the first of these gets pages. Otherwise small rows would starve a large one.
        self._short_of_pages: list[RequestQueue] = []
        self._steps = 0

    def add(self, queue: RequestQueue) -> None:
        queue.last_step = self._steps
        self._queues.append(queue)

    def remove(self, queue: RequestQueue) -> None:
        """Ends all its rows. What they have computed stays in the prefix cache."""
        for row in [row for row in self.running if row.queue is queue]:
            self._free(row)
        queue.waiting.clear()
        self._queues.remove(queue)
        self._stop_waiting_for_pages(queue)

    def finish(self, row: Row) -> None:
        row.is_finished = True
        if row.is_running:
            self._free(row)
        else:  # it was preempted while its last token was in flight
            row.queue.waiting.remove(row)

    def update_from_output(self, scheduled: ScheduledRow, tokens: Sequence[int]) -> None:
        """Takes a row's new token, and one more for each accepted draft token or extra step."""
        row = scheduled.row
        row.tokens += tokens
        if accepted := len(tokens) - 1 - scheduled.extra_steps:
            row.length += accepted
            row.computed += accepted

    def reset_cache(self) -> None:
        """After the KV cache is lost, and the steps in flight with it. Rows are computed again."""
        for row in self.running[::-1]:
            self._free(row)
            row.queue.waiting.appendleft(row)
            if not row.request.is_recomputable:
                del row.tokens[len(row.request.prompt) :]
        for queue in self._queues:
            for row in queue.waiting:
                row.length = len(row.tokens)
        config = self.config
        self.kv_cache_manager = KVCacheManager(config.replicas, config.pages, config.page_size)

    def schedule(self, draft_tokens: Callable[[Row], int] | None = None) -> SchedulerOutput | None:
        """The next step, if any row can run. Batch keys take turns, the longest unserved first.

        `draft_tokens` says how many a decoding row would like. If the step has any, its output
        must be taken before the next step is scheduled.
        """
        for row in self.running:
            if window := row.request.window:
                self.kv_cache_manager.slide_window(row, window)
        self._short_of_pages = list(filter(_wants_admission, self._short_of_pages))
        was_short = bool(self._short_of_pages)
        in_turn = sorted(self._queues, key=lambda queue: queue.last_step)
        for key in dict.fromkeys(queue.batch_key for queue in in_turn):
            queues = [queue for queue in in_turn if queue.batch_key == key]
            budget = max(queue.token_budget for queue in queues)
            step = SchedulerOutput(key, budget, [[] for _ in range(self.config.replicas)])
            step.max_rows = queues[0].max_rows or self.config.max_rows
            step.max_loras = queues[0].max_loras
            rows, admission_quota = self._assign_batch_rows(step)
            self._schedule_running(step, rows, admission_quota)
            self._schedule_waiting(step, admission_quota)
            if draft_tokens:
                self._add_draft_tokens(step, draft_tokens)
            elif step.is_single_decode and queues[0].samples:
                self._add_extra_steps(step)
            if any(step.by_replica):
                self._steps += 1
                for queue in queues:
                    queue.last_step = self._steps
                return step
        # Paused rows may now have to run, to free their pages.
        return self.schedule(draft_tokens) if self._short_of_pages and not was_short else None

    def _assign_batch_rows(
        self, step: SchedulerOutput
    ) -> tuple[list[Row], collections.Counter[RequestQueue]]:
        """The running rows that get a place in the step, and how many rows each call may add.

        Every call gets a first place before any gets a second, and so on.
        """
        key, replicas = step.batch_key, self.config.replicas
        # A paused row runs all the same while others wait for pages, so that it frees its own.
        may_pause = not self._short_of_pages
        rows = [
            row
            for row in self.running
            if row.queue.batch_key == key
            and row.needs_steps
            and not (may_pause and row.queue.paused)
        ]
        waiting = [q for q in self._queues if _wants_admission(q) and q.batch_key == key]
        if step.max_loras:
            rows, waiting = _within_lora_slots(rows, waiting, step.max_loras)
        quota: collections.Counter[RequestQueue] = collections.Counter()
        if self._short_of_pages:  # no place is kept for a row that may get no pages
            quota.update(dict.fromkeys(waiting, step.max_rows))
            waiting = []

        free = step.max_rows - len(rows)
        if free >= 0 and self._most_in_a_replica(rows) <= ceil_div(step.max_rows, replicas):
            # Usually no row has to give way, and dealing the places out one by one can be saved.
            is_alone = len(waiting) == 1 and all(row.queue is waiting[0] for row in rows)
            if is_alone or sum(len(queue.waiting) for queue in waiting) <= free:
                quota.update({queue: min(free, len(queue.waiting)) for queue in waiting})
                return rows, +quota

        running: dict[RequestQueue, list[Row]] = collections.defaultdict(list)
        for row in rows:
            running[row.queue].append(row)
        chosen, taken, free, rank = set(), [0] * replicas, step.max_rows, 0
        while free and (running or waiting):
            for own in running.values():
                if free and self._has_room(step, taken, own[rank].replica):
                    chosen.add(own[rank])
                    taken[own[rank].replica] += 1
                    free -= 1
            for queue in [queue for queue in waiting if queue not in running][:free]:
                quota[queue] += 1
                free -= 1
            rank += 1
            running = {queue: own for queue, own in running.items() if len(own) > rank}
            waiting = [queue for queue in waiting if len(queue.waiting) > quota.get(queue, 0)]
        return [row for row in rows if row in chosen], quota

    def _most_in_a_replica(self, rows: Sequence[Row]) -> int:
        if self.config.replicas == 1:
            return len(rows)
        replicas = [row.replica for row in rows]
        return max(map(replicas.count, range(self.config.replicas)))

    def _has_room(self, step: SchedulerOutput, taken: Sequence[int], replica: int) -> bool:
        return taken[replica] < ceil_div(step.max_rows, len(taken)) and sum(taken) < step.max_rows

    def _schedule_running(
        self, step: SchedulerOutput, rows: list[Row], admission_quota: Iterable[RequestQueue]
    ) -> None:
        page_size = self.config.page_size
        for row in rows:
            if row.computed % page_size == 0:
                self._allocate_or_preempt(row)
        decoding: list[Row] = []
        prefilling: list[Row] = []
        for row in rows:
            if row.is_running:
                (decoding if row.is_decoding else prefilling).append(row)
        if decoding and self.config.mixed_budget:
            lower = max(self.config.mixed_budget, 2 * self._most_in_a_replica(rows))
            step.token_budget = min(step.token_budget, lower)
        for row in decoding:
            if step.num_tokens[row.replica] < step.token_budget:
                self._add(step, ScheduledRow(row, row.computed, 1, True, True))
        for i, row in enumerate(prefilling):
            if left := step.budget_left(row.replica):
                later = [*prefilling[i + 1 :], *(queue.waiting[0] for queue in admission_quota)]
                leaves_half = any(_may_overtake(other, row) for other in later)
                self._schedule_row(step, row, ceil_div(left, 2) if leaves_half else left)

    def _allocate_or_preempt(self, row: Row) -> None:
        """Finds a page for the row's next token, by preempting the latest rows if it must."""
        while row.is_running and self.kv_cache_manager.allocated_length(row) == row.computed:
            if self.kv_cache_manager.block_pools[row.replica].num_free:
                self.kv_cache_manager.extend(row, row.computed + 1)
                continue
            victim = next(
                other
                for other in reversed(self.running)
                if other.replica == row.replica
                and other.pages
                and other.needs_steps
                and other.is_preemptible
            )
            self._free(victim)
            victim.was_preempted = True
            victim.queue.waiting.appendleft(victim)

    def _schedule_row(self, step: SchedulerOutput, row: Row, most_tokens: int) -> None:
        end = min(row.length, self.kv_cache_manager.allocated_length(row))
        size = min(end - row.computed, most_tokens)
        reaches_last_token = row.computed + size == row.length
        if not row.is_decoding:
            step.prefilling.append(row)
        self._add(step, ScheduledRow(row, row.computed, size, row.is_decoding, reaches_last_token))

    def _add(self, step: SchedulerOutput, scheduled: ScheduledRow) -> None:
        row, size = scheduled.row, scheduled.size
        step.by_replica[row.replica].append(scheduled)
        step.num_tokens[row.replica] += size
        row.computed += size
        if scheduled.reaches_last_token:
            row.length += 1
            if row.needs_bitmask:
                step.needs_bitmasks = True
        # Steps run in order, and a layer stores all of a step's keys before any row attends. So
        # even a row later in this step can share these pages.
        if row.computed >= (row.cached_pages + 1) * self.config.page_size:
            self.kv_cache_manager.cache_full_pages(row)

    def _schedule_waiting(
        self, step: SchedulerOutput, admission_quota: collections.Counter[RequestQueue]
    ) -> None:
        """Calls take turns, a row at a time, so that a long list delays no other call."""
        while admission_quota and (
            queue := next(
                (q for q in self._queues if admission_quota.get(q) and self._admit(step, q)), None
            )
        ):
            admission_quota[queue] -= 1

    def _admit(self, step: SchedulerOutput, queue: RequestQueue) -> bool:
        if not queue.waiting or queue.waiting[0].num_placeholders:
            return False
        taken = [len(own) for own in step.by_replica]
        replicas = [
            r for r in range(len(taken)) if self._has_room(step, taken, r) and step.budget_left(r)
        ]
        row, short = queue.waiting[0], self._short_of_pages
        if not (replicas and step.has_lora_slot_for(row)):
            return False
        replicas.sort(key=taken.__getitem__)
        has_turn = not short or short[0] is queue or row.request.has_own_cache
        if not (has_turn and self.kv_cache_manager.allocate(row, replicas)):
            if queue not in short:
                short.append(queue)
            return False
        self._stop_waiting_for_pages(queue)
        self._queues.remove(queue)
        self._queues.append(queue)
        row.is_running, row.tokens = True, row.tokens.copy()
        self.running.append(queue.waiting.popleft())
        self._schedule_row(step, row, step.budget_left(row.replica))
        return True

    def _add_draft_tokens(self, step: SchedulerOutput, wanted: Callable[[Row], int]) -> None:
        for scheduled in step.rows:
            row = scheduled.row
            if scheduled.decoding and row.num_placeholders == 1:
                count = min(wanted(row), step.budget_left(row.replica))
                scheduled.num_draft_tokens = self._allocate_ahead(row, count)
                step.num_tokens[row.replica] += scheduled.num_draft_tokens

    def _add_extra_steps(self, step: SchedulerOutput) -> None:
        for scheduled in step.rows:
            row = scheduled.row
            if not row.queue.multi_step:
                continue
            scheduled.extra_steps = self._allocate_ahead(row, self.config.multi_steps - 1)
            row.computed += scheduled.extra_steps
            row.length += scheduled.extra_steps

    def _allocate_ahead(self, row: Row, tokens: int) -> int:
        """For as many of these further tokens as its limit allows, in pages that nobody wants."""
        tokens = min(tokens, row.request.end - row.length)
        if not row.needs_bitmask:  # and neither may any of these
            tokens = min(tokens, row.masked_from - row.length)
        if not self._short_of_pages:
            self.kv_cache_manager.extend(row, row.computed + tokens)
        return min(tokens, self.kv_cache_manager.allocated_length(row) - row.computed)

    def _stop_waiting_for_pages(self, queue: RequestQueue) -> None:
        if queue in self._short_of_pages:
            self._short_of_pages.remove(queue)

    def _free(self, row: Row) -> None:
        self.kv_cache_manager.free(row)
        self.running.remove(row)
        row.is_running = False


def _within_lora_slots(
    rows: list[Row], waiting: list[RequestQueue], slots: int
) -> tuple[list[Row], list[RequestQueue]]:
    """The running rows whose adapters get a slot, and the calls whose next row may start.

    Once a row has to wait for a slot, no later call starts a row that has an adapter. Otherwise
    busy adapters would never leave theirs.
    """
    wanted = list(filter(None, dict.fromkeys(row.request.adapter for row in rows)))
    held, is_blocked, admitted = {None, *wanted[:slots]}, len(wanted) > slots, []
    for queue in waiting:
        adapter = queue.waiting[0].request.adapter
        is_blocked |= adapter not in held and len(wanted) >= slots
        if adapter is None or not is_blocked:
            admitted.append(queue)
    return [row for row in rows if row.request.adapter in held], admitted


def _may_overtake(short: Row, long: Row) -> bool:
    """Whether `short` belongs to another call, and has under half as many tokens left as `long`.

    Prompts of like length keep their order, so that the later can share the earlier's pages.
    """
    left = len(short.request.prompt) - short.computed
    return short.queue is not long.queue and 2 * left < long.length - long.computed


def _wants_admission(queue: RequestQueue) -> bool:
    return bool(queue.waiting) and not queue.paused
