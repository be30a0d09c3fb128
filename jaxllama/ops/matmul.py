"""The two ways in which weights are read: a product, and a look-up of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.ops import cpu
from jaxllama.ops.backend import Backend
from jaxllama.ops.twin import with_twin


def matmul(
    backend: Backend, x: Float[Array, "*batch in"], weights: Sequence[Float[Array, "out in"]]
) -> list[Float[Array, "*batch out"]]:
    """`x @ w.T` for each matrix: x is rounded to the weights' dtype, and sums are float32.

    The CPU kernel skips rows of x that are all zero, which makes padding nearly free.
    """

    def fast(x: Array, weights: Sequence[Array]) -> list[Array]:
        results = [jax.ShapeDtypeStruct((*x.shape[:-1], len(w)), jnp.float32) for w in weights]
        call = cpu.kernel("matmul", results)
        return list(call(x, *weights, variant=backend.cpu_kernels, dtype=backend.dtype.name))

    x = x.astype(jnp.float32)
    if backend.cpu_kernels and all(w.dtype == backend.dtype for w in weights):
        return with_twin(fast, plain_matmul)(x, weights)
    return plain_matmul(x, weights)


def plain_matmul(x: Array, weights: Sequence[Array]) -> list[Array]:
    return [product("...i,oi->...o", x.astype(w.dtype), w) for w in weights]


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum with float32 sums, which never takes TF32 for float32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def take_rows(
    backend: Backend, table: Float[Array, "rows dim"], ids: Int[Array, "*batch"]
) -> Float[Array, "*batch dim"]:
    """Rows as float32. An id outside the table gives the nearest row."""

    def plain(table: Array, ids: Array) -> Array:
        return jnp.take(table, ids, axis=0, mode="clip")

    # XLA's gather on the CPU converts a whole 16-bit table first.
    def fast(table: Array, ids: Array) -> Array:
        result = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.dtype)
        return cpu.kernel("take_rows", result)(table, ids)

    take = with_twin(fast, plain) if backend.cpu_kernels else plain
    return take(table, ids.astype(jnp.int32)).astype(jnp.float32)
