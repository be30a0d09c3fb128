"""How trained weights lie on the mesh, and how a pass gathers them and hands back their gradient.

The devices that hold copies of a weight each keep a share of its rows, in float32, as in FSDP. So
the mesh has each value of the master weights, the gradient and AdamW's moments exactly once.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.model import Transformer, specs
from jaxllama.utils.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True)
class Layout:
    """Of one variable. Its methods for arrays run inside `shard_map`."""

    whole: NamedSharding  # as the model has it
    shape: tuple[int, ...]  # on one device
    dtype: np.dtype
    repeats_kv: ModelConfig | None  # if a pass needs more of its rows, as in `repeat_kv`

    @classmethod
    def of(cls, variable: nnx.Variable, model: Transformer) -> "Layout":
        mesh, value = model.backend.mesh, variable.get_value()
        whole, is_kv = (
            NamedSharding(mesh, specs(variable)),
            "kv_heads" in getattr(variable, "axes", ()),
        )
        repeats = is_kv and sharding.repeats_kv(model.config, mesh.shape["tensor"])
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        return cls(whole, whole.shard_shape(value.shape), dtype, model.config if repeats else None)

    @property
    def mesh(self) -> Mesh:
        return self.whole.mesh  # type: ignore[return-value]

    @property
    def copies(self) -> tuple[str, ...]:
        """The axes of the mesh along which the model's devices hold the same values."""
        used = jax.tree.leaves(tuple(self.whole.spec))
        return tuple(
            axis for axis, size in self.mesh.shape.items() if size > 1 and axis not in used
        )

    @property
    def shards(self) -> jax.ShapeDtypeStruct:
        shape = sharding.global_shape(self._shard_shape, sharding.BY_DEVICE, self.mesh)
        return jax.ShapeDtypeStruct(
            shape, jnp.float32, sharding=NamedSharding(self.mesh, sharding.BY_DEVICE)
        )

    @property
    def _matrix_shape(self) -> tuple[int, ...]:
        """A stack may have fewer experts than there are copies, so all its rows are divided."""
        return (
            (math.prod(self.shape[:-1]), self.shape[-1])
            if len(self.shape) > 1
            else (math.prod(self.shape),)
        )

    @property
    def _n_copies(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.copies)

    @property
    def _shard_shape(self) -> tuple[int, ...]:
        rows, *columns = self._matrix_shape
        return (ceil_div(rows, self._n_copies), *columns) if self.copies else self.shape or (1,)

    def _padded(self, x: Array) -> Array:
        x = x.reshape(self._matrix_shape)
        return jnp.pad(x, [(0, -len(x) % self._n_copies), (0, 0)][: x.ndim])

    def _whole_kv_head(self, rows: Array) -> Array:
        assert self.repeats_kv
        return sharding.whole_kv_head(rows, self.repeats_kv)

    def split(self, x: Array) -> Array:
        """This device's shard, in a buffer of its own, which can be donated."""
        if self.copies:
            rows, index = self._shard_shape[0], jax.lax.axis_index(self.copies)
            x = jax.lax.dynamic_slice_in_dim(self._padded(x), index * rows, rows)
        return jnp.array(x, jnp.float32, ndmin=1)

    def join(self, shard: Array) -> Array:
        """Undoes `split`, but keeps the dtype."""
        if not self.copies:
            return shard.reshape(self.shape)
        rows = jax.lax.all_gather(shard, self.copies, tiled=True)
        return rows[: self._matrix_shape[0]].reshape(self.shape)

    def gather(self, shard: Array) -> Array:
        """The weight as a pass takes it."""
        weight = self.join(shard.astype(self.dtype))
        return self._whole_kv_head(weight) if self.repeats_kv else weight

    def scatter(self, gradient: Array) -> Array:
        """This device's shard of the sum of all devices' gradients for `gather`'s result."""
        gradient = gradient.astype(jnp.float32)
        if self.repeats_kv:
            _, backward = jax.vjp(self._whole_kv_head, jnp.zeros(self.shape, jnp.float32))
            (gradient,) = backward(gradient)
        if not self.copies:
            return gradient.reshape(self._shard_shape)
        return jax.lax.psum_scatter(self._padded(gradient), self.copies, tiled=True)


def split(layouts: tuple[Layout, ...], arrays: Sequence[Array]) -> list[Array]:
    """From the model's arrays to float32 shards."""
    return jax.shard_map(
        lambda arrays: list(map(Layout.split, layouts, arrays)),
        mesh=layouts[0].mesh,
        in_specs=([layout.whole.spec for layout in layouts],),
        out_specs=sharding.BY_DEVICE,
        check_vma=False,
    )(list(arrays))


