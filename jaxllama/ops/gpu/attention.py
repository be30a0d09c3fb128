"""Ragged paged attention, which reads pages where they lie.

A row's queries for one KV head are its (token, head) pairs, in that order. They are cut into tiles,
whatever the size of a group of heads. A program takes one tile through one split of the keys that
it sees, and so each row pays for its own length alone.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxllama.ops.gpu import pallas
from jaxllama.ops.gpu.pallas import SMALLEST_TILE, Grid, Ref, Tiles, divide
from jaxllama.ops.paged_attention import HIDDEN, LayerCache, Ragged, Window

_MOST_SPLITS = 32


class _Tile(NamedTuple):
    row: Array
    offset: Array  # of the row's run
    start: Array  # the position of the run's first token
    first_pair: Array
    end_pair: Array  # one past the tile's last
    first_key: Array  # that any of its queries sees
    end_key: Array
    window: Array


def attend(
    q: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    rows: Ragged,
    window: Window | None,
    tiles: Tiles,
) -> Float[Array, "tokens heads dim"]:
    """`paged_attention.attend`, with a result that is rounded to the queries' dtype."""
    (n_tokens, heads, dim), dtype = q.shape, q.dtype
    _, page_size, kv_heads, _ = cache.keys.shape
    context, group = rows.table.shape[1] * page_size, heads // kv_heads
    plan = _cut(rows, n_tokens, group, tiles.rows, window)
    most_keys = min(context, window.widest) if window else context
    splits = tiles.splits(min(len(plan), len(rows.size)) * kv_heads, most_keys, _MOST_SPLITS)

    # A table of slots is a table of pages of one slot each.
    table = rows.table.reshape(len(rows.table), -1).astype(jnp.int32)
    kernel = functools.partial(
        _paged_attention, page_size=context // table.shape[1], windowed=bool(window), tiles=tiles
    )
    results = [
        jax.ShapeDtypeStruct((n_tokens, heads, splits, dim), jnp.float32 if splits > 1 else dtype),
        jax.ShapeDtypeStruct((n_tokens, heads, splits), jnp.float32),
    ]
    pools = (jax.lax.collapse(pool, 0, 2) for pool in jax.tree.leaves(cache))
    grid = Grid((len(plan), kv_heads, splits), results)
    parts, log_totals = pallas.launch(kernel, grid, tiles)(q, *pools, table, plan)

    is_real = rows.locate(n_tokens).is_real
    if splits == 1:
        return jnp.where(is_real[:, None, None], parts[:, :, 0], 0).astype(jnp.float32)
    grid = Grid((n_tokens, heads), [jax.ShapeDtypeStruct(q.shape, dtype)])
    merge = pallas.launch(functools.partial(_merge_splits), grid, tiles._replace(warps=1))
    return merge(parts, log_totals, is_real.astype(jnp.int32))[0].astype(jnp.float32)


