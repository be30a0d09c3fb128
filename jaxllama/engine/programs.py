"""Compiles the step functions for the mesh, once for each shape, and keeps the programs.

The weights are arguments of a program, so changing them compiles nothing.
"""

import collections
import dataclasses
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxllama.distributed import hosts, sharding
from jaxllama.errors import ClosedError, SettingError
from jaxllama.hooks.hook_functions import BoundHooks
from jaxllama.hooks.sites import SiteShapes
from jaxllama.hooks.tracing import ReentryGuard, TracedFunction
from jaxllama.lora.slots import LoraLayout
from jaxllama.model import Transformer, kv_cache_spec, repeat_kv, shard_map, specs
from jaxllama.model.batched_lora import LoraArrays
from jaxllama.model.own_modules import check_arrays
from jaxllama.model.structure import base_weights
from jaxllama.ops import LayerCache, compiler_options
from jaxllama.utils.display import announce

MOST_PROGRAMS = 64  # a sweep over hooks would otherwise keep every program that it made
_MOST_COMPILERS = 16  # side by side, for one call. Each needs memory of its own.


class Computation(NamedTuple):
    """`function(model, state, *inputs, **static)`, which gives the next state and its outputs.

    The function sees one device's share of each array. The first axis of every array but the
    model's is split between the replicas. The state stays on its devices and is donated. Inputs
    and outputs are whole outside, so that every process can make and read them.

    Only the shapes of `state` and `inputs` matter here.
    """

    function: Callable[..., tuple[Any, Any]]
    state: Any
    inputs: tuple[Any, ...]
    static: Mapping[str, Hashable]
    # Launching costs some microseconds for each array that a program takes, read or not.
    head_only: bool = False  # so one that needs only the output matrix is given no blocks
    hooks: BoundHooks | None = None  # passed as a keyword. Every device has all of their values.
    loras: LoraLayout | None = None  # so are the named adapters' slots, which each launch is given

    def lower(self, model: Transformer) -> jax.stages.Lowered:
        """As one `shard_map` over the whole mesh, which takes the weights and hook values first.

        The model has been through `repeat_kv`.
        """
        model = model.head() if self.head_only else model
        leaves, tree = jax.tree.flatten((model, self.hooks))
        mesh, by_replica = model.backend.mesh, sharding.spec("batch")
        state_specs = jax.tree.map(
            lambda part: kv_cache_spec() if isinstance(part, LayerCache) else by_replica,
            self.state,
            is_leaf=lambda part: isinstance(part, LayerCache),
        )

        slots = self.loras and self.loras.shapes
        slot_specs = jax.tree.map(lambda like: like.sharding.spec, slots)

        def local(model: Transformer, hooks: Any, loras: Any, state: Any, inputs: Any) -> Any:
            keywords = {k: x for k, x in (("hooks", hooks), ("loras", loras)) if x is not None}
            return self.function(model, state, *inputs, **self.static, **keywords)

        def run(leaves: list[jax.Array], state: Any, inputs: tuple[Any, ...], loras: Any) -> Any:
            model, hooks = jax.tree.unflatten(tree, leaves)
            in_specs = sharding.spec(), slot_specs, state_specs, by_replica
            on_mesh = shard_map(local, model, in_specs, (state_specs, by_replica))
            return on_mesh(hooks, loras, state, inputs)

        run.__name__, whole = self.function.__name__, sharding.placed(mesh)
        in_place = jax.tree.map(lambda spec: NamedSharding(mesh, spec), state_specs)
        return jax.jit(
            run,
            donate_argnames="state",
            in_shardings=(None, in_place, whole, None),
            out_shardings=(in_place, whole),
            compiler_options=compiler_options(mesh),
        ).lower(leaves, self.state, self.inputs, slots)


