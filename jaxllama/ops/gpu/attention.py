"""Ragged paged attention, which reads pages where they lie.

A row's queries for one KV head are its (token, head) pairs, in that order. They are cut into tiles,
whatever the size of a group of heads. A program takes one tile through one split of the keys that
it sees. Only rows that are long for their step are split, and a second launch merges their splits.
The grid suits a usual step. In one of very many short rows, a program takes several such tasks.

Results overwrite their queries. No two tiles share a query, and a tile that is split leaves its
queries alone until the merge, so no program reads what another writes.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from jaxllama.ops.gpu.kernels import SMALLEST_TILE, Tiles
from jaxllama.ops.gpu.launcher import InPlace, launch
from jaxllama.ops.paged_attention import HIDDEN, UNLIMITED, LayerCache, Ragged, Window
from jaxllama.utils.arithmetic import ceil_div

_HIDDEN = tl.constexpr(HIDDEN)


class _Task(NamedTuple):
    """One split of one tile. The kernels read these fields by their order."""

    splits: Array  # of the tile, whose tasks follow each other
    split: Array
    first_pair: Array  # of the tile, in its row
    offset: Array  # of the row's run
    size: Array
    start: Array
    row: Array
    window: Array
    chunked: Array  # whether that is the size of a chunk
    n_tasks: Array  # of all rows


_FIELDS = tl.constexpr(len(_Task._fields))


def attend(
    q: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    rows: Ragged,
    window: Window | None,
    tiles: Tiles,
) -> Float[Array, "tokens heads dim"]:
    """`paged_attention.attend` in the queries' dtype. Tokens that no row owns keep their query."""
    (n_tokens, heads, dim), (pages, page_size, kv_heads, _) = q.shape, cache.keys.shape
    extra_tasks = ceil_div(tiles.programs, kv_heads)
    group = heads // kv_heads
    plan = _plan(rows, window, n_tokens, group, tiles, extra_tasks)
    every_task = len(plan) * kv_heads
    # Even a program with nothing to do takes its turn on the card. Tiles that can be split are for
    # decoding rows, and most have one. Prompts fill their tiles, but for a few ends.
    if extra_tasks:
        usual = min(len(rows.size), n_tokens) * ceil_div(group, tiles.rows) + extra_tasks
    else:
        usual = ceil_div(n_tokens * group, tiles.rows) + 4
    shape = {"GROUP": group, "KV_HEADS": kv_heads, "DIM": dim, "PAIRS": tiles.rows}
    shape["FEATURES"] = max(triton.next_power_of_2(dim), SMALLEST_TILE)
    scratch = [
        jax.ShapeDtypeStruct((every_task, tiles.rows, *rest), jnp.float32) if extra_tasks else None
        for rest in ([dim], [])
    ]
    *partial, q = launch(
        paged_attention,
        (min(usual * kv_heads, every_task),),
        tiles,
        *(InPlace(q), *cache, rows.table.astype(jnp.int32), plan, *scratch),
        *(math.prod(rows.table.shape[1:]), pages * page_size, dim**-0.5 * math.log2(math.e)),
        # A table of slots is a table of pages of one slot each.
        PAGE=page_size if rows.table.ndim == 2 else 1,
        KEYS=tiles.depth,
        **shape,
    )
    if partial:
        merging = tiles._replace(warps=4, stages=1)
        shape["SPLITS"] = _most_splits(n_tokens)
        (q,) = launch(merge_splits, (every_task,), merging, InPlace(q), plan, *partial, **shape)
    return q


def _most_splits(n_tokens: int) -> int:
    """More cost the merge its registers, and a batch fills the card without them."""
    return 64 if n_tokens == 1 else 16


