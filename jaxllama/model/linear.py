"""Matrices split by rows or by columns, and the vocabulary-parallel embedding and output."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.model.lora import Adaptable, add_low_rank
from jaxllama.model.module import on_mesh


class Linear(Adaptable):
    def add_bias(self, y: Array) -> Array:
        bias = self.tensor("bias")
        return y if bias is None else y + bias


def column_parallel(x: Float[Array, "*batch dim"], *layers: Linear) -> list[Array]:
    """Each layer's local outputs. Nothing crosses devices."""
    products = _products(x, *layers)
    return [layer.add_bias(y) for layer, y in zip(layers, products, strict=True)]


def row_parallel(x: Array, layer: Linear) -> Float[Array, "*batch dim"]:
    """The whole output from local inputs, for one all-reduce."""
    (partial,) = _products(x, layer)
    return layer.add_bias(layer.backend.sum_shards(partial, layer.weight.axes[-1]))


def _products(x: Array, *layers: Linear) -> list[Array]:
    weights = [layer.tensor("weight") for layer in layers]
    return add_low_rank(x, layers, layers[0].backend.matmul(x, weights))


class Embed(Adaptable):
    @on_mesh
    def __call__(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch dim"]:
        """A negative id is padding and gives zeros. One past the vocabulary gives NaN."""
        table = self.tensor("weight")
        local = tokens - sharding.shard_index("vocab") * len(table)
        here = (local >= 0) & (local < len(table))
        rows = self.backend.take_rows(table, local, self.config.dim)
        if self.lora is not None:
            rows = self.backend.add_low_rank_rows(rows, local, self.lora.factors())
        x = jnp.where(here[..., None], rows, 0)
        known = tokens[..., None] < self.config.vocab_size
        x = self.backend.scaled(self.backend.sum_shards(x, "vocab"), self.config.embed_scale)
        return jnp.where(known, x, jnp.nan)


class Unembed(Linear):
    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        (local,) = column_parallel(x, self)
        logits = sharding.join_shards(local, "vocab")[..., : self.config.vocab_size]
        return logits * self.config.logit_scale