class Program(NamedTuple):
    """A compiled computation, with the weights and the hooks' values that it runs on."""

    compiled: jax.stages.Compiled
    leaves: list[jax.Array]
    compile_s: float = 0.0  # that its holder waited for it

    def __call__(
        self, state: Any, *inputs: Any, loras: LoraArrays | None = None
    ) -> tuple[Any, Any]:
        return self.compiled(self.leaves, state, inputs, loras)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The weights as they were when a call began, which it keeps to its end."""

    version: int
    structure: int
    model: Transformer
    repeated: Transformer  # as programs take it, so that no step gathers a KV head's weights
    leaves: list[jax.Array]  # of that
    # The model runner's for these weights, as far as they have none of a user's code.
    plain_programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # Set once a model that needs whole rows has been shown to keep its tokens apart.
    is_causal: threading.Event = dataclasses.field(default_factory=threading.Event)

    def leaves_for(self, computation: Computation) -> list[jax.Array]:
        weights = self._head_leaves if computation.head_only else self.leaves
        return weights + jax.tree.leaves(computation.hooks) if computation.hooks else weights

    @functools.cached_property
    def cache_layers(self) -> int | None:
        """That a KV cache needs. None if a user's module needs each row whole."""
        return self.model.cache_layers()

    @functools.cached_property
    def site_shapes(self) -> SiteShapes:
        return self.model.site_shapes()

    @functools.cached_property
    def named_adapter_refusal(self) -> str | None:
        """Why the model cannot take any, as it now is."""
        try:
            base_weights(self.model, "A named adapter needs the modules as they were loaded.")
        except SettingError as e:
            return str(e)
        for path, own in self.model.lora_weights().items():
            if own.weight is not None or own.bias is not None:
                return (
                    f"The model's own adapter replaces a tensor of {path} for every row, so a "
                    "named one cannot take its place. Call set_adapter(None) first."
                )
        return None

    @functools.cached_property
    def _head_leaves(self) -> list[jax.Array]:
        return jax.tree.leaves(self.model.head())


