"""Pipeline parallelism: passes microbatches through the stages, inside the step's `shard_map`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllama.distributed import sharding
from jaxllama.model.cache import Pool
from jaxllama.model.sites import OUTPUT
from jaxllama.ops.paged_attention import Places, Ragged

Outputs = list[dict[str, Array]]  # for each layer, the values at its sites
Stage = Callable[[Array, Pool | None, Ragged | None, Places | None], tuple[Outputs, Pool | None]]


class Microbatches(NamedTuple):
    """Every array has a leading axis over them."""

    x: Array
    rows: Ragged | None
    places: Places | None


def microbatches(
    x: Array, rows: Ragged | None, places: Places | None, most: int, fewest_tokens: int
) -> Microbatches:
    """Splits whole rows between them, or flat tokens into sections that each see those before.

    With fewer tokens in a section, reading the weights once more would cost more than it gains.
    """
    batch, width, dim = x.shape
    if rows is None:
        shape = _largest_divisor(batch, most), -1, width
    else:
        count = _largest_divisor(width, min(most, width // fewest_tokens))
        shape = count, 1, (size := width // count)
        rows = jax.vmap(rows.section, (0, None))(jnp.arange(count) * size, size)
    places = jax.tree.map(lambda field: field.reshape(shape), places)
    return Microbatches(x.reshape(*shape, dim), rows, places)


def run_pipeline(
    run_stage: Stage, stages: list[range], batches: Microbatches, pool: Pool | None
) -> tuple[Outputs, Pool | None]:
    """Every layer's outputs, on every stage. Only those that are used are ever sent."""
    axis, me, last = sharding.RULES["layers"], sharding.shard_index("layers"), len(stages) - 1
    count = len(batches.x)

    def tick(state: tuple[Array, Pool | None], now: Array) -> tuple[tuple, Outputs]:
        received, pool = state
        # An idle stage gets zeros and empty rows, so it writes nothing. `lax.cond` would copy the
        # cache.
        busy = (now >= me) & (now - me < count)
        x, rows, places = jax.tree.map(lambda a: a[jnp.clip(now - me, 0, count - 1)], batches)
        rows = rows and rows._replace(size=rows.size * busy)
        places = places and places._replace(is_real=places.is_real & busy)
        given = jnp.where(busy, jnp.where(me == 0, x, received), 0)
        outputs, pool = run_stage(given, pool, rows, places)
        sent = jax.lax.ppermute(outputs[-1][OUTPUT], axis, [(i, i + 1) for i in range(last)])
        return (sent, pool), outputs

    ticks = jnp.arange(count + last)
    (_, pool), by_tick = jax.lax.scan(tick, (jnp.zeros_like(batches.x[0]), pool), ticks)

    def from_stage(stage: int, j: int) -> dict[str, Array]:
        own = {part: x[stage : stage + count] for part, x in by_tick[j].items()}
        return {part: jax.lax.psum(jnp.where(me == stage, x, 0), axis) for part, x in own.items()}

    return [from_stage(s, j) for s, layers in enumerate(stages) for j in range(len(layers))], pool


def _largest_divisor(size: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if size % n == 0)
