"""RoPE and the cache's write, in one launch."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxllama.ops.backend import Rotation
from jaxllama.ops.gpu import pallas
from jaxllama.ops.gpu.pallas import Grid, Ref, Tiles
from jaxllama.ops.paged_attention import LayerCache, Ragged


def rotate_and_write(
    qkv: Sequence[Array], angles: Rotation, cache: LayerCache, rows: Ragged, tiles: Tiles
) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
    """The rotated queries in the cache's dtype, and what `paged_attention.write` would leave."""
    (n_tokens, _, _), shape = qkv[0].shape, cache.keys.shape
    page, in_page = rows.slots(n_tokens, *shape[:2])
    slots = (page * shape[1] + in_page).astype(jnp.int32)
    # XLA ends each matmul with a launch of its own, unless their results go to one array.
    joined = jnp.concat([x.reshape(n_tokens, -1) for x in qkv], axis=1)
    pools = [jax.lax.collapse(pool, 0, 2) for pool in (cache.keys, cache.values)]
    results = [jax.ShapeDtypeStruct(x.shape, cache.keys.dtype) for x in (*pools, qkv[0])]
    grid = Grid((n_tokens,), results, in_place={0: 0, 1: 1})
    keys, values, q = pallas.launch(functools.partial(_rotate_and_write), grid, tiles)(
        *pools, joined, *(x.reshape(n_tokens, -1) for x in angles), slots
    )
    return q.astype(jnp.float32), LayerCache(keys.reshape(shape), values.reshape(shape))


def _rotate_and_write(*refs: Ref) -> None:
    _, _, joined, cosines, sines, slots, keys, values, rotated_q = refs
    token, half = pl.program_id(0), cosines.shape[1]
    feature, is_feature = (x[None] for x in pallas.lanes(half))
    cos, sin = (pallas.load(ref, (token, feature), is_feature) for ref in (cosines, sines))

    heads, kv_heads = rotated_q.shape[1], keys.shape[1]

    def read(first: int, count: int) -> list[Array]:
        head, is_head = (x[:, None] for x in pallas.lanes(count))
        column, mask = (first + head) * 2 * half + feature, is_head & is_feature
        return [pallas.load(joined, (token, column + skip), mask) for skip in (0, half)]

    def write(ref: Ref, place: Array, halves: list[Array], wanted: Array | bool) -> None:
        head, is_head = (x[:, None] for x in pallas.lanes(ref.shape[1]))
        for skip, x in zip((0, half), halves, strict=True):
            pallas.store(ref, (place, head, feature + skip), x, is_head & is_feature & wanted)

    def rotate(a: Array, b: Array) -> list[Array]:
        return [a * cos - b * sin, a * sin + b * cos]

    q, k, v = read(0, heads), read(heads, kv_heads), read(heads + kv_heads, kv_heads)
    write(rotated_q, token, rotate(*q), True)

    # As in `paged_attention.write`, a value that is not finite is stored as a NaN in its key.
    new_values = [x.astype(values.dtype).astype(jnp.float32) for x in v]
    faults = [jnp.where(jnp.abs(x) < jnp.inf, 0, 1) for x in new_values]
    finite = ((faults[0] + faults[1]).sum(1) == 0)[:, None]
    slot = pallas.load(slots, (token,))
    in_pool = (slot >= 0) & (slot < keys.shape[0])  # padding has a slot past the last
    write(keys, slot, [jnp.where(finite, x, jnp.nan) for x in rotate(*k)], in_pool)
    write(values, slot, [jnp.where(finite, x, 0) for x in new_values], in_pool)
