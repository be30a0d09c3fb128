"""Grouped-query attention, split by head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.model.linear import Linear, column_parallel, row_parallel
from jaxllama.model.module import Module, Scope
from jaxllama.model.sites import HEADS, PATTERN, Tap
from jaxllama.ops import LayerCache, Ragged, Rotation
from jaxllama.ops.product import product
from jaxllama.parallel import sharding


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
        tap: Tap,
    ) -> tuple[Float[Array, "batch seq dim"], LayerCache | None]:
        projected = column_parallel(x, self.q, self.k, self.v)
        if (limit := self.config.clip_qkv) is not None:
            projected = [jnp.clip(y, -limit, limit) for y in projected]
        q, k, v = (y.reshape(*x.shape[:2], -1, self.config.head_dim) for y in projected)
        if cache is None or rows is None:
            q, k = self.backend.rotate((q, k), *angles)
            k, v = self.backend.as_cached(k, v)
            mixed = self.backend.attend(q, k, v)
            if tap.uses(PATTERN):
                tap.whole(PATTERN, self._pattern(q, k))
        else:
            mixed, cache = self.backend.attend_paged((q[0], k[0], v[0]), cache, rows, angles=angles)
        mixed = tap.split(HEADS, mixed.reshape(*x.shape[:2], -1), self.config, "heads")
        return row_parallel(mixed, self.out), cache

    def _pattern(self, q: Array, k: Array) -> Float[Array, "batch seq heads seq"]:
        """Computed apart, since no kernel ever holds the weights of a whole row."""
        (batch, width, kv_heads, dim), dtype = k.shape, self.backend.dtype
        grouped = q.reshape(batch, width, kv_heads, -1, dim)
        scores = product("bqhgd,bkhd->bqkhg", grouped.astype(dtype), k.astype(dtype)) * dim**-0.5
        visible = jnp.tri(width, dtype=bool)[..., None]
        weights = jax.nn.softmax(scores.reshape(batch, width, width, -1), axis=2, where=visible)
        split = sharding.local_split(self.config, "heads").in_units(dim)
        return sharding.join_unpadded(weights, "heads", split).swapaxes(2, 3)
