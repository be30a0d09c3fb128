"""Decides each step: which rows run, on which tokens, and in which pages. Nothing here needs JAX.

A step spends a budget of tokens in each replica: one on each decoding row, then pieces of prompts,
then guesses. The scheduler knows a row's position without seeing its last token, so a step can be
planned while the one before it runs.

Calls share a step's places evenly. A row that loses its place to another call keeps its pages.

A row is evicted at most once, because it comes back with pages for all that it may generate, or
for its window and a step. So no token is computed more than twice.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

from jaxllama.engine.block_pool import Pages
from jaxllama.engine.kv_cache_manager import KVCacheManager
from jaxllama.engine.request import Lease, Queue, Row
from jaxllama.utils.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    replicas: int
    rows: int  # in a step, over all replicas
    pages: int  # in each replica
    page_size: int
    mixed_budget: int | None = None  # for a step with decoding rows, which wait for its end
    steps_ahead: int = 1  # that a row takes in one launch when it decodes alone

    @property
    def rows_per_replica(self) -> int:
        return ceil_div(self.rows, self.replicas)


@dataclasses.dataclass(slots=True)
class Segment:
    """One row's part of a step."""

    row: Row
    start: int
    size: int  # of the row's own tokens
    decoding: bool
    ends_row: bool  # so that a token is sampled after it
    guesses: int = 0  # that follow its tokens
    extra_steps: int = 0  # in each of which it is fed its last sample

    @property
    def samples(self) -> int:
        return self.ends_row + self.guesses


