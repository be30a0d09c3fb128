"""Shares the GPUs' memory between the loaded models' KV caches and other work that needs it.

A default cache fills its card, so whatever needs much memory runs inside `make_room`. A cache is
allocated only at its first step, so the devices' own figures do not show all that is promised.

Every process must make these calls in the same order, and they all decide alike. On a CPU, where a
cache takes only the pages that are written, nothing is counted and nothing shrinks.
"""

import contextlib
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxllama import ops
from jaxllama.distributed import hosts
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.speculation import DraftModelProposer
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora.slots import NamedAdapter
from jaxllama.model import PAGE_SIZE, pages_for, token_bytes
from jaxllama.ops import memory
from jaxllama.utils.arithmetic import leading_bits


class _Loaded(NamedTuple):
    engine: "weakref.ref[LLMEngine]"
    step_bytes: int
    can_shrink: bool


@dataclasses.dataclass(frozen=True)
class _Cache:
    """A loaded model's cache as it now is. Tokens are those of a replica, and bytes of a device."""

    engine: LLMEngine
    devices: set[int]
    is_idle: bool
    tokens: int
    spare_tokens: int  # that it could give up
    token_bytes: int
    allocated_bytes: int
    promised_bytes: int  # that its steps will take, beyond what it has allocated


_numbers = itertools.count()
_loaded: dict[int, _Loaded] = {}
_reserved: dict[object, tuple[Mesh, int]] = {}  # by the `make_room` blocks that are open


def register(engine: LLMEngine, step_bytes: int, autotuning_bytes: int, can_shrink: bool) -> None:
    """From now on, room is kept for its cache and for `step_bytes`, which cover one autotuning."""
    if memory.is_gpu(mesh := engine.programs.model.backend.mesh):

        def room_for_compiles() -> int:
            return 1 + max(0, ops.free_bytes(mesh) - step_bytes) // autotuning_bytes

        engine.programs.room_for_compiles = room_for_compiles
        if isinstance(engine.proposer, DraftModelProposer):
            engine.proposer.programs.room_for_compiles = room_for_compiles
        number = next(_numbers)
        _loaded[number] = _Loaded(weakref.ref(engine), step_bytes, can_shrink)
        weakref.finalize(engine, _loaded.pop, number, None)


def most_room(mesh: Mesh) -> int:
    """The bytes that `make_room` could give for good on each device. This changes nothing."""
    if not memory.is_gpu(mesh):
        return _room(mesh)
    caches = _caches(mesh)
    return max(0, min(n + _spare_bytes(caches, d) for d, n in _unclaimed(mesh, caches).items()))


def most_lent(mesh: Mesh) -> int:
    """The bytes that would be free on each device with every idle cache emptied."""
    if not memory.is_gpu(mesh):
        return _room(mesh)
    idle = [cache for cache in _caches(mesh) if cache.is_idle]
    local = [
        memory.free_gpu_bytes(d) + sum(c.allocated_bytes for c in idle if d.id in c.devices)
        for d in mesh.local_devices
    ]
    return min(hosts.gather(min(local)))


@contextlib.contextmanager
def make_room(mesh: Mesh, size: int, for_good: bool = False) -> Iterator[Callable[[], int]]:
    """Shrinks idle caches until each device has `size` bytes for the block, or as near as they can.

    They get their sizes back afterwards, unless the room is `for_good` and the block succeeds.
    It gives a function that measures how much room is left.
    """
    name = object()
    with contextlib.ExitStack() as undo:
        if memory.is_gpu(mesh):
            _shrink(mesh, size, undo)
            if not for_good and _room(mesh) < size:
                # Even a cache whose size was given can lend its memory, until its next step.
                for cache in _caches(mesh):
                    if cache.is_idle:
                        cache.engine.free_cache()
        try:
            _reserved[name] = mesh, size
            yield lambda: _room(mesh, name)
        finally:
            _reserved.pop(name, None)
        if for_good:
            undo.pop_all()


@contextlib.contextmanager
def allocating(mesh: Mesh, size: int, problem: str) -> Iterator[None]:
    """Around making arrays that stay. If they do not fit, `problem` is the error's message."""
    # Free memory cannot decide this beforehand, because a CPU's cache takes only what is written.
    try:
        with make_room(mesh, size, for_good=True):
            yield
    except jax.errors.JaxRuntimeError as e:
        if "out of memory" not in str(e).lower():
            raise
        raise SettingError(problem) from None


