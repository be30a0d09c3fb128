"""Llama's RMSNorm and OLMo's LayerNorm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.model.module import Module, Scope


class Norm(Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.weight = scope.get("weight")
        self.bias = scope.get("bias")

    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        x = jnp.asarray(x, jnp.float32)
        if self.config.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.norm_eps)
        if self.weight is not None:
            x = x * self.weight[...]
        return x if self.bias is None else x + self.bias[...]
