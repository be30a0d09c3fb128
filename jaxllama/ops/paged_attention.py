"""Ragged paged attention: the KV cache's layout, how a step's tokens divide into rows, and the
reference implementation in plain `jax.numpy`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxllama.ops.common import einsum
from jaxllama.utils.arithmetic import ceil_div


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
    # cache, so that rows can share beginnings of any length.
    table: Int[Array, "rows pages"] | Int[Array, "rows pages slots"]
    # A kernel may treat decoding rows apart. Size alone would not do: the short end of a prompt
    # must round as it did when the whole prompt was computed.
    decoding: Bool[Array, " rows"]

    def locate(self, n_tokens: int) -> "TokenPositions":
        token = jnp.arange(n_tokens)[:, None]
        owns = (token >= self.offset) & (token < self.offset + self.size)
        return TokenPositions(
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


class TokenPositions(NamedTuple):
    """Where each token belongs. Padding has row 0 and position 0."""

    row: Int[Array, " tokens"]
    position: Int[Array, " tokens"]
    is_real: Bool[Array, " tokens"]

    @classmethod
    def of(cls, tokens: Int[Array, "batch seq"], rows: Ragged | None) -> "TokenPositions":
        """Shaped like `tokens`, which are a flat batch that `rows` divides, or else whole rows."""
        if rows is None:
            row, position = jnp.indices(tokens.shape)
            return cls(row, position, is_real=tokens >= 0)
        return cls(*(field[None] for field in rows.locate(tokens.shape[1])))


UNLIMITED = 2**31 - 1  # for a stage with no window, beside one that has


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A query sees its last `size` tokens, itself included, or only its own chunk of that size."""

    widest: int = dataclasses.field(metadata={"static": True})  # over the stages
    # Stages share one program, so where their windows differ, each one's is data.
    own: Int[Array, ""] | None = None
    chunked: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def size(self) -> int | Array:
        return self.widest if self.own is None else self.own

    def first_visible(self, positions: Array) -> Array:
        if self.chunked:
            return positions - positions % self.size
        return jnp.maximum(positions + 1 - self.size, 0)


def is_visible(
    queries: Int[Array, " queries"], keys: Int[Array, " keys"], window: Window | None
) -> Bool[Array, "queries keys"]:
    """From their positions."""
    is_past = keys <= queries[:, None]
    return is_past if window is None else is_past & (keys >= window.first_visible(queries)[:, None])


BLOCK_TOKENS = 512  # keys that are read at a time
HIDDEN = -1e30  # not -inf: a padding row sees no key, and would softmax to NaN
MOST_PAIRS = 2**19  # of a query and a key in a block, which bounds the memory for scores


def write(cache: LayerCache, k: Array, v: Array, rows: Ragged, dtype: np.dtype) -> LayerCache:
    # A mask hides a key's NaN, but a value's would survive its weight of 0.
    finite = jnp.isfinite(v.astype(dtype)).all(-1, keepdims=True)
    k, v = jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)
    if len(k) == 1:  # XLA's CPU compiler would copy the whole cache to store a single token
        k, v = (jnp.pad(x, ((0, 1), (0, 0), (0, 0))) for x in (k, v))
    slots = rows.slots(len(k), *cache.keys.shape[:2])

    def store(pool: Array, new: Array) -> Array:
        return pool.at[slots].set(jax.lax.bitcast_convert_type(new, pool.dtype), mode="drop")

    new = LayerCache(k.astype(dtype), v.astype(dtype)) if cache.scales is None else to_int8(k, v)
    return jax.tree.map(store, cache, new)


def to_int8(k: Array, v: Array) -> LayerCache:
    """Scales each head by its largest feature. A head that is not finite gets a scale of NaN."""
    codes, scales = [], []
    for x in (k, v):
        scale = jnp.abs(x).max(-1, keepdims=True) / 127
        codes.append(jnp.rint(x / jnp.where(scale > 0, scale, 1)).astype(jnp.int8))
        scales.append(jnp.where(jnp.isfinite(x).all(-1, keepdims=True), scale, jnp.nan))
    return LayerCache(codes[0], codes[1], jnp.concat(scales, axis=-1))


def from_int8(cache: LayerCache) -> list[Array]:
    assert cache.scales is not None
    return [cache.keys * cache.scales[..., :1], cache.values * cache.scales[..., 1:]]


