"""Named adapters: all are kept on the host, and those in use have a slot on the devices.

Programs take the slots as a few stacks of fixed shape, which cover every matrix. So no adapter's
targets or values, nor their number, is compiled into one.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxllama.checkpoint.placement import place_arrays
from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.lora.adapter import Adapter, matrices
from jaxllama.model.batched_lora import NO_ADAPTER, LoraArrays
from jaxllama.ops import Backend, LoraStack
from jaxllama.utils.arithmetic import round_up

_RANK_STEP = 8
_EXPERTS = "mlp.experts."


class Factors(NamedTuple):
    """One matrix's LoRA, as a `LoraStack` holds it but without padding."""

    a: np.ndarray  # (…, rank, in)
    b: np.ndarray  # (…, rank, out)


@dataclasses.dataclass(frozen=True, eq=False)
class NamedAdapter:
    """It never changes, and a request refers to it. So a row keeps it though it is unloaded."""

    id: int  # which no other adapter of its model has had
    factors: Mapping[str, Factors]  # by module, as in "blocks.0.attention.q"
    slots: "LoraSlots"  # that have room for it

    @classmethod
    def of(cls, adapter: Adapter, id: int, slots: "LoraSlots") -> "NamedAdapter":
        backend = slots.layout.backend
        # float16 has too little range for a trained `b`.
        dtype = backend.dtype if backend.dtype == jnp.bfloat16 else np.dtype(np.float32)

        def stored(x: np.ndarray) -> np.ndarray:
            return x.astype(dtype, order="C").view(_stack_dtype(backend))

        factors = {
            module: Factors(stored(lora.a), stored(lora.b.swapaxes(-1, -2) * lora.scale))
            for module, lora in adapter.loras.items()
        }
        return cls(id, factors, slots)


def _stack_dtype(backend: Backend) -> np.dtype:
    return backend.float_cache_dtype if backend.dtype == jnp.bfloat16 else np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class LoraLayout:
    """The shapes of the stacks, which are all that a program knows of the adapters."""

    config: ModelConfig
    backend: Backend
    slots: int
    rank: int = _RANK_STEP
    expert_rank: int = 0  # routed experts have no stacks until an adapter needs them

    def with_room_for(self, adapter: Adapter) -> "LoraLayout":
        def rank(least: int, of_experts: bool) -> int:
            own = adapter.loras.items()
            ranks = [x.rank for module, x in own if (_EXPERTS in module) == of_experts]
            return round_up(max([least, *ranks]), _RANK_STEP)

        dense, of_experts = rank(self.rank, False), rank(self.expert_rank, True)
        return dataclasses.replace(self, rank=dense, expert_rank=of_experts)

    @functools.cached_property
    def shapes(self) -> LoraArrays:
        """With each array's shape, dtype and sharding in its place."""
        mesh = self.backend.mesh

        def like(part: sharding.Parameter, dtype: np.dtype) -> Any:
            (layers, _, *rest), spec = part.local_shape, part.spec
            shape = sharding.global_shape((layers, self.slots, *rest), spec, mesh)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

        ids: Any = jax.ShapeDtypeStruct((self.slots,), np.int32, sharding=sharding.placed(mesh))
        stacks = {
            path: LoraStack(*map(like, parts, self._dtypes)) for path, parts in self._parts.items()
        }
        return LoraArrays(ids, stacks)

    @property
    def device_bytes(self) -> int:
        arrays = jax.tree.leaves(self.shapes)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)

    def place(self, adapter: NamedAdapter) -> dict[str, LoraStack]:
        """Stacks of one slot, which hold this adapter and zeros."""
        stacks, mesh = {}, self.backend.mesh
        for path, parts in self._parts.items():
            shapes = [(len(part.stored), *part.sizes) for part in parts]
            a, b, ranks = arrays = list(map(np.zeros, shapes, self._dtypes))
            for stage, modules in enumerate(self._modules(path)):
                for j, module in enumerate(modules):
                    if own := adapter.factors.get(module):
                        rank = ranks[stage, j] = own.a.shape[-2]
                        a[stage, j, ..., :rank, :], b[stage, j, ..., :rank, :] = own
            pairs = zip(parts, arrays, strict=True)
            stacks[path] = LoraStack(*(place_arrays(p, list(x), x.dtype, mesh) for p, x in pairs))
        return stacks

    def _modules(self, path: str) -> list[list[str]]:
        """Those that share a stack, for each stage."""
        if path in ("embed", "unembed"):
            return [[path]]
        stages = sharding.stage_layers(self.config.n_layers, self.backend.mesh.shape["stage"])
        return [[f"blocks.{layer}.{path}" for layer in own] for own in stages]

    @property
    def _dtypes(self) -> list[np.dtype]:
        """Of a stack's three arrays."""
        return [_stack_dtype(self.backend), _stack_dtype(self.backend), np.dtype(np.int32)]

    @functools.cached_property
    def _parts(self) -> dict[str, list[sharding.Parameter]]:
        """Each stack's three arrays, for a single slot."""
        paths = {module.split(".", 2)[-1]: axes for module, axes in matrices(self.config).items()}
        return {
            path: self._parts_of(self._modules(path), axes, rank)
            for path, axes in paths.items()
            if (rank := self.expert_rank if path.startswith(_EXPERTS) else self.rank)
        }

    def _parts_of(
        self, modules: list[list[str]], axes: tuple[str, ...], rank: int
    ) -> list[sharding.Parameter]:
        """Split as the base's matrix is in a pass, so that no device needs another's share."""
        config, shards = self.config, self.backend.mesh.shape["tensor"]
        own = {"stage_layers": len(modules[0]), "lora_slots": 1, "rank": rank}
        sizes, splits = config.axis_sizes() | own, sharding.splits(config, shards)
        splits = splits | {x: sharding.plain_split(x, size, shards) for x, size in own.items()}
        *experts, outputs, inputs = sharding.on_shards(axes, config, shards)

        def part(*last: str) -> sharding.Parameter:
            each = "stage_layers", "lora_slots", *experts, *last
            its_sizes, its_splits = tuple(sizes[x] for x in each), tuple(splits[x] for x in each)
            return sharding.Parameter(each, its_sizes, its_splits, (None,) * len(modules))

        return [part("rank", inputs), part("rank", outputs), part()]


