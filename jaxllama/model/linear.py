"""Matrices split by rows or by columns, and the vocabulary-parallel embedding and output."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama import ops, sharding
from jaxllama.model.module import Module, Scope, on_mesh


class Linear(Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.weight = scope.get("weight")
        self.bias = scope.get("bias")

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


def column_parallel(x: Float[Array, "*batch dim"], *layers: Linear) -> list[Array]:
    """Each layer's local outputs. Nothing crosses devices."""
    products = ops.matmul(layers[0].backend, x, [layer.weight.get_value() for layer in layers])
    return [layer.add_bias(y) for layer, y in zip(layers, products, strict=True)]


def row_parallel(x: Array, layer: Linear) -> Float[Array, "*batch dim"]:
    """The whole output from local inputs, for one all-reduce."""
    (partial,) = ops.matmul(layer.backend, x, [layer.weight.get_value()])
    return layer.add_bias(sharding.sum_shards(partial, layer.weight.axes[-1]))


class Embed(Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.weight = scope.get("weight")

    @on_mesh
    def __call__(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch dim"]:
        """A negative id is padding and gives zeros. One past the vocabulary gives NaN."""
        table = self.weight.get_value()
        local = tokens - sharding.shard_index("vocab") * len(table)
        here = (local >= 0) & (local < len(table))
        rows = ops.take_rows(self.backend, table, local, self.config.dim)
        x = jnp.where(here[..., None], rows, 0)
        known = tokens[..., None] < self.config.vocab_size
        return jnp.where(known, sharding.sum_shards(x, "vocab"), jnp.nan)


class Unembed(Linear):
    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        (local,) = column_parallel(x, self)
        logits = sharding.join_shards(local, "vocab")[..., : self.config.vocab_size]
        return logits * self.config.logit_scale
