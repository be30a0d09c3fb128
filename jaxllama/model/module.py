"""What the modules share: where their weights come from, and how they run on the mesh."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
from flax import nnx

from jaxllama import sharding
from jaxllama.config import ModelConfig
from jaxllama.ops import Backend

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Scope:
    """The parameters under one prefix of the names in `ModelConfig.tensor_axes`."""

    config: ModelConfig
    backend: Backend
    params: Mapping[str, nnx.Param]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str) -> Any:
        """The parameter, or None where this model has none."""
        return self.params.get(self.prefix + name)


class Module(nnx.Module):
    """Inside `shard_map` a module sees only its device's shard of each weight."""

    def __init__(self, scope: Scope) -> None:
        self.config = scope.config
        self.backend = scope.backend


def specs(tree: Any) -> Any:
    """A module, or its state, with a PartitionSpec in place of each weight."""
    return jax.tree.map(
        lambda leaf: sharding.spec(*getattr(leaf, "axes", ())),
        tree,
        is_leaf=lambda leaf: isinstance(leaf, nnx.Variable),
    )


def on_mesh(method: Method) -> Method:
    """Lets a method written for local shards be called from outside too, on whole arrays."""

    @jax.jit
    def sharded(module: Module, *args: Any) -> Any:
        whole = sharding.spec()
        in_specs = (specs(module), *[whole] * len(args))
        return jax.shard_map(
            method, mesh=module.backend.mesh, in_specs=in_specs, out_specs=whole, check_vma=False
        )(module, *args)

    @functools.wraps(method)
    def call(module: Module, *args: Any) -> Any:
        if sharding.in_shard_map():
            return method(module, *args)
        return sharded(module, *map(jax.numpy.asarray, args))

    return cast(Method, call)
