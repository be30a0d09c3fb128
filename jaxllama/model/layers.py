"""The layers that hold weights: tensor-parallel linear layers, the embedding, and the norms."""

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
    """For layers that are split by output: each one's local outputs. Nothing crosses devices."""
    outputs = local_matmuls(x, *layers)
    return [layer.add_bias(y) for layer, y in zip(layers, outputs, strict=True)]


def row_parallel(x: Array, layer: Linear) -> Float[Array, "*batch dim"]:
    """For a layer that is split by input: its whole output, after one all-reduce."""
    (partial,) = local_matmuls(x, layer)
    return layer.add_bias(layer.backend.sum_shards(partial, layer.weight.axes[-1]))


def local_matmuls(x: Array, *layers: Linear) -> list[Array]:
    """With this device's shard of each weight and of its LoRA, and no bias."""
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
        if self.low_rank is not None:
            rows = self.backend.add_low_rank_rows(rows, local, self.low_rank.factors())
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


class Norm(Adaptable):
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        x = jnp.asarray(x, jnp.float32)
        if self.config.norm == "layer":
            x = self.backend.center(x)
        x, bias = self.backend.rms_norm(x, self._gain, self.config.norm_eps), self.tensor("bias")
        return x if bias is None else x + bias

    def add_and_norm(self, x: Array, branch: Array) -> tuple[Array, Array]:
        """`x + branch`, and its norm."""
        if self.config.norm == "layer" or self.tensor("bias") is not None:
            total = x + branch
            return total, self(total)
        return self.backend.add_and_norm(x, branch, self._gain, self.config.norm_eps)

    @property
    def _gain(self) -> Array:
        weight = self.tensor("weight")
        return jnp.ones(self.config.dim) if weight is None else weight


class QKNorm(Adaptable):
    """Over each head, or over all heads at once, as its weight's axis says."""

    def run(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        """On this device's heads."""
        gain, (axis,), eps = self.tensor("weight"), self.weight.axes, self.config.norm_eps
        if sharding.RULES[axis] and self.backend.mesh.shape["tensor"] > 1:
            split = sharding.local_split(self.config, axis)
            return self.backend.normalize_shards(x, axis, split, eps) * gain
        groups = x.reshape(*x.shape[:-1], -1, len(gain))
        return self.backend.rms_norm(groups, gain, eps).reshape(x.shape)
