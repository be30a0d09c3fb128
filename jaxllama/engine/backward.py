"""A forward and a backward pass over whole rows, as two programs, for the gradients at sites.

The forward pass adds zeros at the sites, and leaves `jax.vjp`'s residuals on the devices. The
backward pass takes any gradient of the last norm's output, so neither depends on the metric.

Both run inside `shard_map`, where the devices of a replica hold a gradient as partial sums. So one
of them is given the output's, and their results are added up.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxllama import ops
from jaxllama.distributed import hosts, sharding
from jaxllama.engine.input_batch import InputBatch
from jaxllama.errors import Error, SettingError
from jaxllama.hooks import tracing
from jaxllama.hooks.hook_functions import BoundHooks, Site, TracedHook, site_changes
from jaxllama.hooks.sites import NORM, Change, SiteShapes
from jaxllama.model import Transformer, specs
from jaxllama.model.own_modules import is_variable, own_calls
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.utils.display import announce

_IN_A_REPLICA = sharding.RULES["layers"], sharding.RULES["heads"]


class Shapes(NamedTuple):
    """Of `(model, hooks, batch)`, whose leaves both passes take first."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, model: Transformer, hooks: BoundHooks, batch: InputBatch) -> "Shapes":
        known = model.site_shapes() if hooks else {}
        hooks = tuple(_with_gradient(hook, known, batch.tokens.shape[1]) for hook in hooks)
        leaves, tree = jax.tree.flatten((model, hooks, batch))
        return cls(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))


def _with_gradient(hook: TracedHook, known: SiteShapes, width: int) -> TracedHook:
    """The engine tells hooks apart by their results alone, which `stop_gradient` leaves alike."""
    name = hook.function.sites[0]
    own = [jax.ShapeDtypeStruct((1, 1, *p.shape), p.dtype) for p in hook.function.param_shapes]
    x = Site(name, (name,), known[name]).rows(1, width)
    examples = hook.values, own, x, jax.ShapeDtypeStruct((1, width), jnp.int32)
    fingerprint = tracing.fingerprint(hook.function.apply, *examples, differentiable=True)
    return TracedHook(dataclasses.replace(hook.function, fingerprint=fingerprint), hook.values)


