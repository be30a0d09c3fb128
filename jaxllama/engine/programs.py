"""Compiles the step functions for the mesh, once for each shape, and keeps the programs.

The weights are arguments of a program, so changing them compiles nothing.
"""

import collections
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from jaxllama.distributed import hosts, sharding
from jaxllama.errors import ClosedError
from jaxllama.hooks.activation_hooks import BoundHooks
from jaxllama.hooks.tracing import ReentryGuard, TracedFunction
from jaxllama.model import Transformer, kv_cache_spec, repeat_kv, specs
from jaxllama.ops import LayerCache
from jaxllama.utils.display import announce

MOST_PROGRAMS = 64  # a sweep over hooks would otherwise keep every program that it made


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

    def compile(self, model: Transformer) -> jax.stages.Compiled:
        return self.lower(model).compile()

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

        def local(model: Transformer, hooks: BoundHooks | None, state: Any, inputs: Any) -> Any:
            keywords = {} if hooks is None else {"hooks": hooks}
            return self.function(model, state, *inputs, **self.static, **keywords)

        on_mesh = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(specs(model), sharding.spec(), state_specs, by_replica),
            out_specs=(state_specs, by_replica),
            check_vma=False,
        )

        def run(leaves: list[jax.Array], state: Any, inputs: tuple[Any, ...]) -> Any:
            model, hooks = jax.tree.unflatten(tree, leaves)
            return on_mesh(model, hooks, state, inputs)

        run.__name__, whole = self.function.__name__, sharding.placed(mesh)
        in_place = jax.tree.map(lambda spec: NamedSharding(mesh, spec), state_specs)
        return jax.jit(
            run,
            donate_argnames="state",
            in_shardings=(None, in_place, whole),
            out_shardings=(in_place, whole),
        ).lower(leaves, self.state, self.inputs)


class Program(NamedTuple):
    """A compiled computation, with the weights and the hooks' values that it runs on."""

    compiled: jax.stages.Compiled
    leaves: list[jax.Array]
    compile_s: float = 0.0  # that its holder waited for it

    def __call__(self, state: Any, *inputs: Any) -> tuple[Any, Any]:
        return self.compiled(self.leaves, state, inputs)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The weights as they were when a call began, which it keeps to its end."""

    version: int
    structure: int
    model: Transformer
    repeated: Transformer  # as programs take it, so that no step gathers a KV head's weights
    leaves: list[jax.Array]  # of that

    def leaves_for(self, computation: Computation) -> list[jax.Array]:
        weights = self._head_leaves if computation.head_only else self.leaves
        return weights + jax.tree.leaves(computation.hooks) if computation.hooks else weights

    @functools.cached_property
    def _head_leaves(self) -> list[jax.Array]:
        return jax.tree.leaves(self.model.head())


class ProgramCache:
    """Watches a model for changed weights, and keeps what has been compiled for it.

    Callers compile on their own threads, so the engine's loop never waits for the compiler.
    """

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.compiled: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self.compile_s = 0.0
        self.closed = False
        self.guard = ReentryGuard()
        self._has_users_code = False  # in any program, from which a callback might come
        self._lock = threading.Lock()  # for the model and `compiled`
        self._compiling = threading.Lock()
        self._versions = itertools.count()
        self._structures: dict[Any, int] = {}
        self._seen: list[Any] = []
        self._latest: Snapshot | None = None

    def check_open(self) -> None:
        hosts.check_not_forked()
        self.guard.check(self._has_users_code)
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
            described = (tree, *((leaf.shape, leaf.dtype) for leaf in leaves))
            structure = self._structures.setdefault(described, len(self._structures))
            latest = self._latest
            if latest is None or latest.structure != structure or not _same(leaves, self._seen):
                mesh = self.model.backend.mesh
                targets = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(self.model))
                model = jax.device_put(jax.tree.unflatten(tree, leaves), targets)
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
        found = [self.find(snapshot, computation) for computation in computations]
        if missing := found.count(None):
            announce(
                "Compiling a program..." if missing == 1 else f"Compiling {missing} programs..."
            )
        return [
            program or self._compile(snapshot, computation)
            for program, computation in zip(found, computations, strict=True)
        ]

    def _compile(self, snapshot: Snapshot, computation: Computation) -> Program:
        asked = time.perf_counter()
        with self._compiling:
            if program := self.find(snapshot, computation):  # another thread has just made it
                return program._replace(compile_s=time.perf_counter() - asked)
            began = time.perf_counter()
            parts = jax.tree.leaves(computation.static)
            processors = [part for part in parts if isinstance(part, TracedFunction)]
            self._has_users_code |= bool(processors or computation.hooks)
            with self.guard.tracing():
                for processor in processors:
                    processor.check_unchanged()
                compiled = computation.compile(snapshot.repeated)
            self.compile_s += time.perf_counter() - began
            with self._lock:
                self.compiled[_key(snapshot, computation)] = compiled
                if len(self.compiled) > MOST_PROGRAMS:
                    self.compiled.popitem(last=False)
            return Program(compiled, snapshot.leaves_for(computation), time.perf_counter() - asked)

    def close(self) -> None:
        with self._lock:
            held = self._latest.leaves if self._latest else []
            self.closed, self._latest, self._seen = True, None, []
            self.compiled.clear()
        for leaf in (*held, *jax.tree.leaves(self.model)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                leaf.delete()


def _same(leaves: list[Any], seen: list[Any]) -> bool:
    """A JAX array cannot change, so the same arrays are the same weights. A NumPy array can."""
    return all(a is b and isinstance(a, jax.Array) for a, b in zip(leaves, seen, strict=True))


def _key(snapshot: Snapshot, computation: Computation) -> Hashable:
    function, state, inputs, static, _, hooks = computation
    arrays, tree = jax.tree.flatten((state, inputs))
    # Not the user's functions themselves, which would keep all that they refer to alive.
    static = jax.tree.map(lambda x: x.fingerprint if isinstance(x, TracedFunction) else x, static)
    shapes = (x.shape for x in arrays)
    hooked = (repr(hook.function) for hook in hooks or ())
    return function, snapshot.structure, tree, *shapes, *hooked, *static.items()
