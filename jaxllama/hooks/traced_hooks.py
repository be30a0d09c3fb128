"""Hooks as a step takes them: functions that are compiled in, and values that are arguments."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import xxhash
from jaxtyping import Array

from jaxllama.model.sites import Change
from jaxllama.ops.paged_attention import Places
from jaxllama.utils.arithmetic import bucket

# The leaves of every `per_prompt` hook, end to end: one prompt's, or with a first axis over rows.
Params = tuple[Any, ...]

_WIDTHS = (32,)  # the buckets of whole rows


@dataclasses.dataclass(frozen=True)
class HookFunction:
    """`apply(values, params, x, position)`. All but `values` begin with the axes (batch, seq)."""

    site: str
    fingerprint: bytes
    param_shapes: tuple[jax.ShapeDtypeStruct, ...]  # of one prompt's own
    apply: Callable[..., Array] = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedHook:
    function: HookFunction = dataclasses.field(metadata={"static": True})
    values: list[Array]  # that all rows share, on every device


Bound = tuple[TracedHook, ...]


@dataclasses.dataclass(frozen=True)
class TracedHooks:
    """A call's hooks. Calls with equal ones can share a step."""

    identity: bytes = b""  # of the functions and their shared values
    bound: Bound = dataclasses.field(default=(), compare=False)
    tables: Params = dataclasses.field(default=(), compare=False)  # with an axis over the prompts
    calls_python: bool = dataclasses.field(default=False, compare=False)
    # Only where a plain function treats positions differently: the hooks for rows of one length.
    for_length: Callable[[int], Bound] | None = dataclasses.field(default=None, compare=False)

    def __bool__(self) -> bool:
        return bool(self.identity)

    def width(self, length: int) -> int:
        """Of a pass over a whole row. Padding would mislead a function that sees positions."""
        return length if self.for_length else bucket(length, _WIDTHS)

    def for_width(self, width: int) -> Bound:
        return self.for_length(width) if self.for_length else self.bound

    @property
    def param_shapes(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(table.shape[1:], table.dtype) for table in self.tables)

    def params(self, prompt: int) -> Params:
        return tuple(table[prompt] for table in self.tables)

    def salt(self, prompt: int) -> bytes:
        """Prompts can share a prefix only where these are equal."""
        return digest(self.params(prompt)) if self.tables else b""

    def pack(self, prompts: Sequence[Sequence[int]], rows: int) -> Params:
        """From the prompt that each row of each replica belongs to."""
        return pack_params(
            self.param_shapes, [list(map(self.params, own)) for own in prompts], rows
        )


def pack_params(
    shapes: Sequence[jax.ShapeDtypeStruct], params: Sequence[Sequence[Params]], rows: int
) -> Params:
    """From each replica's, of which the i-th belongs to its row i."""
    packed = tuple(np.zeros((len(params) * rows, *like.shape), like.dtype) for like in shapes)
    for leaf, array in enumerate(packed):
        for replica, own in enumerate(params):
            for row, values in enumerate(own, replica * rows):
                array[row] = values[leaf]
    return packed


def changes(hooks: Bound, params: Params) -> dict[str, Change]:
    """Inside a program: what the model is to do at each site."""

    def change(hook: TracedHook, own: list[Array], x: Array, places: Places) -> Array:
        by_token = [leaf[places.row] for leaf in own]
        return hook.function.apply(hook.values, by_token, x, places.position)

    leaves = iter(params)
    return {
        hook.function.site: functools.partial(
            change, hook, list(itertools.islice(leaves, len(hook.function.param_shapes)))
        )
        for hook in hooks
    }


def digest(arrays: Sequence[np.ndarray]) -> bytes:
    total = xxhash.xxh3_128()
    for array in arrays:
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(np.ravel(array).view(np.uint8).data)
    return total.digest()
