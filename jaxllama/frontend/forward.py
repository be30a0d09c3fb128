"""Runs the model over given tokens, for its values at some sites. Nothing is sampled.

Scores, logits, activations and `step` all come from here. Prompts often share a beginning, as a
question's choices do, and prefix caching would share only whole pages of it. So they are sorted,
and neighbours are packed into one request: the first prompt, and then what is new in each of the
others. The scheduler gives that request pages and chunks as it does any prompt. Each prompt's
table lists single slots in those pages, so prompts can part at any token.

    prompts          A B C x y    A B C z
    packed request   A B C x y z
    tables           0 1 2 3 4    0 1 2 5

So here one `Row` of the scheduler is a whole pack, and each `BatchRow` is a `Branch` of it.
"""

import dataclasses
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllama.engine.call import ForwardCall
from jaxllama.engine.input_batch import BatchRow, BatchShape, build_batch, build_uncached_batch
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.request import Request, RequestQueue, Row
from jaxllama.engine.scheduler import SchedulerOutput
from jaxllama.engine.step import run_model
from jaxllama.errors import SettingError
from jaxllama.frontend.device_memory import run_with_room
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.hooks.activation_hooks import TracedHooks
from jaxllama.hooks.sites import NORM, PATTERN, stream_sites
from jaxllama.model import PAGE_SIZE, KVCache
from jaxllama.utils.arithmetic import bucket, ceil_div, shared_length

_LENGTHS = (512,)  # the buckets of the longest prompt
_MOST_BRANCHES = 64  # in a step
_PACKS_IN_A_STEP = 4  # of a replica at most, which is enough to fill it

Values = dict[str, np.ndarray]  # by site, with a first axis over a prompt's tokens


@dataclasses.dataclass(eq=False)
class Branch:
    """One prompt's part of a packed request."""

    request: Request
    tokens: Sequence[int]  # those that are computed for it
    start: int  # the position of the first of them in its prompt
    offset: int  # and in the packed request
    end: int  # where the next branch begins there
    # The position in the packed request of each of its prompt's tokens. With a cache of the user's
    # own, it is the row's pages there.
    table: np.ndarray
    shared: int = 0  # how many tokens it has in common with the prompt before it
    replica: int | None = None  # that holds its row of the user's own cache
    values: Values = dataclasses.field(default_factory=dict)  # for `tokens`


def site_values(
    engine: LLMEngine,
    snapshot: Snapshot,
    requests: Sequence[Request],
    hooks: TracedHooks,
    sites: tuple[str, ...],
) -> Generator[tuple[int, Values], None, None]:
    """The index and the values of each request that has any tokens. Close it after use."""
    requests = [request for request in requests if request.prompt]
    if not requests:
        return
    lengths = [len(request.prompt) for request in requests]
    has_pattern = any(site.endswith(PATTERN) for site in sites)
    is_whole = has_pattern or hooks.for_length or hooks.calls_python
    with engine.open_call(snapshot):
        config, sizes = engine.shapes.scheduler, engine.shapes.buckets.prefill
        capacity = config.pages * PAGE_SIZE
        if max(lengths) <= capacity and snapshot.cache_layers is not None and not is_whole:
            work = max(*lengths, ceil_div(sum(lengths), config.replicas))
            tokens = bucket(min(work, sizes[-1]), sizes)
            shape, packs = plan_packs(requests, tokens, capacity, config.replicas)
            call = PackedCall(engine, snapshot, packs, shape, hooks, sites)
            yield from _whole_prompts(engine.ordered_outputs(call), sites)
            return
    # Outside the open call, so that the cache can lend its memory.
    yield from _uncached_values(engine, snapshot, requests, hooks, sites)


def _whole_prompts(
    packs: Iterator[list[Branch]], sites: tuple[str, ...]
) -> Iterator[tuple[int, Values]]:
    """Puts the values of each branch's shared beginning before its own."""
    previous: Values = {}
    for pack in packs:
        for branch in pack:
            values, branch.values = branch.values, {}
            if branch.shared:  # `previous` begins with the same tokens
                new = {site: [x[branch.shared - branch.start :]] for site, x in values.items()}
                values = {
                    site: np.concatenate([previous[site][: branch.shared], *new.get(site, ())])
                    for site in sites
                }
            previous = values
            yield branch.request.index, values