class ProgramCache:
    """Watches a model for changed weights, and keeps what has been compiled for it.

    Callers trace on their own threads, so the engine's loop never waits for the compiler. XLA then
    compiles their programs side by side, on a thread for each.
    """

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.compiled: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self.compile_s = 0.0
        self.closed = False
        self.guard = ReentryGuard()
        # How many programs the devices have memory to autotune at once.
        self.room_for_compiles: Callable[[], int] = lambda: _MOST_COMPILERS
        self.has_users_code = False  # in any program, from which a callback might come
        self._compiling: dict[Hashable, futures.Future[Any]] = {}
        self._lock = threading.Lock()  # for the model, `compiled` and `_compiling`
        self._tracing = threading.Lock()
        self._versions = itertools.count()
        self._structures: dict[Any, int] = {}
        self._seen: list[Any] = []
        self._latest: Snapshot | None = None

    def check_open(self) -> None:
        hosts.check_not_forked()
        self.guard.check(self.has_users_code)
        if self.closed:
            raise ClosedError

    def change_model(self, change: Callable[[Transformer], None]) -> None:
        """No snapshot sees the change half made."""
        self.check_open()
        with self._lock:
            change(self.model)

    def snapshot(self) -> Snapshot:
        self.check_open()
        with self._lock:
            leaves, tree = jax.tree.flatten(self.model)
            if any(map(callable, leaves)):
                check_arrays(self.model)
            shapes = tuple((each.shape, each.dtype) for each in map(jax.typeof, leaves))
            structure, latest = self._structures.get((tree, shapes)), self._latest
            if latest is None or latest.structure != structure or not _same(leaves, self._seen):
                mesh, model = self.model.backend.mesh, jax.tree.unflatten(tree, leaves).copy()
                described = jax.tree.structure(model), shapes
                structure = self._structures.setdefault(described, len(self._structures))
                targets = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(model))
                model = jax.device_put(model, targets)
                repeated, version = repeat_kv(model), next(self._versions)
                latest = Snapshot(version, structure, model, repeated, jax.tree.leaves(repeated))
                self._latest, self._seen = latest, leaves
            return latest

    def find(self, snapshot: Snapshot, computation: Computation) -> Program | None:
        """Its program, if that is compiled already."""
        key = _key(snapshot, computation)
        with self._lock:
            if key not in self.compiled:
                return None
            self.compiled.move_to_end(key)
            return Program(self.compiled[key], snapshot.leaves_for(computation))

    def compile(self, snapshot: Snapshot, computations: Sequence[Computation]) -> list[Program]:
        self.check_open()
        began, found = time.perf_counter(), [self.find(snapshot, each) for each in computations]
        missing = [i for i, program in enumerate(found) if program is None]
        if missing:
            count = len(missing)
            announce("Compiling a program..." if count == 1 else f"Compiling {count} programs...")
            started: list[futures.Future[Any]] = []
            most = min(_compilers(), self.room_for_compiles())
            for i in missing:
                # None is queued, so Ctrl-C leaves no more than these to finish.
                if len(running := [each for each in started if not each.done()]) >= most:
                    futures.wait(running, return_when=futures.FIRST_COMPLETED)
                started.append(self._start(snapshot, computations[i]))
            compiled = [each.result() for each in started]
            waited_s = time.perf_counter() - began
            self.compile_s += waited_s
            for i, program in zip(missing, compiled, strict=True):
                found[i] = Program(program, snapshot.leaves_for(computations[i]), waited_s / count)
        return cast(list[Program], found)

    def _start(self, snapshot: Snapshot, computation: Computation) -> futures.Future[Any]:
        key = _key(snapshot, computation)
        future: futures.Future[Any] = futures.Future()
        with self._tracing:
            with self._lock:  # another thread may have got here first
                if key in self._compiling:
                    return self._compiling[key]
                if key in self.compiled:
                    future.set_result(self.compiled[key])
                    return future
            # An executor would refuse work once the main thread has returned.
            arguments = key, self._lower(snapshot, computation), future
            thread = threading.Thread(target=self._finish, args=arguments, daemon=False)
            with self._lock:
                thread.start()
                self._compiling[key] = future
            return future

    def _lower(self, snapshot: Snapshot, computation: Computation) -> jax.stages.Lowered:
        parts = jax.tree.leaves(computation.static)
        processors = [part for part in parts if isinstance(part, TracedFunction)]
        self.has_users_code |= bool(processors or computation.hooks)
        with self.guard.tracing():
            for processor in processors:
                processor.check_unchanged()
            return computation.lower(snapshot.repeated)

    def _finish(
        self, key: Hashable, lowered: jax.stages.Lowered, future: futures.Future[Any]
    ) -> None:
        try:
            compiled = lowered.compile()
        except Exception as e:
            with self._lock:
                self._compiling.pop(key, None)
            future.set_exception(e)
            return
        with self._lock:
            self._compiling.pop(key, None)
            if not self.closed:
                self.compiled[key] = compiled
            if len(self.compiled) > MOST_PROGRAMS:
                self.compiled.popitem(last=False)
        future.set_result(compiled)

    def close(self) -> None:
        with self._lock:
            held = self._latest.leaves if self._latest else []
            self.closed, self._latest, self._seen = True, None, []
            self.compiled.clear()
        for leaf in (*held, *jax.tree.leaves(self.model)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                leaf.delete()


def _compilers() -> int:
    # Processes divide each program's autotuning between them, so they must compile in one order.
    return 1 if hosts.count() > 1 else min(os.cpu_count() or 1, _MOST_COMPILERS)


def _same(leaves: list[Any], seen: list[Any]) -> bool:
    """A JAX array cannot change, so the same arrays are the same weights. A NumPy array can."""
    return all(a is b and not isinstance(a, np.ndarray) for a, b in zip(leaves, seen, strict=True))


def _key(snapshot: Snapshot, computation: Computation) -> Hashable:
    function, state, inputs, static, _, hooks, loras = computation
    arrays, tree = jax.tree.flatten((state, inputs))
    # Not the user's functions themselves, which would keep all that they refer to alive.
    static = jax.tree.map(lambda x: x.fingerprint if isinstance(x, TracedFunction) else x, static)
    shapes = (x.shape for x in arrays)
    hooked = (repr(hook.function) for hook in hooks or ())
    return function, snapshot.structure, loras, tree, *shapes, *hooked, *static.items()
