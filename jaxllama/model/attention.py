"""Grouped-query attention, split by head."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.model.linear import Linear, column_parallel, row_parallel
from jaxllama.model.module import Module, Scope
from jaxllama.ops import LayerCache, Ragged, Rotation


class Attention(Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.q = Linear(scope / "q")
        self.k = Linear(scope / "k")
        self.v = Linear(scope / "v")
        self.out = Linear(scope / "out")

    def run(
        self,
        x: Float[Array, "batch seq dim"],
        angles: Rotation,
        cache: LayerCache | None,
        rows: Ragged | None,
    ) -> tuple[Float[Array, "batch seq dim"], LayerCache | None]:
        projected = column_parallel(x, self.q, self.k, self.v)
        if (limit := self.config.clip_qkv) is not None:
            projected = [jnp.clip(y, -limit, limit) for y in projected]
        q, k, v = (y.reshape(*x.shape[:2], -1, self.config.head_dim) for y in projected)
        if cache is None or rows is None:
            q, k = self.backend.rotate((q, k), *angles)
            mixed = self.backend.attend(q, *self.backend.as_cached(k, v))
        else:
            mixed, cache = self.backend.attend_paged((q[0], k[0], v[0]), cache, rows, angles=angles)
        return row_parallel(mixed.reshape(*x.shape[:2], -1), self.out), cache