def plan_packs(
    requests: Sequence[Request], step_tokens: int, capacity: int, replicas: int
) -> tuple[BatchShape, list[tuple[Request, list[Branch]]]]:
    """The shape of each step, and the packed requests, which have at most `capacity` tokens."""
    ordered = sorted(requests, key=lambda r: (r.adapter_id, r.salt, r.prompt))
    shared = [0, *itertools.starmap(_shared_length, itertools.pairwise(ordered))]
    lengths = [len(request.prompt) for request in ordered]
    # Small packs free their pages soon, and give every replica some work.
    enough = min(step_tokens, ceil_div(sum(lengths) - sum(shared), replicas))
    # A pack needs all its pages at once, so a larger one might wait for other calls to finish.
    largest = min(capacity, max(max(lengths) + step_tokens, capacity // 8))
    # A shorter branch is followed by unused slots, which bounds the number of branches in a step.
    spacing = max(4, step_tokens // _MOST_BRANCHES)

    def is_full(pack: list[Branch], request: Request, common: int) -> bool:
        # A new pack finds in the prefix cache only the whole pages that it shares with this one's
        # first prompt, and computes the rest of its beginning again.
        repeated = common - _shared_length(pack[0].request, request) // PAGE_SIZE * PAGE_SIZE
        size = pack[-1].end + len(request.prompt) - common
        is_worth_it = size - pack[0].shared > max(enough, 64 * repeated)
        return is_worth_it or size > (largest if repeated < PAGE_SIZE else capacity)

    packs: list[list[Branch]] = []
    for request, length, common in zip(ordered, lengths, shared, strict=True):
        new = length - common  # 0 for a repeated prompt, which takes no room
        room = max(new, spacing) if new else 0
        # The scheduler counts a step's adapters by its packs.
        is_first = not packs or packs[-1][0].request.adapter is not request.adapter
        if is_first or (new and is_full(packs[-1], request, common)):
            table = np.arange(length, dtype=np.int32)
            packs.append([Branch(request, request.prompt, 0, 0, common + room, table, common)])
        else:
            before, tokens = packs[-1][-1], request.prompt[common:]
            table = np.append(before.table[:common], np.arange(new, dtype=np.int32) + before.end)
            end = before.end + room
            packs[-1].append(Branch(request, tokens, common, before.end, end, table, common))

    packed = []
    for number, pack in enumerate(packs):
        first, following = pack[0].request, packs[number + 1 : number + 2]
        size = min(pack[-1].end, capacity)
        request = Request(
            index=number,
            # The scheduler only counts these, so zeros stand in for the later branches' ids.
            prompt=first.prompt + [0] * (size - len(first.prompt)),
            end=size + 1,  # one step that reaches its last token finishes it
            adapter=first.adapter,
            salt=first.salt,
            max_cache_hit=pack[0].shared,  # whose values have come with the pack before
            max_cache_write=_shared_length(first, following[0][0].request) if following else 0,
        )
        packed.append((request, pack))
    # A step may begin inside one branch and end inside another.
    shape = BatchShape(step_tokens, step_tokens // spacing + 2, bucket(max(lengths), _LENGTHS))
    return shape, packed


def _shared_length(a: Request, b: Request) -> int:
    """Prompts whose hooks or adapters differ share nothing."""
    return shared_length(a.prompt, b.prompt) if a.salt == b.salt else 0


class PackedCall(ForwardCall[tuple[int, list[Branch]]]):
    """Gives each packed request's index and its branches, with their values filled in."""

    def __init__(
        self,
        engine: LLMEngine,
        snapshot: Snapshot,
        packs: Sequence[tuple[Request, list[Branch]]],
        shape: BatchShape,
        hooks: TracedHooks,
        sites: tuple[str, ...],
        own_cache: KVCache | None = None,
    ) -> None:
        # Layers after the last site are skipped, so a page serves only passes for the same sites.
        salt = repr((snapshot.version, hooks.identity, sites)).encode()
        replicas = engine.shapes.scheduler.replicas
        queue = RequestQueue(
            object(), salt, shape.tokens, samples=False, max_rows=_PACKS_IN_A_STEP * replicas
        )
        slots = next((request.adapter.slots for request, _ in packs if request.adapter), None)
        queue.max_loras = slots.layout.slots if slots else None
        super().__init__(queue, (request for request, _ in packs))
        self.own_cache, self._packs = own_cache, [pack for _, pack in packs]
        self._shape = shape._replace(hook_params=hooks.param_shapes, has_adapters=bool(slots))
        self._slots, loras = slots, slots.layout if slots else None
        padding = self._batch([[]] * replicas)
        state = own_cache or engine.runner.kv_cache_shape
        computation = Computation(
            run_model, state, (padding,), {"sites": sites}, hooks=hooks.bound, loras=loras
        )
        (self._program,) = engine.programs.compile(snapshot, [computation])

    def launch(self, runner: ModelRunner, step: SchedulerOutput) -> Any:
        def batch_row(row: Row, branch: Branch, part: slice) -> BatchRow:
            table = branch.table
            if not self.own_cache:
                page, slot = np.divmod(table[: branch.start + part.stop], PAGE_SIZE)
                table = np.take(row.pages, page) * PAGE_SIZE + slot
            is_decoding = bool(self.own_cache) and len(branch.tokens) == 1
            start = branch.start + part.start
            return BatchRow(branch.request, branch.tokens[part], start, table, is_decoding)

        batch = self._batch([list(itertools.starmap(batch_row, own)) for own in self._parts(step)])
        if not self.own_cache:
            loras = self._slots.activate(step.adapters) if self._slots else None
            return runner.execute_on_cache(self._program, batch, loras=loras)
        self.own_cache, outputs = self._program(self.own_cache, batch)
        return outputs

    def process_outputs(self, step: SchedulerOutput, outputs: Values) -> list[Row]:
        for replica, own in enumerate(self._parts(step)):
            end = 0
            for _, branch, part in own:
                start, end = end, end + part.stop - part.start
                for site, x in outputs.items():
                    if site not in branch.values:
                        branch.values[site] = np.empty((len(branch.tokens), *x.shape[2:]), x.dtype)
                    branch.values[site][part] = x[replica, start:end]
        finished = [scheduled.row for scheduled in step.rows if scheduled.reaches_last_token]
        self.unread += [(row.request.index, self._packs[row.request.index]) for row in finished]
        return finished

    def _parts(self, step: SchedulerOutput) -> list[list[tuple[Row, Branch, slice]]]:
        """For each replica, the branches in this step, and which of their tokens."""
        parts: list[list[tuple[Row, Branch, slice]]] = [[] for _ in step.by_replica]
        for replica, own in enumerate(step.by_replica):
            for chunk in own:
                for branch in self._packs[chunk.row.request.index]:
                    start = chunk.start - branch.offset
                    part = slice(max(start, 0), min(start + chunk.size, len(branch.tokens)))
                    if part.start < part.stop:
                        home = replica if branch.replica is None else branch.replica
                        parts[home].append((chunk.row, branch, part))
        return parts

    def _batch(self, by_replica: Sequence[Sequence[BatchRow]]) -> Any:
        batch = build_batch(by_replica, self._shape)
        if self.own_cache or batch.rows is None:
            return batch
        slots = batch.rows.table.reshape(len(batch.rows.table), -1, PAGE_SIZE)
        return batch._replace(rows=batch.rows._replace(table=slots))


def _uncached_values(
    engine: LLMEngine,
    snapshot: Snapshot,
    requests: Sequence[Request],
    hooks: TracedHooks,
    sites: tuple[str, ...],
) -> Iterator[tuple[int, Values]]:
    """Passes prompts whole, between two steps, for what needs all of one at once.

    That is a prompt longer than the KV cache, an attention pattern, some plain hooks, and a user's
    module that mixes tokens.
    """
    replicas, budget = engine.shapes.scheduler.replicas, engine.shapes.buckets.prefill[-1]
    ordered = sorted(requests, key=lambda r: (r.adapter_id, len(r.prompt)))
    kinds = itertools.groupby(ordered, key=lambda r: (r.adapter, hooks.width(len(r.prompt))))
    for (adapter, width), alike in kinds:
        rows = 1 if len(requests) == 1 else max(1, budget // width)
        shape = BatchShape(width, rows, 0, hooks.param_shapes, bool(adapter))
        bound, loras = hooks.for_width(width), adapter.slots.layout if adapter else None
        while group := list(itertools.islice(alike, rows * replicas)):
            batch = build_uncached_batch([BatchRow(r, r.prompt) for r in group], replicas, shape)
            computation = Computation(
                run_model, None, (batch,), {"sites": sites}, hooks=bound, loras=loras
            )
            found = without_padding(run_with_room(engine, snapshot, computation, adapter), group)
            yield from ((request.index, own) for request, own in zip(group, found, strict=True))


def check_causal(engine: LLMEngine, snapshot: Snapshot) -> None:
    """A module that read later tokens or other rows would read padding and other prompts.

    A mask may be one of its variables, so only a run can tell. One row goes through twice. The
    second time it is longer, and has another place beside another row.
    """
    if snapshot.cache_layers is not None or snapshot.is_causal.is_set():
        return
    model, hooks = snapshot.model, TracedHooks()
    sites = *stream_sites(model.n_layers), NORM
    short = hooks.width(1)
    long = min(2 * short, hooks.width(engine.input_processor.max_seq_len))
    row, *others = np.random.default_rng(0).integers(model.config.vocab_size, size=(3, long))

    def run(*rows: np.ndarray) -> dict[int, Values]:
        requests = [Request(index=i, prompt=r.tolist(), end=len(r)) for i, r in enumerate(rows)]
        return dict(_uncached_values(engine, snapshot, requests, hooks, sites))

    before, after = run(row[:short], others[0][:short])[0], run(others[1], row)[1]
    rounding = max(1e-3, 16 * float(jnp.finfo(model.backend.dtype).eps))
    for site in sites:
        a, b = (values[site][[0, short - 1]] for values in (before, after))
        if (np.linalg.norm(a - b, axis=1) > rounding * np.linalg.norm(a, axis=1)).any():
            raise SettingError(
                f"A module of your own in {site} depends on later tokens or on its batch, which "
                "here holds padding and other prompts. Give attention a causal mask, turn off "
                "dropout and batch statistics with llm.model.eval(), or call llm.model(tokens)."
            )
    snapshot.is_causal.set()


def without_padding(padded: Values, requests: Sequence[Request]) -> list[Values]:
    """Each request's row of a batch. It empties `padded`, so each site is freed once copied."""
    found: list[Values] = [{} for _ in requests]
    for site in list(padded):
        for request, own, x in zip(requests, found, padded.pop(site), strict=False):
            n = len(request.prompt)
            own[site] = (x[:n, :, :n] if site.endswith(PATTERN) else x[:n]).copy()
    return found
