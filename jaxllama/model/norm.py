"""Llama's RMSNorm and OLMo's LayerNorm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.model.lora import Adaptable


class Norm(Adaptable):
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        x = jnp.asarray(x, jnp.float32)
        if self.config.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.norm_eps)
        weight, bias = self.tensor("weight"), self.tensor("bias")
        if weight is not None:
            x = x * weight
        return x if bias is None else x + bias
