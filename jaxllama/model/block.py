"""One decoder layer: attention, then the MLP, each added to the residual stream."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.model.attention import Attention, rotation
from jaxllama.model.layers import Norm
from jaxllama.model.mlp import MLP
from jaxllama.model.module import BlockPart, ParamScope, has_own_call, on_mesh, refuse_own_call
from jaxllama.model.sites import ATTENTION, HIDDEN, MLP_OUTPUT, ROUTER, HookPoints
from jaxllama.ops import LayerCache, Ragged, Rotation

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


class Block(BlockPart):
    def __init__(self, scope: ParamScope, layers: Sequence[int]) -> None:
        """`layers` has the number of each stage's."""
        super().__init__(scope)
        self.attention_norm = Norm(scope / "attention_norm")
        self.attention = Attention(
            scope / "attention", tuple(self.config.layers[i] for i in layers)
        )
        self.mlp_norm = Norm(scope / "mlp_norm")
        self.mlp = MLP(scope / "mlp", tuple(map(self.config.is_sparse, layers)))

    def rotation(self, positions: Int[Array, "batch seq"]) -> Rotation:
        return rotation(self.backend, self.config, self.attention.layers, positions)

    @jax.jit  # so that layers of one kind are traced and lowered once; XLA inlines them
    def run(
        self, residual: Residual, angles: Rotation, cache: LayerCache | None, rows: Ragged | None
    ) -> tuple[Residual, LayerCache | None]:
        return self.run_with_hooks(residual, angles, cache, rows, HookPoints())

    def run_with_hooks(
        self,
        residual: Residual,
        angles: Rotation,
        cache: LayerCache | None,
        rows: Ragged | None,
        hooks: HookPoints,
    ) -> tuple[Residual, LayerCache | None]:
        x, given = self._branch_input(self.attention_norm, residual)
        attended, cache = self.attention.run(given, angles, cache, rows, hooks)
        attended = hooks.apply(ATTENTION, self._branch_output(self.attention_norm, attended))
        x, given = self._branch_input(self.mlp_norm, Residual(x, attended))
        if inside := [part[1:] for part in (HIDDEN, ROUTER) if hooks.uses(part)]:
            refuse_own_call(self.mlp, "mlp", f"Use the site mlp in place of {inside[0]}.")
            mixed = self.mlp.run(given, hooks)
        else:  # a user's own module may stand in for the MLP
            mixed = self.mlp(given)
        return Residual(
            x, hooks.apply(MLP_OUTPUT, self._branch_output(self.mlp_norm, mixed))
        ), cache

    def _branch_input(self, norm: Norm, residual: Residual) -> tuple[Stream, Stream]:
        """The stream, and a branch's input."""
        if self.config.norm_after or has_own_call(norm):
            total = residual.total()
            return total, total if self.config.norm_after else norm(total)
        return norm.add_and_norm(*residual)

    def _branch_output(self, norm: Norm, output: Stream) -> Stream:
        """What a branch adds to the stream."""
        output = norm(output) if self.config.norm_after else output
        return self.backend.scaled(output, self.config.branch_scale)

    @on_mesh
    def __call__(self, x: Stream) -> Stream:
        """The block alone, on rows that start at position 0."""
        refuse_own_call(self.attention, "attention")
        angles = self.rotation(jnp.arange(x.shape[1])[None])
        return self.run(Residual.of(x.astype(jnp.float32)), angles, None, None)[0].total()