class Passes:
    """`forward(leaves)` gives the last norm's output and the residuals, and
    `backward(leaves, residuals, gradient)` gives `{site: gradient}`."""

    def __init__(self, shapes: Shapes, sites: tuple[str, ...], checkpointed: bool) -> None:
        self._shapes, self._sites, self._checkpointed = shapes, sites, checkpointed
        model, hooks, batch = jax.tree.unflatten(shapes.tree, shapes.leaves)
        self._mesh, by_replica = model.backend.mesh, sharding.spec("batch")
        weights = jax.tree.leaves(model, is_leaf=is_variable)
        prefix = specs(weights), sharding.spec(), by_replica
        self._specs = jax.tree.leaves(jax.tree.broadcast(prefix, (weights, hooks, batch)))
        self.compiled: list[jax.stages.Compiled] = []
        try:
            forward = self._jit(self._forward, [], (by_replica, sharding.BY_DEVICE))
            backward = self._jit(self._backward, [sharding.BY_DEVICE, by_replica], by_replica)
            self._traced = [forward.trace(list(shapes.leaves))]
            output, residuals = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._traced[0].out_info
            )
            self._traced.append(backward.trace(list(shapes.leaves), residuals, output))
        except (TypeError, ValueError, NotImplementedError) as e:
            if isinstance(e, Error) or not (hooks or any(own_calls(model))):
                raise
            cause = str(e).partition("\n")[0]
            raise SettingError(
                "A hook, or a module of your own, cannot be differentiated. Give it a rule with "
                f"jax.custom_vjp, or use jax.lax.stop_gradient. {type(e).__name__}: {cause}"
            ) from e
        self.residual_bytes = sum(x.size * x.dtype.itemsize for x in residuals) // self._mesh.size

    def compile(self, side_by_side: bool) -> list[jax.stages.Compiled]:
        if not self.compiled:
            announce("Compiling 2 programs...")
            with ThreadPoolExecutor(2 if side_by_side and hosts.count() == 1 else 1) as pool:
                started = [pool.submit(traced.lower().compile) for traced in self._traced]
                self.compiled = [each.result() for each in started]
        return self.compiled

    @functools.cached_property
    def device_bytes(self) -> int:
        """That the two take on a device, beside the weights."""
        needs: Any = [each.memory_analysis() for each in self.compiled]
        outputs = sum(each.output_size_in_bytes for each in needs)
        return outputs + max(each.temp_size_in_bytes for each in needs)

    def _jit(self, function: Any, in_specs: list[PartitionSpec], out_specs: Any) -> Any:
        def placed(spec: PartitionSpec) -> NamedSharding:
            """What the host makes or reads is whole, so that every process can."""
            is_rows = spec == sharding.spec("batch")
            return NamedSharding(self._mesh, sharding.spec() if is_rows else spec)

        given = self._specs, *in_specs
        return jax.jit(
            jax.shard_map(
                function, mesh=self._mesh, in_specs=given, out_specs=out_specs, check_vma=False
            ),
            in_shardings=jax.tree.map(placed, given),
            out_shardings=jax.tree.map(placed, out_specs),
            compiler_options=ops.gradient_compiler_options(self._mesh),
        )

    def _forward(self, leaves: list[Array]) -> tuple[Array, list[Array]]:
        model, hooks, batch = jax.tree.unflatten(self._shapes.tree, leaves)
        model, known = model.with_reverse_mode(), model.site_shapes()
        hooked = site_changes(hooks, batch.hook_params, whole_rows=True)

        def output(zeros: dict[str, Array]) -> Array:
            changes = hooked | {s: Partial(_add, hooked.get(s), zeros[s]) for s in zeros}
            found, _ = model.read_sites(
                batch.tokens, [NORM], changes, checkpointed=self._checkpointed
            )
            return found[NORM]

        examples = {s: Site(s, (s,), known[s]).rows(*batch.tokens.shape) for s in self._sites}
        x, backward = jax.vjp(output, jax.tree.map(functools.cache(jnp.zeros_like), examples))
        # A residual that is an argument, as a weight is, would be copied if it were returned.
        residuals, self._backward_tree = jax.tree.flatten(backward)
        arguments = set(map(id, leaves))
        kept = list({id(r): r for r in residuals if id(r) not in arguments}.values())
        places = {id(array): i for i, array in enumerate([*leaves, *kept])}
        self._places = [places[id(r)] for r in residuals]
        # The devices' residuals lie end to end, for which a scalar needs an axis.
        self._scalars = {i for i, r in enumerate(kept) if not jnp.ndim(r)}
        return x, [jnp.reshape(r, 1) if i in self._scalars else r for i, r in enumerate(kept)]

    def _backward(self, leaves: list[Array], kept: list[Array], gradient: Array) -> Any:
        arrays = [*leaves, *(r[0] if i in self._scalars else r for i, r in enumerate(kept))]
        backward = jax.tree.unflatten(self._backward_tree, [arrays[i] for i in self._places])
        return _in_replica(backward, gradient)


# Like `jax.jit`'s cache, it serves every model of one structure, and holds no weights.
passes = functools.lru_cache(maxsize=16)(Passes)


def _add(hook: Change | None, zeros: Array, x: Array, positions: TokenPositions) -> Array:
    x = x if hook is None else hook(x, positions)
    return x + (zeros if len(zeros) == len(x) else zeros[positions.row[:, 0]])  # a microbatch


def _in_replica(backward: Any, gradient: Array) -> Any:
    is_first = jax.lax.axis_index(_IN_A_REPLICA) == 0
    (partial,) = backward(jnp.where(is_first, gradient, 0))
    return jax.lax.psum(partial, _IN_A_REPLICA)


def head_backward(
    model: Transformer,
    state: None,
    x: Float[Array, "positions dim"],
    gradient: Float[Array, "positions vocab"],
) -> tuple[None, Float[Array, "positions dim"]]:
    """From the gradient of the logits to that of the last norm's output."""
    return None, _in_replica(jax.vjp(model.with_reverse_mode().compute_logits, x)[1], gradient)