def _plan(
    rows: Ragged, window: Window | None, n_tokens: int, group: int, tiles: Tiles, extra_tasks: int
) -> Int[Array, "tasks fields"]:
    """Every row's tasks, and then empty ones. XLA makes it once for all layers of one window."""
    window = window or Window(UNLIMITED)
    n_tiles = (rows.size * group + tiles.rows - 1) // tiles.rows
    splits = jnp.ones_like(n_tiles)
    if extra_tasks:
        # No task gets more than an equal share of the step's blocks of keys.
        keys = rows.start + rows.size - window.first_visible(rows.start)
        blocks = (keys + tiles.depth - 1) // tiles.depth
        share = (n_tiles * blocks).sum() // extra_tasks + 1
        splits = jnp.clip((blocks + share - 1) // share, 1, _most_splits(n_tokens))
    counts = n_tiles * splits
    most_tiles = (n_tokens * group + min(len(counts), n_tokens) * (tiles.rows - 1)) // tiles.rows
    earlier = (counts * jnp.tri(len(counts), k=-1, dtype=jnp.int32)).sum(1)
    in_row = jnp.arange(most_tiles + extra_tasks)[:, None] - earlier
    fields = _Task(
        splits=splits,
        split=in_row % splits,
        first_pair=(n_tiles - 1 - in_row // splits) * tiles.rows,  # the longest go first
        offset=rows.offset,
        size=rows.size,
        start=rows.start,
        row=jnp.arange(len(counts)),
        window=jnp.asarray(window.size, jnp.int32),
        chunked=jnp.int32(window.chunked),
        n_tasks=counts.sum(),
    )
    owns = (in_row >= 0) & (in_row < counts)
    by_row = jnp.stack([jnp.where(owns, field, 0) for field in fields], axis=1)
    return by_row.sum(-1, dtype=jnp.int32)


@triton.jit
def _query_index(
    offset: tl.tensor,
    pair: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> tl.tensor:
    """Among all heads of all tokens."""
    return ((offset + pair // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP


@triton.jit
def _first_visible(position: tl.tensor, window: tl.tensor, chunked: tl.tensor) -> tl.tensor:
    """`Window.first_visible`."""
    return tl.where(chunked, position - position % window, tl.maximum(position + 1 - window, 0))


@triton.jit(do_not_specialize=["table_width", "n_slots"])
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    table_width: tl.tensor,
    n_slots: tl.tensor,
    to_exponent: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    arrays = queries, keys, values, scales, table, plan, partials, log_totals
    n_programs = tl.load(plan + _FIELDS - 1) * KV_HEADS
    for program in range(tl.program_id(0), n_programs, tl.num_programs(0)):
        _attend_task(
            program,
            arrays,
            table_width,
            n_slots,
            to_exponent,
            GROUP,
            KV_HEADS,
            DIM,
            FEATURES,
            PAIRS,
            KEYS,
            PAGE,
        )


@triton.jit
def _attend_task(
    program: tl.tensor,
    arrays: tl.tuple,
    table_width: tl.tensor,
    n_slots: tl.tensor,
    to_exponent: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    queries, keys, values, scales, table, plan, partials, log_totals = arrays
    task, kv_head = plan + program // KV_HEADS * _FIELDS, program % KV_HEADS
    splits, split, first_pair = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    offset, size, start = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    row, window, chunked = tl.load(task + 6), tl.load(task + 7), tl.load(task + 8) != 0

    pair, feature = first_pair + tl.arange(0, PAIRS), tl.arange(0, FEATURES)[None, :]
    is_pair = pair < size * GROUP
    is_query = is_pair[:, None] & (feature < DIM)
    own = queries + _query_index(offset, pair, kv_head, GROUP, KV_HEADS)[:, None] * DIM + feature
    q = tl.load(own, is_query, other=0.0)

    # Positions: of each query, of the tile's first and last, and of the keys that any of them sees.
    position = start + pair // GROUP
    earliest = start + first_pair // GROUP
    latest = start + tl.minimum((first_pair + PAIRS - 1) // GROUP, size - 1)
    first_key = _first_visible(earliest, window, chunked)
    end_key = tl.minimum(latest + 1, table_width * PAGE)
    first, end = first_key // KEYS, tl.cdiv(end_key, KEYS)

    cache = keys, values, scales, table + row.to(tl.int64) * table_width, n_slots, kv_head
    seen = position, position - _first_visible(position, window, chunked), first_key, end_key
    peak, total = tl.full([PAIRS], _HIDDEN, tl.float32), tl.full([PAIRS], 0, tl.float32)
    mixed = tl.full([PAIRS, FEATURES], 0, tl.float32)
    if partials is None:
        # The blocks that every query sees whole need no mask. Those at the two edges follow.
        inner = tl.cdiv(_first_visible(latest, window, chunked), KEYS)
        n_inner = tl.maximum(tl.minimum(earliest + 1, end_key) // KEYS - inner, 0)
        for block in range(inner, inner + n_inner):
            peak, total, mixed = _add_block(
                q, cache, None, block, peak, total, mixed, to_exponent, KV_HEADS, DIM, KEYS, PAGE
            )
        end -= n_inner
    else:
        each = tl.cdiv(end - first, splits)
        first += split * each
        end = tl.minimum(first + each, end)
        inner, n_inner = end, 0
    for i in range(first, end):
        edge = i + tl.where(i < inner, 0, n_inner)
        peak, total, mixed = _add_block(
            q, cache, seen, edge, peak, total, mixed, to_exponent, KV_HEADS, DIM, KEYS, PAGE
        )

    total = tl.where(total == 0, 1.0, total)  # the split has no key for this query
    mixed *= (1 / total)[:, None]
    tl.store(own, mixed.to(q.dtype), is_query & (splits == 1))
    if partials is not None:
        place = tl.cast(program, tl.int64) * PAIRS + tl.arange(0, PAIRS)
        tl.store(partials + place[:, None] * DIM + feature, mixed, is_query & (splits > 1))
        tl.store(log_totals + place, peak + tl.log2(total), is_pair & (splits > 1))


@triton.jit
def _add_block(
    q: tl.tensor,
    cache: tl.tuple,
    seen: tl.tuple,
    block: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    to_exponent: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax, in powers of 2. If `seen` is None, every key is seen."""
    keys, values, scales, table, n_slots, kv_head = cache
    key, feature = block * KEYS + tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    is_key = tl.full([KEYS], True, tl.int1)
    if seen is not None:  # other slots may hold anything, and a NaN would survive a weight of 0
        position, reach, first_key, end_key = seen
        is_key = (key >= first_key) & (key < end_key)
    slot = tl.load(table + key // PAGE, is_key, other=0) * PAGE + key % PAGE
    head = tl.minimum(tl.maximum(slot, 0), n_slots - 1).to(tl.int64) * KV_HEADS + kv_head
    place, wanted = head[:, None] * DIM + feature, is_key[:, None] & (feature < DIM)
    k = tl.load(keys + place, wanted, other=0.0).to(q.dtype)
    v = tl.load(values + place, wanted, other=0.0).to(q.dtype)

    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if scales is not None:  # an int8 cache's go on the scores and weights, which are the smaller
        pairs = scales + 2 * head[:, None] + tl.arange(0, 2)[None, :]
        key_scale, value_scale = tl.split(tl.load(pairs, is_key[:, None], other=0.0))
        scores *= key_scale[None, :]
    if seen is not None:
        # Without a sign, a later key is farther than any reach.
        distance = (position[:, None] - key[None, :]).to(tl.uint32)
        scores = tl.where(distance <= reach[:, None].to(tl.uint32), scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * to_exponent)
    weights = tl.exp2(scores * to_exponent - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    if scales is not None:
        if q.dtype == tl.float16:  # in which a small weight times a scale would underflow
            v = (v * value_scale[:, None]).to(q.dtype)
        else:
            weights *= value_scale[None, :]
    mixed = tl.dot(weights.to(q.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total, mixed


@triton.jit
def merge_splits(
    queries: tl.tensor,
    plan: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The programs of a tile's splits divide its queries between them."""
    program = tl.program_id(0)
    task, kv_head = plan + program // KV_HEADS * _FIELDS, program % KV_HEADS
    splits, split, first_pair = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    offset, size = tl.load(task + 3), tl.load(task + 4)
    if splits <= 1:
        return

    each, feature = tl.arange(0, SPLITS), tl.arange(0, FEATURES)
    places = (program + (each - split) * KV_HEADS).to(tl.int64) * PAIRS
    is_stored = (each < splits)[:, None] & (feature < DIM)[None, :]
    for i in range(split, tl.minimum(PAIRS, size * GROUP - first_pair), splits):
        log_total = tl.load(log_totals + places + i, each < splits, other=-float("inf"))
        partial = tl.load(partials + (places + i)[:, None] * DIM + feature[None, :], is_stored, 0.0)
        weights = tl.exp2(log_total - tl.max(log_total, 0))
        merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
        own = queries + _query_index(offset, first_pair + i, kv_head, GROUP, KV_HEADS) * DIM
        tl.store(own + feature, merged.to(queries.dtype.element_ty), feature < DIM)