class LoraSlots:
    """The stacks on the devices. Once it is made, only the engine's thread may use it."""

    def __init__(self, layout: LoraLayout) -> None:
        self.layout = layout
        allocate, self._write = _programs(layout)
        self._arrays: LoraArrays = jax.block_until_ready(allocate())
        # Each slot by its adapter's id, the longest unused first. A negative id is no adapter's.
        self._slots = collections.OrderedDict((-1 - slot, slot) for slot in range(layout.slots))

    def activate(self, adapters: Iterable[NamedAdapter]) -> LoraArrays:
        """The arrays for the next launch, in which each of these adapters has a slot."""
        wanted = {adapter.id: adapter for adapter in adapters}
        assert len(wanted) <= self.layout.slots
        for id in filter(self._slots.__contains__, wanted):
            self._slots.move_to_end(id)
        for adapter in [adapter for id, adapter in wanted.items() if id not in self._slots]:
            slot, new = next(iter(self._slots.values())), self.layout.place(adapter)
            # A step in flight still reads the old values, since programs run in order.
            self._arrays = self._write(self._arrays, np.int32(slot), np.int32(adapter.id), new)
            self._slots[adapter.id] = self._slots.popitem(last=False)[1]
        return self._arrays


@functools.lru_cache(maxsize=8)
def _programs(layout: LoraLayout) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
    """To make empty slots, and to fill one. Compiled now, since the engine's thread must not."""
    shapes = layout.shapes
    targets = jax.tree.map(lambda like: like.sharding, shapes)

    def allocate() -> LoraArrays:
        zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        return zeros._replace(ids=jnp.full_like(zeros.ids, NO_ADAPTER))

    def write(arrays: LoraArrays, slot: Any, id: Any, new: Mapping[str, LoraStack]) -> LoraArrays:
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=1)
        return LoraArrays(arrays.ids.at[slot].set(id), jax.tree.map(put, arrays.stacks, new))

    one = dataclasses.replace(layout, slots=1).shapes.stacks
    scalar = jax.ShapeDtypeStruct((), np.int32, sharding=targets.ids)
    writing = jax.jit(write, donate_argnames="arrays", out_shardings=targets)
    return (
        jax.jit(allocate, out_shardings=targets).lower().compile(),
        writing.lower(shapes, scalar, scalar, one).compile(),
    )
