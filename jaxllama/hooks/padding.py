"""Moves the padding of whole rows to their end, and a site's values back.

Attention within whole rows has no mask but the causal one, so only there is padding unseen.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class PaddingLast(NamedTuple):
    order: Int[Array, "batch seq"]  # where each token came from
    places: Int[Array, "batch seq"]  # where each went

    @classmethod
    def of(cls, tokens: Int[Array, "batch seq"]) -> "PaddingLast":
        order = jnp.argsort(tokens < 0, axis=1, stable=True)
        return cls(order, jnp.argsort(order, axis=1))

    def move(self, x: Array, is_pattern: bool = False) -> Array:
        return _permuted(x, self.order, is_pattern)

    def restore(self, x: Array, is_pattern: bool = False) -> Array:
        return _permuted(x, self.places, is_pattern)


def _permuted(x: Array, index: Int[Array, "batch seq"], is_pattern: bool) -> Array:
    """A pattern's last axis is over the tokens too."""
    x = jnp.take_along_axis(x, jnp.expand_dims(index, range(2, x.ndim)), axis=1)
    return jnp.take_along_axis(x, index[:, None, None], axis=3) if is_pattern else x