def read(
    cache: LayerCache, table: Int[Array, "rows pages ..."], wanted: Array, dtype: np.dtype
) -> list[Float[Array, "rows tokens kv_heads dim"]]:
    """Each row's keys and its values, with zeros for the tokens that are not `wanted`."""
    places = table if table.ndim == 2 else divmod(table, cache.keys.shape[1])

    def joined(pool: Array) -> Array:
        tokens = pool.at[places].get(mode="clip").reshape(len(table), -1, *pool.shape[2:])
        return jnp.where(wanted[..., None, None], tokens, 0)

    stored = jax.tree.map(joined, cache)
    if stored.scales is None:
        return [jax.lax.bitcast_convert_type(x, dtype) for x in stored[:2]]
    return [x.astype(dtype) for x in from_int8(stored)]


def attend(
    q: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    rows: Ragged,
    dtype: np.dtype,
    window: Window | None = None,
) -> Float[Array, "tokens heads dim"]:
    """Cuts the rows into tiles of equal width, of which at most half is padding."""
    width = max(1, len(q) // len(rows.size))
    tiles = _cut(rows, width, len(q))
    places = tiles.offset[:, None] + jnp.arange(width)
    mixed = attend_tiles(jnp.take(q, places, axis=0, mode="clip"), cache, tiles, dtype, window)
    places = jnp.where(jnp.arange(width) < tiles.size[:, None], places, len(q))
    return jnp.zeros_like(q).at[places].set(mixed, mode="drop")


def _cut(rows: Ragged, width: int, n_tokens: int) -> Ragged:
    """Each tile as a row of its own, which has at most `width` tokens."""
    busy_rows = min(len(rows.size), n_tokens)
    tile = jnp.arange(busy_rows + (n_tokens - busy_rows) // width)
    counts = (rows.size + width - 1) // width
    ends = jnp.cumsum(counts)
    owner = jnp.minimum((tile[:, None] >= ends).sum(1), len(ends) - 1)
    skipped = (tile - (ends - counts)[owner]) * width
    own = jax.tree.map(lambda field: field[owner], rows)
    return own._replace(
        offset=own.offset + skipped,
        size=jnp.clip(own.size - skipped, 0, width),
        start=own.start + skipped,
    )


def attend_tiles(
    q: Float[Array, "tiles width heads dim"],
    cache: LayerCache,
    tiles: Ragged,
    dtype: np.dtype,
    window: Window | None = None,
) -> Float[Array, "tiles width heads dim"]:
    """An online softmax over blocks of pages. Padding gets no real result.

    Each tile starts at its own window, so the work follows the tile that sees most tokens. Memory
    follows neither the cache's size nor the context.
    """
    n_tiles, width, _, dim = q.shape
    _, page_size, kv_heads, _ = cache.keys.shape
    most_keys = min(BLOCK_TOKENS, MOST_PAIRS // (n_tiles * width))
    block_pages = min(max(1, most_keys // page_size), tiles.table.shape[1])
    block_size = block_pages * page_size
    n_blocks = ceil_div(tiles.table.shape[1], block_pages)
    padding = [(0, 0), (0, n_blocks * block_pages - tiles.table.shape[1]), (0, 0)]
    table = jnp.pad(tiles.table, padding[: tiles.table.ndim])
    table = table.reshape(n_tiles, n_blocks, block_pages, *table.shape[2:])

    last = tiles.start[:, None] + jnp.arange(width)  # the keys that each query sees
    first = jnp.zeros_like(last) if window is None else window.first_visible(last)
    ends = jnp.where(tiles.size > 0, tiles.start + tiles.size, 0)
    first_block = first[:, 0] // block_size
    grouped = q.reshape(n_tiles, width, kv_heads, -1, dim).astype(dtype)

    def add_block(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = sums
        pages = table.at[jnp.arange(n_tiles), first_block + i].get(mode="clip")
        position = (first_block + i)[:, None] * block_size + jnp.arange(block_size)
        wanted = (position >= first[:, :1]) & (position < ends[:, None])
        keys, values = read(cache, pages, wanted, dtype)
        visible = (position[:, None] >= first[..., None]) & (position[:, None] <= last[..., None])
        scores = einsum("bqhgd,bkhd->bqhgk", grouped, keys) * dim**-0.5
        scores = jnp.where(visible[:, :, None, None], scores, HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = mixed * decay + einsum("bqhgk,bkhd->bqhgd", weights.astype(dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), mixed

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    empty = (zeros[..., :1] + HIDDEN, zeros[..., :1], zeros)
    most_blocks = ((ends - 1) // block_size + 1 - first_block).max()
    _, total, mixed = jax.lax.fori_loop(0, most_blocks, add_block, empty)
    return (mixed / total).reshape(q.shape)
