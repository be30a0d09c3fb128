"""The paged cache, and how a step's flat tokens divide into rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped


class LayerCache(NamedTuple):
    """A slot holds one token's keys or values. Until it is written, it may hold anything."""

    keys: Shaped[Array, "pages slots kv_heads dim"]
    values: Shaped[Array, "pages slots kv_heads dim"]
    # Only beside int8 keys and values: what each key's codes, and each value's, are multiplied by.
    scales: Float[Array, "pages slots kv_heads 2"] | None = None


class Ragged(NamedTuple):
    """Each row owns one run of a step's tokens. Tokens that no row owns are padding."""

    offset: Int[Array, " rows"]  # where its run begins
    size: Int[Array, " rows"]  # of its run; 0 for a row that is only padding
    start: Int[Array, " rows"]  # the position of its first new token
    # Its pages, in order. With the third axis it has each token's slot, counted through the whole
    # pool, so that rows can share beginnings of any length.
    table: Int[Array, "rows pages"] | Int[Array, "rows pages slots"]
    # A kernel may treat decoding rows apart. Size alone would not do: the short end of a prompt
    # must round as it did when the whole prompt was computed.
    decoding: Bool[Array, " rows"]

    @classmethod
    def rectangle(cls, table: Array, start: Array, size: Array, width: int) -> "Ragged":
        """For tokens that were shaped (rows, width)."""
        rows = len(table)
        return cls(jnp.arange(rows) * width, size, start, table, jnp.full(rows, width == 1))

    def locate(self, n_tokens: int) -> "Places":
        token = jnp.arange(n_tokens)[:, None]
        owns = (token >= self.offset) & (token < self.offset + self.size)
        return Places(
            row=jnp.where(owns, jnp.arange(len(self.size)), 0).sum(1),
            position=jnp.where(owns, token - self.offset + self.start, 0).sum(1),
            is_real=owns.any(1),
        )

    def slots(self, n_tokens: int, pages: int, page_size: int) -> tuple[Array, Array]:
        """Each token's page and its slot there. Padding gets a page past the last."""
        row, position, is_real = self.locate(n_tokens)
        index, slot = divmod(position, page_size)
        if self.table.ndim == 2:
            page = self.table.at[row, index].get(mode="clip")
        else:
            page, slot = divmod(self.table.at[row, index, slot].get(mode="clip"), page_size)
        return jnp.where(is_real, page, pages), slot

    def section(self, first: Array, n_tokens: int) -> "Ragged":
        """The same rows, in the part of the step that has `n_tokens` from `first` on."""
        begin, end = (
            jnp.clip(edge - first, 0, n_tokens) for edge in (self.offset, self.offset + self.size)
        )
        skipped = jnp.clip(first - self.offset, 0, self.size)
        return self._replace(offset=begin, size=end - begin, start=self.start + skipped)


class Places(NamedTuple):
    """Where each token belongs. Padding has row 0 and position 0."""

    row: Int[Array, " tokens"]
    position: Int[Array, " tokens"]
    is_real: Bool[Array, " tokens"]
