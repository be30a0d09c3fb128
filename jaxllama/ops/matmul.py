"""The two ways in which weights are read: a product, and a look-up of rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.ops import cpu, quantized
from jaxllama.ops.backend import Backend
from jaxllama.ops.product import product
from jaxllama.ops.quantized import Quantized
from jaxllama.ops.twin import with_transpose, with_twin

Weight = Float[Array, "out in"] | Quantized


def matmul(
    backend: Backend, x: Float[Array, "*batch in"], weights: Sequence[Any]
) -> list[Float[Array, "*batch out"]]:
    """`x @ w.T` for each `Weight`: x is rounded to the back end's dtype, and sums are float32.

    The CPU's kernels skip rows of x that are all zero, which makes padding nearly free.
    """

    def fast(x: Array, weights: Sequence[Array]) -> list[Array]:
        results = [jax.ShapeDtypeStruct((*x.shape[:-1], len(w)), jnp.float32) for w in weights]
        return list(cpu.kernel("matmul", results)(x, *weights, **choice))

    def backward(gradients: Sequence[Array], weights: Sequence[Array]) -> Any:
        call = cpu.kernel("matmul_transposed", jax.ShapeDtypeStruct(x.shape, jnp.float32))
        return sum(call(y, w, **choice) for y, w in zip(gradients, weights, strict=True))

    def plain(x: Array, weights: Sequence[Array]) -> list[Array]:
        return [product("...i,oi->...o", x.astype(w.dtype), w) for w in weights]

    x, choice = x.astype(jnp.float32), {"variant": backend.cpu_kernels, "dtype": backend.dtype.name}
    packed = [isinstance(w, Quantized) for w in weights]
    if all(packed):
        return quantized.matmul(backend, x, weights)
    if any(packed):
        return [matmul(backend, x, [w])[0] for w in weights]
    if backend.cpu_kernels and all(w.dtype == backend.dtype for w in weights):
        call = with_transpose(fast, backward) if backend.frozen_base else with_twin(fast, plain)
        return call(x, weights)
    return plain(x, weights)


def take_rows(
    backend: Backend, table: Weight, ids: Int[Array, "*batch"], width: int
) -> Float[Array, "*batch width"]:
    """Rows as float32. An id outside the table gives the nearest row."""

    def plain(table: Array, ids: Array) -> Array:
        return jnp.take(table, ids, axis=0, mode="clip")

    # XLA's gather on the CPU converts a whole 16-bit table first.
    def fast(table: Array, ids: Array) -> Array:
        result = jax.ShapeDtypeStruct((*ids.shape, width), table.dtype)
        return cpu.kernel("take_rows", result)(table, ids)

    if isinstance(table, Quantized):
        return quantized.take_rows(table, ids, width)
    take = with_twin(fast, plain) if backend.cpu_kernels else plain
    return take(table, ids.astype(jnp.int32)).astype(jnp.float32)
