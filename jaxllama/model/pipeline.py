"""Pipeline parallelism: passes microbatches through the stages, inside the step's `shard_map`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllama.distributed import sharding
from jaxllama.hooks.sites import OUTPUT
from jaxllama.model.cache import KVCache
from jaxllama.ops.paged_attention import Ragged, TokenPositions

Outputs = list[dict[str, Array]]  # for each layer, the values at its sites


def run_pipeline(
    run_stage: Callable[..., tuple[Outputs, KVCache | None]],
    stages: list[range],
    most_batches: int,
    fewest_tokens: int,
    x: Array,
    cache: KVCache | None,
    rows: Ragged | None,
    positions: TokenPositions | None,
) -> tuple[Outputs, KVCache | None]:
    """`run_stage(x, cache, rows, positions)` for one stage after another.

    It gives every layer's outputs, on every stage. Only those that are used are ever sent.
    """
    axis, me, last = sharding.RULES["layers"], sharding.shard_index("layers"), len(stages) - 1
    batches = _microbatches(x, rows, positions, most_batches, fewest_tokens)
    count = len(batches[0])

    def tick(state: tuple[Array, KVCache | None], now: Array) -> tuple[tuple, Outputs]:
        received, cache = state
        # An idle stage gets zeros and empty rows, so it writes nothing. `lax.cond` would copy the
        # cache.
        busy = (now >= me) & (now - me < count)
        x, rows, positions = jax.tree.map(lambda a: a[jnp.clip(now - me, 0, count - 1)], batches)
        rows = rows and rows._replace(size=rows.size * busy)
        positions = positions and positions._replace(is_real=positions.is_real & busy)
        given = jnp.where(busy, jnp.where(me == 0, x, received), 0)
        outputs, filled = run_stage(given, cache, rows, positions)
        sent = jax.lax.ppermute(outputs[-1][OUTPUT], axis, [(i, i + 1) for i in range(last)])
        return (sent, cache and filled), outputs

    ticks = jnp.arange(count + last)
    (_, cache), by_tick = jax.lax.scan(tick, (jnp.zeros_like(batches[0][0]), cache), ticks)

    def from_stage(stage: int, y: Array) -> Array:
        sent = jax.lax.psum(jnp.where(me == stage, y[stage : stage + count], 0), axis)
        return sent.reshape(*x.shape[:2], *y.shape[3:])

    layers = ((stage, parts) for stage, own in enumerate(stages) for parts in by_tick[: len(own)])
    return [{part: from_stage(s, y) for part, y in parts.items()} for s, parts in layers], cache


def _microbatches(
    x: Array, rows: Ragged | None, positions: TokenPositions | None, most: int, fewest_tokens: int
) -> tuple[Array, Ragged | None, TokenPositions | None]:
    """Gives each array a leading axis over the microbatches.

    Whole rows are divided between them. Flat tokens are cut into sections that each see those
    before. With fewer tokens in one, reading the weights once more would cost more than it gains.
    """
    batch, width, dim = x.shape
    if rows is None:
        shape = _largest_divisor(batch, most), -1, width
    else:
        count = _largest_divisor(width, min(most, width // fewest_tokens))
        shape = count, 1, (size := width // count)
        rows = jax.vmap(rows.section, (0, None))(jnp.arange(count) * size, size)
    return x.reshape(*shape, dim), rows, jax.tree.map(lambda field: field.reshape(shape), positions)


def _largest_divisor(size: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if size % n == 0)
