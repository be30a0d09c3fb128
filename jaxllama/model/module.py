"""What the modules share: where their weights come from, and how they run on the mesh."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.ops import Backend
from jaxllama.ops.quantized import Quantized

Method = TypeVar("Method", bound=Callable[..., Any])
AnyModule = TypeVar("AnyModule", bound="Module")
_OUR_CALLS: set[Any] = set()  # as our classes define them; None where one has no `__call__`


@dataclasses.dataclass(frozen=True)
class ParamScope:
    """The parameters under one prefix of the names in `ModelConfig.param_specs`."""

    config: ModelConfig
    backend: Backend
    params: Mapping[str, nnx.Variable]
    prefix: str = ""

    def __truediv__(self, name: str) -> "ParamScope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str) -> Any:
        """The parameter, or None where this model has none."""
        return self.params.get(self.prefix + name)


class Module(nnx.Module):
    """Inside `shard_map` a module sees only its device's shard of each weight."""

    def __init__(self, scope: ParamScope) -> None:
        self.config = scope.config
        self.backend = scope.backend

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):
            _OUR_CALLS.add(vars(cls).get("__call__"))


class BlockPart(Module):
    """A block or its MLP. With pipeline stages, one holds a layer from each."""


def has_own_call(module: Any) -> bool:
    """Whether its `__call__` is a user's: a subclass's, a wrapper's, or one that replaced ours."""
    return inspect.getattr_static(module, "__call__", None) not in _OUR_CALLS


def refuse_own_call(module: Any, name: str, advice: str = "") -> None:
    """For a module whose parts a pass is about to use, without calling it."""
    if has_own_call(module):
        advice = advice or "Use a hook or an adapter, or override the __call__ of a norm or an MLP."
        raise SettingError(
            f"{name} is a {type(module).__name__} with its own __call__, which this pass would "
            f"not run. {advice}"
        )


def specs(tree: Any) -> Any:
    """A module, or its state, with a PartitionSpec in place of each weight."""
    return jax.tree.map(
        lambda leaf: sharding.spec(
            *getattr(leaf, "axes", ()), staged=getattr(leaf, "staged", False)
        ),
        tree,
        is_leaf=_is_variable,
    )


def repeat_kv(module: AnyModule) -> AnyModule:
    """The module as a pass takes it: each device has the weights of its whole KV head.

    It is differentiable, so the shares of the devices that repeat a head add up to its gradient.
    """
    config, mesh = module.config, module.backend.mesh
    if not sharding.repeats_kv(config, mesh.shape["tensor"]):
        return module

    def repeated(leaf: Any) -> Any:
        if "kv_heads" not in getattr(leaf, "axes", ()) or isinstance(leaf.get_value(), Quantized):
            return leaf
        whole = jax.tree.map(lambda x: sharding.gather_kv_head(x, config, mesh, specs(leaf)), leaf)
        # Outside `jit` each is a program of its own, and XLA's CPU devices deadlock on dozens.
        return jax.block_until_ready(whole)

    return jax.tree.map(repeated, module, is_leaf=_is_variable)


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Variable)


def on_mesh(method: Method) -> Method:
    """Lets a method written for local shards be called from outside too, on a whole array."""

    @jax.jit
    def sharded(module: Module, x: jax.Array) -> Any:
        mesh = module.backend.mesh
        if isinstance(module, BlockPart) and mesh.shape["stage"] > 1:
            raise SettingError(
                "With stages, blocks[j] holds a layer from each and cannot run alone. "
                "Use hooks or hidden_states, or a mesh without 'stage'."
            )
        divides = x.ndim > 1 and len(x) % mesh.shape["data"] == 0
        rows = sharding.spec("batch") if divides else sharding.spec()
        return jax.shard_map(
            method, mesh=mesh, in_specs=(specs(module), rows), out_specs=rows, check_vma=False
        )(repeat_kv(module), x)

    @functools.wraps(method)
    def call(module: Module, x: Any) -> Any:
        if sharding.in_shard_map():
            return method(module, x)
        hosts.check_not_forked()
        return sharded(module, jnp.asarray(x))

    return cast(Method, call)
