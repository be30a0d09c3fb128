"""What the kernels need of Pallas and its Triton back end.

A kernel sees whole arrays, and touches them only through `load` and `store`. Neither a GPU nor the
interpreter checks an index, so the tests do that here.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxllama.utils.arithmetic import ceil_div

SMALLEST_TILE = 16  # on each side of a matmul on tensor cores

Ref = Any


class Tiles(NamedTuple):
    """How a kernel's work is cut up. Its result does not depend on this, but for rounding."""

    rows: int = SMALLEST_TILE  # of the result, in one program
    depth: int = 64  # terms of a sum that one iteration of a program's loop takes
    programs: int = 1  # sums are split between programs until there are about this many
    warps: int = 4
    stages: int = 3  # iterations of the loop whose loads are under way at once
    interpret: bool = False  # on a CPU

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._asdict().items() if name != "interpret"}

    def splits(self, programs: int, terms: int, most: int) -> int:
        """Into how many parts to cut each sum, where whole sums take `programs`. A power of two."""
        wanted = min(self.programs // programs, ceil_div(terms, self.depth), most)
        return 1 << max(wanted, 1).bit_length() - 1


class Grid(NamedTuple):
    programs: tuple[int, ...]
    results: Sequence[jax.ShapeDtypeStruct]  # what no program stores may hold anything
    in_place: Mapping[int, int] = {}  # an argument's index, to that of the result which it becomes


def launch(kernel: functools.partial[None], grid: Grid, tiles: Tiles) -> Callable[..., Any]:
    """`kernel` takes a reference to each argument, and then to each result."""
    return pl.pallas_call(
        kernel,
        out_shape=list(grid.results),
        grid=grid.programs,
        input_output_aliases=dict(grid.in_place),
        compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
        interpret=tiles.interpret,
        name=kernel.func.__name__.lstrip("_"),
    )


def load(ref: Ref, index: tuple[Any, ...], mask: Array | None = None) -> Array:
    """`ref[index]` for arrays of indices, with zeros where `mask` is false."""
    return triton.load(_at(ref, index), mask=mask, other=None if mask is None else 0)


def store(ref: Ref, index: tuple[Any, ...], value: Array, mask: Array | None = None) -> None:
    triton.store(_at(ref, index), value.astype(ref.dtype), mask=mask)


def _at(ref: Ref, index: tuple[Any, ...]) -> Ref:
    # The interpreter takes no Python integer.
    return ref.at[tuple(jnp.asarray(axis, jnp.int32) for axis in index)]


def lanes(size: int, least: int = 1) -> tuple[Array, Array]:
    """Indices that cover `size`, and which of them are below it. Triton's sizes are powers of 2."""
    index = jnp.arange(max(least, pl.next_power_of_2(size)), dtype=jnp.int32)
    return index, index < size


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` where x is not negative, in the form whose runs Triton knows to load together."""
    by = jnp.asarray(divisor, x.dtype)
    return jax.lax.div(x, by), jax.lax.rem(x, by)


def share(first: Array | int, last: Array | int, part: Array, parts: int) -> tuple[Array, Array]:
    """The bounds of one of the nearly equal parts of `range(first, last)`."""
    each, _ = divide(jnp.int32(last - first + parts - 1), parts)
    return first + part * each, jnp.minimum(first + (part + 1) * each, last)


def dot(a: Array, b: Array, b_axis: int) -> Array:
    """Sums over a's last axis and one of b's, in float32, and never takes TF32 for float32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    axes = ((1,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)
