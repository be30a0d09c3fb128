"""What the modules share: where their weights come from, and how they run on the mesh."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.model.own_modules import OUR_CALLS, check_arrays, copy_of, is_variable, uses_stand_ins
from jaxllama.ops import Backend
from jaxllama.ops.quantized import Quantized

Method = TypeVar("Method", bound=Callable[..., Any])
AnyModule = TypeVar("AnyModule", bound="Module")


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
            OUR_CALLS.add(vars(cls).get("__call__"))

    def stand_in(self, x: jax.Array) -> jax.Array:
        """Something shaped like its result, for `own_modules`."""
        return x.astype(jnp.float32)


def specs(tree: Any) -> Any:
    """A module, or its state, with a PartitionSpec in place of each weight."""
    return jax.tree.map(_spec, tree, is_leaf=is_variable)


def _spec(leaf: Any) -> PartitionSpec:
    return sharding.spec(*getattr(leaf, "axes", ()), staged=getattr(leaf, "staged", False))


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

    return jax.tree.map(repeated, module, is_leaf=is_variable)


def shard_map(
    function: Callable[..., Any], module: Module, in_specs: tuple[Any, ...], out_specs: Any
) -> Callable[..., Any]:
    """`function(module, *arguments)` on each device's shards. `in_specs` are the arguments'."""
    # JAX walks its arguments several times, and Flax's modules are slow to walk.
    variables, tree = jax.tree.flatten(module, is_leaf=is_variable)
    mapped = jax.shard_map(
        lambda variables, *arguments: function(jax.tree.unflatten(tree, variables), *arguments),
        mesh=module.backend.mesh,
        in_specs=(list(map(_spec, variables)), *in_specs),
        out_specs=out_specs,
        check_vma=False,
    )
    return functools.partial(mapped, variables)


def map_over_rows(
    function: Callable[..., Any], module: Module, rows: Any, *shared: Any, divide: bool = True
) -> Any:
    """`function(module, rows, *shared)` on each device's shards.

    The replicas `divide` the first axis of `rows` and of the results, where they can evenly.
    """
    mesh, first = module.backend.mesh, jax.tree.leaves(rows)[0]
    divide = divide and first.ndim > 1 and len(first) % mesh.shape["data"] == 0
    by_row = sharding.spec("batch") if divide else sharding.spec()
    given = by_row, *(sharding.spec() for _ in shared)
    return shard_map(function, repeat_kv(module), given, by_row)(rows, *shared)


def _check_is_local(module: Module) -> None:
    """With whole weights in place of its shards, each device would add the whole result."""
    is_local = (jax.typeof(x).sharding.mesh.manual_axes for x in jax.tree.leaves(module))
    if jax.lax.axis_size(sharding.RULES["heads"]) > 1 and not all(is_local):
        raise SettingError(
            f"The {type(module).__name__} that it calls is no part of the model, so the mesh has "
            "not split its weights. Keep that module in an attribute."
        )


def on_mesh(method: Method) -> Method:
    """Lets a method written for local shards be called from outside too, on a whole array."""

    @jax.jit
    def sharded(module: Module, x: jax.Array) -> Any:
        if any(getattr(v, "staged", False) for v in jax.tree.leaves(module, is_leaf=is_variable)):
            raise SettingError(
                "With stages, blocks[j] holds a layer from each and cannot run alone. "
                "Use hooks or hidden_states, or a mesh without 'stage'."
            )
        return map_over_rows(method, module, x)

    @functools.wraps(method)
    def call(module: Module, x: Any) -> Any:
        if uses_stand_ins.get():
            return module.stand_in(x)
        if sharding.in_shard_map():
            _check_is_local(module)
            return method(module, x)
        hosts.check_not_forked()
        check_arrays(module)
        return sharded(copy_of(module), jnp.asarray(x))

    return cast(Method, call)
