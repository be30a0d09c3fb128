"""A cache of the user's own, and single steps over it."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllama.distributed import hosts, sharding
from jaxllama.engine.input_batch import Batch, BatchShape, Piece, pack
from jaxllama.errors import PromptError, SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.hooks.positions import Extent
from jaxllama.hooks.traced_hooks import Bound, Params, changes
from jaxllama.hooks.tracing import trace_hooks
from jaxllama.load_options import MOST_ROWS
from jaxllama.model import Pool, Transformer, pages_for, pool_allocator
from jaxllama.model.sites import NORM
from jaxllama.utils.arithmetic import bucket, ceil_div, round_up
from jaxllama.utils.checks import brief, checked_integer

_COPIED_PAGES = (4,)  # the buckets of a row's pages in use


@dataclasses.dataclass(eq=False)
class Cache:
    """Made by `llm.new_cache`. `llm.step` uses it up and returns the next."""

    lengths: tuple[int, ...]  # the tokens that each row holds
    _pool: Pool | None = dataclasses.field(repr=False)
    _owner: LLMEngine = dataclasses.field(repr=False)

    def select(self, rows: Iterable[int]) -> "Cache":
        """A new cache with copies of these rows, which may repeat. This one stays usable."""
        self._check_unused()
        given = rows.tolist() if hasattr(rows, "tolist") else rows
        if not isinstance(given, Iterable) or not (given := list(given)):
            raise SettingError(f"select takes a list of at least one row, got {brief(rows)}.")
        chosen = [checked_integer("A selected row", i, 0, len(self.lengths) - 1) for i in given]
        hosts.agree(rows=chosen)
        turns, new = self._owner.turns(), new_cache(self._owner, len(chosen))
        sources = np.zeros(round_up(len(chosen), turns.capacity.replicas), np.int32)
        sources[: len(chosen)] = chosen
        pages = pages_for(self._owner.input_processor.max_seq_len)
        used = min(bucket(pages_for(self.lengths[0]), _COPIED_PAGES), pages)
        (self._pool, pool), _ = turns.run_with_state(
            _copy_rows, (self._pool, new._pool), sources, pages=pages, used=used
        )
        return Cache(tuple(self.lengths[i] for i in chosen), pool, self._owner)

    def _check_unused(self) -> None:
        if self._pool is None:
            raise SettingError(
                "This cache was donated to an earlier step. Use the one it returned."
            )


def new_cache(engine: LLMEngine, batch_size: int) -> Cache:
    batch_size = checked_integer("batch_size", batch_size, 1, MOST_ROWS)
    model, max_seq_len = engine.turns().model, engine.input_processor.max_seq_len
    pages = ceil_div(batch_size, model.backend.replicas) * pages_for(max_seq_len)
    # Free memory cannot decide this beforehand, because a CPU's cache takes only what is written.
    try:
        pool = jax.block_until_ready(pool_allocator(model.config, model.backend, pages)())
    except jax.errors.JaxRuntimeError as e:
        if "out of memory" not in str(e).lower():
            raise
        raise SettingError(
            f"A cache of batch_size={batch_size} rows of {max_seq_len:,} tokens does not fit in "
            "memory. Lower it, or load the model with a lower max_seq_len."
        ) from None
    return Cache((0,) * batch_size, pool, engine)


def step(engine: LLMEngine, tokens: Any, cache: Cache, given_hooks: Any) -> tuple[jax.Array, Cache]:
    turns, reader = engine.turns(), engine.input_processor
    if not isinstance(cache, Cache) or cache._owner is not engine:
        raise SettingError("The cache must come from this model's new_cache() or step().")
    cache._check_unused()
    batch, done = len(cache.lengths), cache.lengths[0]
    ids = np.array(tokens.tolist() if hasattr(tokens, "tolist") else tokens, object)
    if ids.ndim != 2 or len(ids) != batch or not ids.size:
        raise PromptError(f"This cache takes ids shaped ({batch}, n), got {ids.shape}.")
    size = ids.shape[1]
    if done + size > reader.max_seq_len:
        raise PromptError(
            f"The cache holds {done} of {reader.max_seq_len} tokens and has no room for {size} "
            "more. Start a new cache, or raise max_seq_len."
        )
    ids = np.array([reader.checked_ids(row) for row in ids], np.int32)
    hosts.agree(tokens=ids.tolist())
    hooks = trace_hooks(engine, given_hooks, Extent([size] * batch, done + size, whole_rows=False))
    params = hooks.pack([range(batch)], round_up(batch, turns.capacity.replicas))
    replicas, widths = turns.capacity.replicas, turns.model.backend.buckets.prefill
    each, pages = ceil_div(batch, replicas), pages_for(reader.max_seq_len)
    whole = sharding.placed(turns.model.backend.mesh)
    result = jnp.zeros((batch, size, reader.config.vocab_size), jnp.float32, device=whole)
    pool, cache._pool = cache._pool, None
    for first in range(0, size, widths[-1]):
        part = ids[:, first : first + widths[-1]]
        count = part.shape[1]
        pieces = [
            Piece(row, done + first, range(i % each * pages, (i % each + 1) * pages), count == 1)
            for i, row in enumerate(part)
        ]
        by_replica = [pieces[r * each : (r + 1) * each] for r in range(replicas)]
        # Padding has logits too. Many short rows share one bucket, and long ones take one each.
        padded = min(bucket(each * count, widths), each * bucket(count, (1, *widths)))
        shape = BatchShape(padded, each, pages)
        inputs = pack(by_replica, shape), params
        pool, logits = turns.run_with_state(_logits, pool, *inputs, hooks=hooks.bound)
        result = _filled(result, logits, first, each, count)
        del logits  # before the next part's are made
    return result, Cache((done + size,) * batch, pool, engine)


@functools.partial(jax.jit, donate_argnames="result", static_argnames=("each", "count"))
def _filled(
    result: Float[Array, "batch n vocab"],
    logits: Float[Array, "replicas padded vocab"],
    first: int,
    each: int,
    count: int,
) -> Float[Array, "batch n vocab"]:
    """Writes in place, because joining the parts at the end would hold all of them twice."""
    rows = logits[:, : each * count].reshape(-1, count, logits.shape[-1])[: len(result)]
    return jax.lax.dynamic_update_slice_in_dim(result, rows, first, axis=1)


def _logits(
    model: Transformer, pool: Pool, batch: Batch, params: Params, *, hooks: Bound
) -> tuple[Pool | None, Array]:
    tokens, rows = batch
    found, filled = model.read_sites(tokens[None], (NORM,), changes(hooks, params), pool, rows)
    return filled, model.unembed(found[NORM])


def _copy_rows(
    model: Transformer, pools: tuple[Pool, Pool], sources: Array, *, pages: int, used: int
) -> tuple[tuple[Pool, Pool], None]:
    """Each row has `pages`, of which only the first are `used`. Its source may be any replica's."""

    def copy(old: Array, new: Array) -> Array:
        own = old.reshape(-1, pages, *old.shape[1:])[:, :used]
        everyone = jax.lax.all_gather(own, sharding.RULES["batch"], tiled=True)
        targets = jnp.arange(len(sources))[:, None] * pages + jnp.arange(used)
        return new.at[targets].set(everyone[sources])

    return (pools[0], jax.tree.map(copy, *pools)), None
