"""Some neighbouring blocks as two programs: a forward pass, and a backward one for their sites.

The forward pass adds zeros at the sites, and leaves `jax.vjp`'s residuals on the devices.

Both run inside `shard_map`, where the devices of a replica hold a gradient as partial sums. So one
of them is given the last norm's, and their results are added up.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array

from jaxllama import ops
from jaxllama.distributed import sharding
from jaxllama.engine.residuals import Residuals
from jaxllama.errors import Error, SettingError
from jaxllama.hooks.hook_functions import Site, site_changes
from jaxllama.hooks.sites import EMBED, NORM, Change, SiteShapes, layer_of
from jaxllama.model import specs
from jaxllama.model.own_modules import is_variable, own_calls
from jaxllama.ops.paged_attention import TokenPositions

_IN_A_REPLICA = sharding.RULES["layers"], sharding.RULES["heads"]


class Span(NamedTuple):
    """The layers from `start` to before `stop`."""

    start: int
    stop: int
    follows_site: bool  # so that its input needs a gradient
    embeds: bool = False  # whether it begins with the embedding
    ends: bool = False  # whether the last norm follows

    @property
    def blocks(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def output(self) -> str:
        return NORM if self.ends else f"blocks.{self.stop - 1}" if self.stop else EMBED

    def has(self, site: str) -> bool:
        is_inside = layer_of(site) in range(self.start, self.stop)
        return {EMBED: self.embeds, NORM: self.ends}.get(site, is_inside)


class Segment:
    """`compiled[0](x, leaves)` gives its output and the residuals.
    `compiled[1](gradient, leaves, residuals)` gives the gradients of `x` and at `sites`.

    The leaves are those of `(the model's head, the span's blocks, hooks, batch)`. One that has no
    site, and follows none, has no backward pass.
    """

    def __init__(
        self,
        span: Span,
        tree: Any,
        leaves: list[jax.ShapeDtypeStruct],
        sites: SiteShapes,
        x: jax.ShapeDtypeStruct | None,
        checkpointed: bool,
    ) -> None:
        self._span, self._tree, self._sites, self._checkpointed = span, tree, sites, checkpointed
        head, blocks, hooks, batch = jax.tree.unflatten(tree, leaves)
        self._mesh, by_replica, own = head.backend.mesh, sharding.spec("batch"), sharding.BY_DEVICE
        weights = jax.tree.leaves((head, blocks), is_leaf=is_variable)
        prefix = specs(weights), sharding.spec(), by_replica
        given = jax.tree.leaves(jax.tree.broadcast(prefix, (weights, hooks, batch)))
        last = by_replica if span.ends else own
        self.compiled: list[jax.stages.Compiled] = []
        try:
            self.traced = [self._jit(self._forward, (own, given), (last, own)).trace(x, leaves)]
            self.output, residuals = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.traced[0].out_info
            )
            if sites or span.follows_site:
                backward = self._jit(self._backward, (last, given, own), (own, by_replica))
                self.traced.append(backward.trace(self.output, leaves, residuals))
        except (TypeError, ValueError, NotImplementedError) as e:
            has_own = any(any(own_calls(module)) for module in (head, *blocks))
            if isinstance(e, Error) or not (hooks or has_own):
                raise
            cause = str(e).partition("\n")[0]
            raise SettingError(
                "A hook, or a module of your own, cannot be differentiated. Give it a rule with "
                f"jax.custom_vjp, or use jax.lax.stop_gradient. {type(e).__name__}: {cause}"
            ) from e
        self.residual_bytes = (
            sum(x.size * x.dtype.itemsize for x in residuals.arrays) // self._mesh.size
        )

    def _jit(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        def placed(spec: PartitionSpec) -> NamedSharding:
            """What the host makes or reads is whole, so that every process can."""
            is_rows = spec == sharding.spec("batch")
            return NamedSharding(self._mesh, sharding.spec() if is_rows else spec)

        return jax.jit(
            jax.shard_map(
                function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            ),
            in_shardings=jax.tree.map(placed, in_specs),
            out_shardings=jax.tree.map(placed, out_specs),
            compiler_options=ops.gradient_compiler_options(self._mesh),
        )

    def _forward(self, x: Array | None, leaves: list[Array]) -> tuple[Array, Residuals]:
        model, blocks, hooks, batch = jax.tree.unflatten(self._tree, leaves)
        vars(model)["blocks"] = nnx.List(blocks)
        model, span = model.with_reverse_mode(), self._span
        hooked = site_changes(hooks, batch.hook_params, whole_rows=True)
        options = {"checkpointed": self._checkpointed, "first_layer": span.start}

        def output(moved: Array | None, zeros: dict[str, Array]) -> Array:
            changes = hooked | {s: Partial(_add, hooked.get(s), zeros[s]) for s in zeros}
            stream = x if moved is None else moved
            found, _ = model.read_sites(
                batch.tokens, [span.output], changes, stream=stream, **options
            )
            return found[span.output]

        examples = {s: Site(s, (s,), self._sites[s]).rows(*batch.tokens.shape) for s in self._sites}
        zeros = jax.tree.map(jnp.zeros_like, examples)
        y, backward = jax.vjp(output, x if span.follows_site else None, zeros)
        return y, Residuals.of(y, backward, leaves)

    def _backward(self, gradient: Array, leaves: list[Array], residuals: Residuals) -> Any:
        backward = residuals.backward(leaves)
        d_x, found = backward(as_partial_sum(gradient) if self._span.ends else gradient)
        return d_x, sum_in_replica([found[site] for site in self._sites])


def _add(hook: Change | None, zeros: Array, x: Array, positions: TokenPositions) -> Array:
    x = x if hook is None else hook(x, positions)
    return x + (zeros if len(zeros) == len(x) else zeros[positions.row[:, 0]])  # a microbatch


def as_partial_sum(gradient: Array) -> Array:
    return jnp.where(jax.lax.axis_index(_IN_A_REPLICA) == 0, gradient, 0)


def sum_in_replica(partial: Any) -> Any:
    return jax.lax.psum(partial, _IN_A_REPLICA)