@dataclasses.dataclass
class Plan:
    key: Hashable
    budget: int
    segments: list[list[Segment]]  # for each replica
    awaits_masks: bool = False  # before it samples, which need the tokens of the step before

    def all_segments(self) -> list[Segment]:
        return [segment for own in self.segments for segment in own]

    @property
    def is_lone(self) -> bool:
        """Whether it is only one decoding row, in each replica at most, that can run ahead."""
        alone = all(len(own) <= 1 and all(s.decoding for s in own) for own in self.segments)
        return alone and not self.awaits_masks

    def room(self, replica: int) -> int:
        return self.budget - sum(s.size + s.guesses for s in self.segments[replica])


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._holdings = KVCacheManager(capacity.replicas, capacity.pages, capacity.page_size)
        self.running: list[Row] = []  # those that hold pages, oldest first
        self._queues: collections.deque[Queue] = collections.deque()  # the next to admit first
        self._leases: list[Lease] = []
        # Only the first of these gets pages. Otherwise small rows would starve a large one.
        self._short_of_pages: list[Queue | Lease] = []
        self._steps = 0

    @property
    def pages(self) -> list[Pages]:
        """For each replica."""
        return self._holdings.pages

    @property
    def is_contested(self) -> bool:
        """Whether anything is waiting for pages."""
        return bool(self._short_of_pages)

    def add(self, queue: Queue) -> None:
        queue.last_step = self._steps
        self._queues.append(queue)

    def remove(self, queue: Queue) -> None:
        """Ends all its rows. What they have computed stays cached."""
        for row in [row for row in self.running if row.queue is queue]:
            self._release(row)
        queue.waiting.clear()
        self._queues.remove(queue)
        self._leave_line(queue)

    def finish(self, row: Row) -> None:
        if row.pages:
            self._release(row)
        else:  # it was evicted while its last token was in flight
            row.queue.waiting.remove(row)

    def accept(self, segment: Segment, tokens: Sequence[int]) -> None:
        """Takes what a step sampled: a token, and one more for each right guess or extra step."""
        row = segment.row
        row.tokens += tokens
        row.pending -= 1 + segment.extra_steps
        row.computed += len(tokens) - 1 - segment.extra_steps

    def request_lease(self, lease: Lease) -> bool:
        """Says whether it has its pages at once. If not, a later `plan` grants them."""
        self._leases.append(lease)
        self._grant_leases()
        return lease.pages is not None

    def end_lease(self, lease: Lease) -> None:
        lease.ended = True
        if lease in self._leases:
            self._leases.remove(lease)
            self._leave_line(lease)
            for pages, held in zip(self.pages, lease.pages or (), strict=False):
                pages.release(held)

    def forget_cache(self) -> None:
        """After the pool is lost, and the steps in flight with it. Every row starts again."""
        for row in self.running[::-1]:
            self._release(row)
            row.queue.waiting.appendleft(row)
        for queue in self._queues:
            for row in queue.waiting:
                row.pending = 0
        for lease in [lease for lease in self._leases if lease.pages]:
            self.end_lease(lease)
        self._holdings = KVCacheManager(
            len(self.pages), self.capacity.pages, self.capacity.page_size
        )

    def plan(self, guesses: Callable[[Row], int] | None = None) -> Plan | None:
        """The next step, if any row can run. Keys take turns, the longest unserved first.

        `guesses` says how many a decoding row would like. The step must then be accepted before
        the next is planned.
        """
        for row in self.running:
            if window := row.request.window:
                self._holdings.slide(row, window)
        self._short_of_pages = [w for w in self._short_of_pages if _still_wants_pages(w)]
        self._grant_leases()
        was_contested = self.is_contested
        in_turn = sorted(self._queues, key=lambda queue: queue.last_step)
        for key in dict.fromkeys(queue.key for queue in in_turn):
            queues = [queue for queue in in_turn if queue.key == key]
            budget = max(queue.budget for queue in queues)
            plan = Plan(key, budget, [[] for _ in self.pages])
            rows, openings = self._share_places(key)
            self._continue_rows(plan, rows, openings)
            self._admit_rows(plan, openings)
            if guesses:
                self._add_guesses(plan, guesses)
            elif plan.is_lone:
                self._add_extra_steps(plan)
            if any(plan.segments):
                self._steps += 1
                for queue in queues:
                    queue.last_step = self._steps
                return plan
        # Paused rows may now have to run, to free their pages.
        return self.plan(guesses) if self.is_contested and not was_contested else None

    def _share_places(self, key: Hashable) -> tuple[list[Row], collections.Counter[Queue]]:
        """The running rows that go on, oldest first, and how many rows each call may add.

        Every call gets a first place before any gets a second, and so on.
        """
        running: dict[Queue, list[Row]] = collections.defaultdict(list)
        for row in self.running:
            if self._may_run(row, key):
                running[row.queue].append(row)
        waiting = [
            queue for queue in self._queues if queue.key == key and _still_wants_pages(queue)
        ]
        if self.is_contested:  # no place is kept for a row that may get no pages
            openings, waiting = collections.Counter(dict.fromkeys(waiting, self.capacity.rows)), []
        else:
            openings = collections.Counter()
        going_on, taken, free, rank = set(), [0] * len(self.pages), self.capacity.rows, 0
        while free and (running or waiting):
            for own in running.values():
                if free and self._has_place(taken, own[rank].replica):
                    going_on.add(own[rank])
                    taken[own[rank].replica] += 1
                    free -= 1
            for queue in [queue for queue in waiting if queue not in running][:free]:
                openings[queue] += 1
                free -= 1
            rank += 1
            running = {queue: own for queue, own in running.items() if len(own) > rank}
            waiting = [queue for queue in waiting if len(queue.waiting) > openings[queue]]
        return [row for row in self.running if row in going_on], openings

    def _continue_rows(self, plan: Plan, rows: list[Row], joining: Iterable[Queue]) -> None:
        for row in rows:
            self._grow(row)
        if self.capacity.mixed_budget and any(row.is_decoding for row in rows):
            most = max(collections.Counter(row.replica for row in rows).values())
            plan.budget = min(plan.budget, max(self.capacity.mixed_budget, 2 * most))
        prompts = [row for row in rows if row.pages and not row.is_decoding]
        for row in rows:
            if row.pages and row.is_decoding and plan.room(row.replica):
                self._schedule(plan, row, plan.room(row.replica))
        for i, row in enumerate(prompts):
            if room := plan.room(row.replica):
                later = [*prompts[i + 1 :], *(queue.waiting[0] for queue in joining)]
                shares = any(_may_overtake(other, row) for other in later)
                self._schedule(plan, row, ceil_div(room, 2) if shares else room)

    def _may_run(self, row: Row, key: Hashable) -> bool:
        resting = row.queue.paused and not self.is_contested
        return row.queue.key == key and row.needs_steps and not resting

    def _has_place(self, taken: Sequence[int], replica: int) -> bool:
        return taken[replica] < self.capacity.rows_per_replica and sum(taken) < self.capacity.rows

    def _grow(self, row: Row) -> None:
        """Finds a page for the row's next token, by evicting the latest rows if it must."""
        pages = self.pages[row.replica]
        while row.pages and self._holdings.reach(row) == row.computed:
            if pages.available:
                row.pages += pages.take(1)
                continue
            victim = next(
                other
                for other in reversed(self.running)
                if other.replica == row.replica and other.needs_steps and not other.was_evicted
            )
            self._release(victim)
            victim.was_evicted = True
            victim.queue.waiting.appendleft(victim)

    def _schedule(self, plan: Plan, row: Row, most_tokens: int) -> None:
        end = min(row.length, self._holdings.reach(row))
        size = min(end - row.computed, most_tokens)
        ends_row = row.computed + size == row.length
        segment = Segment(row, row.computed, size, row.is_decoding, ends_row)
        plan.segments[row.replica].append(segment)
        plan.awaits_masks |= ends_row and row.request.constraint is not None
        row.computed += size
        row.pending += ends_row
        # Steps run in order, and a layer stores all of a step's keys before any row attends. So
        # even a row later in this step can share these pages.
        self._holdings.publish(row)

    def _admit_rows(self, plan: Plan, openings: collections.Counter[Queue]) -> None:
        """Calls take turns, a row at a time, so that a long list delays no other call."""
        while queue := next(
            (q for q in self._queues if openings[q] and self._admit(plan, q)), None
        ):
            openings[queue] -= 1

    def _admit(self, plan: Plan, queue: Queue) -> bool:
        if not queue.waiting or queue.waiting[0].pending:
            return False
        taken = [len(own) for own in plan.segments]
        replicas = [r for r in range(len(taken)) if self._has_place(taken, r) and plan.room(r)]
        if not replicas:
            return False
        row = queue.waiting[0]
        replicas.sort(key=taken.__getitem__)
        if not (self._is_first_in_line(queue) and self._holdings.admit(row, replicas)):
            self._join_line(queue)
            return False
        self._leave_line(queue)
        self._queues.remove(queue)
        self._queues.append(queue)
        self.running.append(queue.waiting.popleft())
        self._schedule(plan, row, plan.room(row.replica))
        return True

    def _add_guesses(self, plan: Plan, guesses: Callable[[Row], int]) -> None:
        for segment in plan.all_segments():
            row = segment.row
            if segment.decoding and row.pending == 1:
                segment.guesses = self._make_room(row, min(guesses(row), plan.room(row.replica)))

    def _add_extra_steps(self, plan: Plan) -> None:
        for segment in plan.all_segments():
            row = segment.row
            segment.extra_steps = self._make_room(row, self.capacity.steps_ahead - 1)
            row.computed += segment.extra_steps
            row.pending += segment.extra_steps

    def _make_room(self, row: Row, tokens: int) -> int:
        """For as many of these further tokens as its limit allows, in pages that nothing wants."""
        tokens = min(tokens, row.request.end - row.length)
        if not self.is_contested:
            self._holdings.extend(row, row.computed + tokens)
        return min(tokens, self._holdings.reach(row) - row.computed)

    def _grant_leases(self) -> None:
        for lease in filter(_still_wants_pages, self._leases):
            fits = all(pages.available >= lease.size for pages in self.pages)
            if fits and self._is_first_in_line(lease):
                lease.pages = [pages.take(lease.size) for pages in self.pages]
                self._leave_line(lease)
            else:
                self._join_line(lease)

    def _is_first_in_line(self, waiter: Queue | Lease) -> bool:
        return not self._short_of_pages or self._short_of_pages[0] is waiter

    def _join_line(self, waiter: Queue | Lease) -> None:
        if waiter not in self._short_of_pages:
            self._short_of_pages.append(waiter)

    def _leave_line(self, waiter: Queue | Lease) -> None:
        if waiter in self._short_of_pages:
            self._short_of_pages.remove(waiter)

    def _release(self, row: Row) -> None:
        self._holdings.release(row)
        self.running.remove(row)


def _may_overtake(short: Row, long: Row) -> bool:
    """Prompts of like length keep their order, so that the later can share the earlier's pages."""
    left = len(short.request.prompt) - short.computed
    return short.queue is not long.queue and 2 * left < long.length - long.computed


def _still_wants_pages(waiter: Queue | Lease) -> bool:
    if isinstance(waiter, Lease):
        return waiter.pages is None
    return bool(waiter.waiting) and not waiter.paused