def run_with_room(
    engine: LLMEngine, snapshot: Snapshot, computation: Computation, adapter: NamedAdapter | None
) -> Any:
    """`engine.run`'s outputs on the host, for a program that may need far more than a step."""
    mesh, size = snapshot.model.backend.mesh, 0
    if memory.is_gpu(mesh):
        (program,) = engine.programs.compile(snapshot, [computation])
        needs: Any = program.compiled.memory_analysis()
        size = needs.temp_size_in_bytes + needs.output_size_in_bytes
    with make_room(mesh, size):
        return jax.device_get(engine.run(snapshot, computation, adapter)[1])


def _shrink(mesh: Mesh, size: int, undo: contextlib.ExitStack) -> None:
    """The caches on a device all give up the same share of what they can spare."""
    caches = _caches(mesh)
    unclaimed = _unclaimed(mesh, caches)
    for cache in (cache for cache in caches if cache.spare_tokens):
        devices = cache.devices & unclaimed.keys()
        share = max((size - unclaimed[d]) / _spare_bytes(caches, d) for d in devices)
        if share > 0:
            kept = max(0, cache.tokens - math.ceil(share * cache.spare_tokens))
            # The size is part of each compiled program, so it should not follow small changes.
            kept = leading_bits(kept, 5) // PAGE_SIZE * PAGE_SIZE
            taken = min(cache.tokens - kept, cache.spare_tokens)
            if _add_tokens(cache.engine, -taken):
                undo.callback(_add_tokens, cache.engine, taken)


def _add_tokens(engine: LLMEngine, tokens: int) -> bool:
    config = engine.shapes.scheduler
    total = (config.pages * PAGE_SIZE + tokens) * config.replicas
    return not engine.programs.closed and engine.resize_cache(total)


def _spare_bytes(caches: list[_Cache], device: int) -> int:
    return sum(c.spare_tokens * c.token_bytes for c in caches if device in c.devices)


def _room(mesh: Mesh, own: object = None) -> int:
    if not memory.is_gpu(mesh):
        return min(hosts.gather(ops.free_bytes(mesh)))
    return max(0, min(_unclaimed(mesh, _caches(mesh), own).values()))


def _unclaimed(mesh: Mesh, caches: list[_Cache], own: object = None) -> dict[int, int]:
    """By device: what is free, and promised neither to a model nor to another `make_room`."""
    claims = [(cache.devices, cache.promised_bytes) for cache in caches]
    claims += [(_ids(m), size) for name, (m, size) in _reserved.copy().items() if name is not own]
    local = [
        (d.id, memory.free_gpu_bytes(d) - sum(size for ids, size in claims if d.id in ids))
        for d in mesh.local_devices
    ]
    return dict(itertools.chain.from_iterable(hosts.gather(local)))


def _caches(mesh: Mesh) -> list[_Cache]:
    """Those on any of the mesh's devices, oldest first."""
    found = {
        number: (engine, loaded)
        for number, loaded in _loaded.copy().items()
        if (engine := loaded.engine()) and not engine.programs.closed
    }
    # A model that was dropped may be collected sooner in one process than in another.
    local = [(number, engine.is_idle) for number, (engine, _) in found.items()]
    idle = [dict(each) for each in hosts.gather(local)]
    caches = [
        _describe(engine, loaded, all(each[number] for each in idle))
        for number, (engine, loaded) in found.items()
        if all(number in each for each in idle)
    ]
    return [cache for cache in caches if cache.devices & _ids(mesh)]


def _describe(engine: LLMEngine, loaded: _Loaded, is_idle: bool) -> _Cache:
    tokens, backend = engine.shapes.scheduler.pages * PAGE_SIZE, engine.programs.model.backend
    parts = [(engine.programs.model, engine.runner)]
    if isinstance(draft := engine.proposer, DraftModelProposer):
        parts.append((draft.programs.model, draft.runner))
    cached = backend.mesh.shape, backend.dtype, backend.int8_cache
    sizes = [(token_bytes(m.config, *cached, runner.cache_layers), runner) for m, runner in parts]
    unallocated = sum(size for size, runner in sizes if runner.kv_cache is None)
    # One whole row stays, so every prompt that the model took before still fits.
    beyond_a_row = max(0, tokens - pages_for(engine.shapes.max_seq_len) * PAGE_SIZE)
    return _Cache(
        engine=engine,
        devices=_ids(backend.mesh),
        is_idle=is_idle,
        tokens=tokens,
        spare_tokens=beyond_a_row if is_idle and loaded.can_shrink else 0,
        token_bytes=sum(size for size, _ in sizes),
        allocated_bytes=tokens * (sum(size for size, _ in sizes) - unallocated),
        promised_bytes=loaded.step_bytes + tokens * unallocated,
    )


def _ids(mesh: Mesh) -> set[int]:
    return {device.id for device in mesh.devices.flat}