def join(layouts: tuple[Layout, ...], shards: list[Array]) -> list[Array]:
    """From the shards to new arrays for the model."""

    def local(shards: list[Array]) -> list[Array]:
        return [own.join(jnp.array(x, own.dtype)) for own, x in zip(layouts, shards, strict=True)]

    mesh, whole = layouts[0].mesh, [layout.whole.spec for layout in layouts]
    return jax.shard_map(
        local, mesh=mesh, in_specs=sharding.BY_DEVICE, out_specs=whole, check_vma=False
    )(shards)


def zeros(layouts: tuple[Layout, ...], donated: list[Array]) -> list[Array]:
    """XLA puts them in the `donated` buffers, if any. A CPU takes longer to hand out new pages."""
    return [jnp.zeros(layout.shards.shape, jnp.float32) for layout in layouts]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trained:
    """Stands in the model for a trained weight, until a pass gathers that."""

    index: int = dataclasses.field(metadata={"static": True})  # among the trained weights
    layout: Layout = dataclasses.field(metadata={"static": True})
    shard: Array | None = None
    gradient: jax.Ref | None = None  # to which the backward pass adds


def _is_trained(leaf: Any) -> bool:
    return isinstance(leaf, Trained)


def layouts_in(tree: Any) -> dict[int, Layout]:
    """By their indices, in order."""
    leaves = filter(_is_trained, jax.tree.leaves(tree, is_leaf=_is_trained))
    return {leaf.index: leaf.layout for leaf in sorted(leaves, key=lambda leaf: leaf.index)}


def filled(tree: Any, values: Mapping[int, Any]) -> Any:
    """A copy with `values` in place of the trained weights that have those indices."""
    return jax.tree.map(
        lambda leaf: values.get(leaf.index, leaf) if _is_trained(leaf) else leaf,
        tree,
        is_leaf=_is_trained,
    )


def with_shards(module: Any, shards: Sequence[Array], gradient: Sequence[Any]) -> Any:
    """The module for `gathered`. Its weights are numbered anew, so that blocks share one trace."""
    numbers: dict[int, int] = {}

    def load(leaf: Any) -> Any:
        if not _is_trained(leaf):
            return leaf
        if leaf.index in numbers:  # a function may be given each Ref only once
            return Trained(numbers[leaf.index], leaf.layout)
        numbers[leaf.index] = len(numbers)
        return Trained(numbers[leaf.index], leaf.layout, shards[leaf.index], gradient[leaf.index])

    return jax.tree.map(load, module, is_leaf=_is_trained)


def gathered(module: Any, x: Any) -> tuple[Any, Any]:
    """The module with its whole weights, and its input `x`, which orders the work.

    The weights are gathered only once `x` is there. Their gradient is scattered and added up before
    that of `x` goes on. XLA would otherwise be free to hold either for all blocks at once.
    """
    leaves = jax.tree.leaves(module, is_leaf=_is_trained)
    own = [leaf for leaf in leaves if _is_trained(leaf) and leaf.shard is not None]
    layouts, gradient = tuple(leaf.layout for leaf in own), [leaf.gradient for leaf in own]
    weights, x = _gather(layouts, [leaf.shard for leaf in own], x, gradient)
    return filled(module, dict(enumerate(weights))), x


def _whole_weights(layouts: tuple[Layout, ...], shards: Any, x: Any, gradient: Any) -> Any:
    # A weight that needs no work passes by, since a segment would return a copy of it otherwise.
    held = {
        i: shards[i]
        for i, own in enumerate(layouts)
        if own.copies or own.repeats_kv or own.dtype != np.float32
    }
    held, x = jax.lax.optimization_barrier((held, x))
    return [own.gather(held.get(i, shards[i])) for i, own in enumerate(layouts)], x


def _gather_forward(layouts: tuple[Layout, ...], shards: Any, x: Any, gradient: Any) -> Any:
    return _whole_weights(layouts, shards, x, None), gradient


def _gather_backward(layouts: tuple[Layout, ...], gradient: Any, changes: Any) -> Any:
    d_weights, d_x = changes
    shares = map(Layout.scatter, layouts, d_weights)
    sums = [ref[...] + share for ref, share in zip(gradient, shares, strict=True)]
    sums, d_x = jax.lax.optimization_barrier((sums, d_x))
    for ref, total in zip(gradient, sums, strict=True):
        ref[...] = total
    return None, d_x, None


_gather = jax.custom_vjp(_whole_weights, nondiff_argnums=(0,))
_gather.defvjp(_gather_forward, _gather_backward)