def _cut(
    rows: Ragged, n_tokens: int, group: int, height: int, window: Window | None
) -> Int[Array, "tiles fields"]:
    """Every row's tiles, and then empty ones. XLA makes it once for layers of one window."""
    busy_rows = min(len(rows.size), n_tokens)
    tile = jnp.arange((n_tokens * group + busy_rows * (height - 1)) // height)[:, None]
    counts = (rows.size * group + height - 1) // height
    ends = (counts * jnp.tri(len(counts), dtype=jnp.int32)).sum(1)
    owns = (tile >= ends - counts) & (tile < ends)

    first_pair = (tile - (ends - counts)) * height
    end_pair = jnp.minimum(first_pair + height, rows.size * group)
    end_key = rows.start + (end_pair - 1) // group + 1
    size = window.size if window else 0
    first_key = jnp.maximum(rows.start + first_pair // group + 1 - size, 0) if window else 0
    fields = _Tile(
        row=jnp.arange(len(counts)),
        offset=rows.offset,
        start=rows.start,
        first_pair=first_pair,
        end_pair=end_pair,
        first_key=jnp.asarray(first_key),
        end_key=end_key,
        window=jnp.asarray(size),
    )
    by_row = jnp.stack([jnp.where(owns, field, 0) for field in fields], axis=1)
    return by_row.sum(-1, dtype=jnp.int32)


def _paged_attention(*refs: Ref, page_size: int, windowed: bool, tiles: Tiles) -> None:
    queries, keys, values, *scales, table, plan, parts, log_totals = refs
    (_, heads, splits, dim), (n_slots, kv_heads, _) = parts.shape, keys.shape
    number, kv_head, split = (pl.program_id(axis) for axis in range(3))
    tile = _Tile(*(pallas.load(plan, (number, field)) for field in range(plan.shape[1])))
    end_key = jnp.minimum(tile.end_key, table.shape[1] * page_size)

    feature, is_feature = (x[None] for x in pallas.lanes(dim, SMALLEST_TILE))
    pair = tile.first_pair + jnp.arange(tiles.rows, dtype=jnp.int32)
    is_pair, (in_run, in_group) = pair < tile.end_pair, divide(pair, heads // kv_heads)
    token, head = tile.offset + in_run, kv_head * (heads // kv_heads) + in_group
    position = (tile.start + in_run)[:, None]
    is_query = is_pair[:, None] & is_feature
    q = pallas.load(queries, (token[:, None], head[:, None], feature), is_query)

    def add_block(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = sums
        key = block * tiles.depth + jnp.arange(tiles.depth, dtype=jnp.int32)
        is_key, (entry, in_page) = (key >= tile.first_key) & (key < end_key), divide(key, page_size)
        page = pallas.load(table, (tile.row, entry), is_key)
        slot = jnp.clip(page * page_size + in_page, 0, n_slots - 1)
        index, wanted = (slot[:, None], kv_head, feature), is_key[:, None] & is_feature
        k, v = pallas.load(keys, index, wanted), pallas.load(values, index, wanted)

        def scaled(x: Array, which: int) -> Array:
            """An int8 cache's scales go on the scores and weights, which are the smaller."""
            return x * pallas.load(scales[0], (slot, kv_head, which), is_key)[None] if scales else x

        visible = key[None] <= position
        if windowed:
            visible &= key[None] > position - tile.window
        scores = jnp.where(
            visible, scaled(pallas.dot(q, k.astype(q.dtype), 1), 0) * dim**-0.5, HIDDEN
        )
        new_peak = jnp.maximum(peak, scores.max(1))
        weights = jnp.where(visible, jnp.exp(scores - new_peak[:, None]), 0)
        decay = jnp.exp(peak - new_peak)
        added = pallas.dot(scaled(weights, 1).astype(q.dtype), v.astype(q.dtype), 0)
        mixed = mixed * decay[:, None] + added
        return new_peak, total * decay + weights.sum(1), mixed

    first, last = (divide(x, tiles.depth)[0] for x in (tile.first_key, end_key + tiles.depth - 1))
    zeros = jnp.zeros(tiles.rows, jnp.float32)
    empty = zeros + HIDDEN, zeros, jnp.zeros(q.shape, jnp.float32)
    peak, total, mixed = jax.lax.fori_loop(
        *pallas.share(first, last, split, splits), add_block, empty
    )
    total = jnp.where(total == 0, 1, total)  # the split has no key for this query
    place = token[:, None], head[:, None], split, feature
    pallas.store(parts, place, mixed / total[:, None], is_query)
    pallas.store(log_totals, (token, head, split), peak + jnp.log(total), is_pair)


def _merge_splits(parts: Ref, log_totals: Ref, is_real: Ref, out: Ref) -> None:
    token, head = pl.program_id(0), pl.program_id(1)
    split, is_split = pallas.lanes(parts.shape[2])
    feature, is_feature = pallas.lanes(parts.shape[3])
    # Nothing was stored for padding, which gets zeros.
    is_stored = is_split & (pallas.load(is_real, (token,)) > 0)
    log_total = pallas.load(log_totals, (token, head, split), is_stored)
    place = token, head, split[:, None], feature[None]
    part = pallas.load(parts, place, is_stored[:, None] & is_feature[None])
    weights = jnp.exp(log_total - log_total.max())
    merged = (part * weights[:, None]).sum(0) / weights.sum()
    pallas.store(out, (token, head, feature), merged, is_feature)
