"""One decoder layer: attention, then the MLP, each added to the residual stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.config import ModelConfig
from jaxllama.hooks import sites
from jaxllama.model.attention import Attention
from jaxllama.model.context import ForwardContext
from jaxllama.model.layers import Norm
from jaxllama.model.mlp import MLP
from jaxllama.model.module import Module, ParamScope, on_mesh
from jaxllama.model.own_modules import find, is_ours

Stream = Float[Array, "batch seq dim"]


class Residual(NamedTuple):
    """The stream as two terms, which the next norm adds in its own kernel."""

    stream: Stream
    branch: Stream

    @classmethod
    def of(cls, x: Stream) -> "Residual":
        return cls(x, jnp.zeros_like(x))

    def total(self) -> Stream:
        return self.stream + self.branch


class Block(Module):
    def __init__(self, scope: ParamScope, layers: Sequence[int]) -> None:
        """`layers` has the number of each stage's."""
        super().__init__(scope)
        # With stages, a block cannot move. Without, one that is like another is traced with it.
        self.first_layer = layers[0] if len(layers) > 1 else None
        self.attention_norm = Norm(scope / "attention_norm")
        self.attention = Attention(
            scope / "attention", tuple(self.config.layers[i] for i in layers)
        )
        self.mlp_norm = Norm(scope / "mlp_norm")
        self.mlp = MLP(scope / "mlp", tuple(map(self.config.is_sparse, layers)))

    @on_mesh
    def __call__(self, x: Stream) -> Stream:
        return self.run(Residual.of(x.astype(jnp.float32)), ForwardContext.current(x)).total()

    def run(self, residual: Residual, context: ForwardContext) -> Residual:
        residual = self._add_branch("attention", Attention, residual, context)
        return self._add_branch("mlp", MLP, residual, context)

    def _add_branch(
        self, name: str, kind: type[Attention | MLP], residual: Residual, context: ForwardContext
    ) -> Residual:
        """The branch, its norm and their sites all go by `name`."""
        hooks, module, norm = context.hooks, getattr(self, name), getattr(self, f"{name}_norm")

        def normed(x: Stream) -> Stream:
            x = norm(x) if is_ours(norm, Norm) else context.call(f"{name}_norm", norm, x)
            return hooks.apply(f".{name}_norm", x)

        if self.config.norm_after:
            x = given = residual.total()
        elif is_ours(norm, Norm):
            x, given = norm.add_and_norm(*residual)
            given = hooks.apply(f".{name}_norm", given)
        else:
            given = normed(x := residual.total())
        y = (
            module.run(given, context)
            if is_ours(module, kind)
            else context.call(name, module, given)
        )
        y = normed(y) if self.config.norm_after else y
        return Residual(
            x, hooks.apply(f".{name}", self.backend.scaled(y, self.config.branch_scale))
        )


def site_shapes(block: Any, config: ModelConfig, stage: int) -> sites.SiteShapes:
    """By part. A module that has replaced one of ours has no sites inside it."""
    stream, heads = (config.dim,), (config.n_heads, config.head_dim)
    shapes: dict[str, tuple[int, ...]] = {sites.OUTPUT: stream}
    if (block := find(block, Block)) is None:
        return shapes
    shapes |= {sites.ATTENTION_NORM: stream, sites.ATTENTION: stream}
    if find(block.attention, Attention):
        kv_heads = config.n_kv_heads, config.head_dim
        shapes |= {sites.QUERY: heads, sites.KEY: kv_heads, sites.VALUE: kv_heads}
        shapes |= {sites.PATTERN: (config.n_heads,), sites.HEADS: heads}
    shapes |= {sites.MLP_NORM: stream, sites.MLP_OUTPUT: stream}
    if (mlp := find(block.mlp, MLP)) and config.moe and mlp.sparse[stage]:
        shapes[sites.ROUTER] = (config.moe.n_experts,)
    elif mlp:
        shapes |= {sites.GATE: (config.ffn_dim,), sites.HIDDEN: (config.ffn_dim,)}
    return shapes


# The stream, the layers of the KV cache that were filled, and the values at the sites.
BlockOutput = tuple[Residual, list[Any], dict[str, Array]]


def run_block(block: Any, residual: Residual, context: ForwardContext) -> BlockOutput:
    """For an entry of `blocks`, which may be a user's module."""
    if is_ours(block, Block):
        residual = block.run(residual, context)
    else:
        residual = Residual.of(context.call("The block", block, residual.total()))
    output = context.hooks.apply(sites.OUTPUT, residual.total())
    context.hooks.check_all_reached()
    if sites.OUTPUT in context.hooks.changes:
        residual = Residual.of(output)
    return residual, context.filled, context.hooks.found
