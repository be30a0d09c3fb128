"""The one way in which plain JAX code here multiplies."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum with float32 sums, which never takes TF32 for float32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)
