"""A LoRA for each token, from stacks that have a slot for each adapter, in plain `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxllama.ops.common import einsum


class LoraStack(NamedTuple):
    """One kind of matrix's LoRAs. It spans the layers, since a launch pays for each array.

    The factors are float32 or bfloat16, which a CPU holds as integers as it does its KV cache.
    """

    a: Shaped[Array, "layers slots rank in"]
    b: Shaped[Array, "layers slots rank out"]  # with the adapter's scale
    ranks: Int[Array, "layers slots"]  # past which both are zero


def by_gathering(x: Array, slots: Int[Array, "*batch"], layer: Array, stack: LoraStack) -> Array:
    """Each token's `x @ a.T @ b`, or zeros for a negative slot.

    Written as sums, into which XLA fuses the gathers. For a matmul it would copy them out.
    """
    a, b = (_as_floats(each[layer, slots]).astype(jnp.float32) for each in (stack.a, stack.b))
    narrow = (x[..., None, :] * a).sum(-1)
    return jnp.where(slots[..., None] >= 0, (narrow[..., None] * b).sum(-2), 0)


def by_masking(x: Array, slots: Int[Array, "*batch"], layer: Array, stack: LoraStack) -> Array:
    """The same by two dense matmuls, in which every token meets every slot."""
    a, b = (_as_floats(each[layer]) for each in (stack.a, stack.b))
    narrow = einsum("...i,sri->...sr", x.astype(a.dtype), a)
    is_own = slots[..., None] == jnp.arange(len(a))
    return einsum("...sr,sro->...o", jnp.where(is_own[..., None], narrow, 0).astype(b.dtype), b)


def columns(stack: LoraStack, slots: Int[Array, "*batch"], ids: Array) -> Float[Array, "*batch r"]:
    """For an embedding: what `a` makes of each id, as if it were a one-hot vector."""
    return _as_floats(stack.a.at[0, slots, :, ids].get(mode="clip")).astype(jnp.float32)


def _as_floats(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
