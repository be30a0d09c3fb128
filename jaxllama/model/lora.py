"""What a LoRA adapter does to one module: it adds a low-rank update, or replaces a tensor."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.model.module import Module, ParamScope
from jaxllama.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class LoadedTokens:
    """The vocabulary that a model was loaded with, which every later adapter must suit."""

    base_rows: int  # of the embedding, before an adapter resized it
    count: int  # of the rows that have a token
    tokenizer: Tokenizer | None = None  # if it is an adapter's and not the base's


class LoraWeights(Module):
    """Adds `scale * b @ a` to the weight. `a` is split like its columns and `b` like its rows, so
    the update joins the weight's own all-reduce. All three are float32, whatever the model is.

    `weight` and `bias` stand in for the module's, which stay as they are. Any part may be None.
    """

    def __init__(self, scope: ParamScope, ranks: tuple[int, ...]) -> None:
        super().__init__(scope)
        self.ranks = ranks  # for each stage; they are padded with zeros to the largest
        self.a, self.b, self.scale = scope.get("a"), scope.get("b"), scope.get("scale")
        self.weight, self.bias = scope.get("weight"), scope.get("bias")
        self.dropout: tuple[Array, Array] | None = nnx.data(None)  # a key and a rate

    def apply_dropout(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch in"]:
        if self.dropout is None:
            return x
        key, rate = self.dropout
        # Devices that hold the same input must drop the same features.
        for axis in ("batch", "layers", self.a.axes[-1]):
            if sharding.RULES[axis]:
                key = jax.random.fold_in(key, sharding.shard_index(axis))
        return jnp.where(jax.random.uniform(key, x.shape) < rate, 0, x / (1 - rate))

    def factors(self) -> tuple[Array, Array, Array]:
        return self.a[...], self.b[...], self.scale[...]


class Adaptable(Module):
    """A module with a weight, which a LoRA adapter can change."""

    def __init__(self, scope: ParamScope) -> None:
        super().__init__(scope)
        self.weight = scope.get("weight")
        self.bias = scope.get("bias")
        self.lora: LoraWeights | None = nnx.data(None)

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = isinstance(value, nnx.Variable | jax.Array | np.ndarray)
        if name in ("weight", "bias") and is_new and not hasattr(value, "axes"):
            value = nnx.data(self._with_axes(name, value))
        super().__setattr__(name, value)

    def _with_axes(self, name: str, value: Any) -> nnx.Variable:
        """A user's array or `nnx.Param`, which says nothing of how the mesh is to split it."""
        variable = value if isinstance(value, nnx.Variable) else nnx.Param(value)
        old, sizes = vars(self).get(name), self.backend.mesh.shape
        is_whole = sizes["tensor"] == sizes["stage"] == 1
        if not (is_whole or variable.shape == getattr(old, "shape", None)):
            raise SettingError(
                f"On this mesh, a new {name} must replace one of the same shape that is not "
                f"quantised, but it is shaped {variable.shape}. Replace the whole layer, or use a "
                "mesh without 'tensor' or 'stage'."
            )
        if old is not None:
            variable.set_metadata(axes=old.axes, staged=old.staged)
        return variable

    def tensor(self, name: str) -> Any:
        """The value of "weight" or "bias" that is in force (the adapter's comes first), or None."""
        for owner in (self.lora, self):
            if (variable := getattr(owner, name, None)) is not None:
                return variable.get_value()
        return None

    @property
    def low_rank(self) -> LoraWeights | None:
        """`lora`, unless that only replaces tensors."""
        return self.lora if self.lora is not None and self.lora.a is not None else None


def add_low_rank(x: Array, layers: Sequence[Adaptable], bases: Sequence[Array]) -> list[Array]:
    """Adds each layer's LoRA of `x`, if it has one, to the output of its base weight."""
    loras = {i: layer.low_rank for i, layer in enumerate(layers) if layer.low_rank is not None}
    outputs, dropping = dict(enumerate(bases)), any(lora.dropout for lora in loras.values())
    # Decoding pays for each call, so layers share one unless each drops its own inputs.
    for group in filter(None, [[i] for i in loras] if dropping else [list(loras)]):
        own, factors = loras[group[0]].apply_dropout(x), [loras[i].factors() for i in group]
        sums = layers[0].backend.add_low_rank(own, [outputs[i] for i in group], factors)
        outputs |= zip(group, sums, strict=True)
    return list(outputs.values())


def add_grouped_low_rank(x: Array, experts: Array, layer: Adaptable, base: Array) -> Array:
    """The same for a stack of experts, whose factors are stacks too."""
    if (lora := layer.low_rank) is None:
        return base
    (a, b, scale), multiply = lora.factors(), layer.backend.grouped_matmul
    (narrow,) = multiply(lora.apply_dropout(x), experts, [a])
    return base + multiply(narrow * scale, experts, [b])[0]
