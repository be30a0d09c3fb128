"""The layers that hold weights: tensor-parallel linear layers, the embedding, and the norms."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.model.batched_lora import BatchedLoras
from jaxllama.model.context import ForwardContext
from jaxllama.model.lora import Adaptable, add_low_rank
from jaxllama.model.module import Module, on_mesh
from jaxllama.model.own_modules import is_ours


class Linear(Adaptable):
    @on_mesh
    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        """On all the features. Our own modules leave them split, with the functions below."""
        config, (outputs, inputs) = self.config, self.weight.axes
        if x.shape[-1:] != (width := config.axis_sizes()[inputs],):
            raise SettingError(
                f"This linear layer takes {width} features, got the shape {x.shape}."
            )
        (y,) = local_matmuls(sharding.to_local(x, config, inputs), {"": self}, None)
        if sharding.RULES[inputs]:
            y = self.backend.sum_shards(y, inputs)
        return sharding.to_whole(self.add_bias(y), config, outputs)

    def add_bias(self, y: Array) -> Array:
        bias = self.tensor("bias")
        return y if bias is None else y + bias

    def stand_in(self, x: Array) -> Array:
        width = self.config.axis_sizes()[self.weight.axes[0]]
        return jnp.broadcast_to(x[..., :1].astype(jnp.float32), (*x.shape[:-1], width))


def column_parallel(
    x: Float[Array, "*batch dim"], owner: Module, path: str, context: ForwardContext, **axes: str
) -> list[Array]:
    """Local outputs of the owner's layers that are split by output, each along its logical axis.

    Ours share one matmul, and nothing crosses devices.
    """
    layers = {name: getattr(owner, name) for name in axes}
    ours = {name: layer for name, layer in layers.items() if is_ours(layer, Linear)}
    by_path = {f"{path}.{name}": layer for name, layer in ours.items()}
    outputs = dict(zip(ours, local_matmuls(x, by_path, context.loras), strict=True)) if ours else {}
    for name, axis in axes.items():
        if name not in ours:
            whole = context.call(f"{path}.{name}", layers[name], x, owner.config.axis_sizes()[axis])
            outputs[name] = sharding.to_local(whole, owner.config, axis)
    return [add_bias(outputs[name], layer) for name, layer in layers.items()]


def row_parallel(
    x: Array, owner: Module, path: str, context: ForwardContext, name: str, axis: str
) -> Float[Array, "*batch dim"]:
    """This device's part of the sum, for a layer that is split by input. `add_bias` follows it."""
    if is_ours(layer := getattr(owner, name), Linear):
        return local_matmuls(x, {f"{path}.{name}": layer}, context.loras)[0]
    x = sharding.to_whole(x, owner.config, axis)
    return sharding.as_partial_sum(context.call(f"{path}.{name}", layer, x, owner.config.dim), axis)


def add_bias(y: Array, layer: Any) -> Array:
    """A user's layer has been called, and so has added its own."""
    return layer.add_bias(y) if is_ours(layer, Linear) else y


def local_matmuls(
    x: Array, by_path: Mapping[str, Linear], loras: BatchedLoras | None
) -> list[Array]:
    """With this device's shard of each weight and of its LoRAs, and no bias."""
    layers = list(by_path.values())
    backend = layers[0].backend
    bases = backend.matmul(x, [layer.tensor("weight") for layer in layers])
    if loras is None:
        return add_low_rank(x, layers, bases)
    return loras.add(backend, x, list(by_path), add_low_rank(loras.unless_named(x), layers, bases))


class Embed(Adaptable):
    @on_mesh
    def __call__(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch dim"]:
        """A negative id is padding and gives zeros. One past the vocabulary gives NaN."""
        return self.run(tokens, None)

    def run(
        self, tokens: Int[Array, "*batch"], loras: BatchedLoras | None
    ) -> Float[Array, "*batch dim"]:
        table = self.tensor("weight")
        local = tokens - sharding.shard_index("vocab") * len(table)
        here = (local >= 0) & (local < len(table))
        rows = base = self.backend.take_rows(table, local, self.config.dim)
        if self.low_rank is not None:
            rows = self.backend.add_low_rank_rows(rows, local, self.low_rank.factors())
        if loras is not None:
            rows = loras.add_to_embeddings(self.backend, local, loras.unless_named(rows, base))
        x = jnp.where(here[..., None], rows, 0)
        known = tokens[..., None] < self.config.vocab_size
        x = self.backend.scaled(self.backend.sum_shards(x, "vocab"), self.config.embed_scale)
        return jnp.where(known, x, jnp.nan)

    def stand_in(self, x: Array) -> Array:
        return jnp.broadcast_to(x[..., None].astype(jnp.float32), (*x.shape, self.config.dim))


class Unembed(Linear):
    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch vocab"]:
        return self.run(x, None)

    def run(
        self, x: Float[Array, "*batch dim"], loras: BatchedLoras | None
    ) -> Float[Array, "*batch vocab"]:
        local = self.add_bias(local_matmuls(x, {"unembed": self}, loras)[0])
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

    @on_mesh
    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        (axis,), config = self.weight.axes, self.config
        return sharding.to_whole(self.run(sharding.to_local(x, config, axis)), config, axis)

    def run(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        """On this device's heads."""
        gain, (axis,), eps = self.tensor("weight"), self.weight.axes, self.config.norm_eps
        if sharding.RULES[axis] and self.backend.mesh.shape["tensor"] > 1:
            split = sharding.local_split(self.config, axis)
            return self.backend.normalize_shards(x, axis, split, eps) * gain
        groups = x.reshape(*x.shape[:-1], -1, len(gain))
        return self.backend.rms_norm(groups, gain, eps).reshape(x.shape)
