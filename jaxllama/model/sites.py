"""Sites (hook points): the named activations that a forward pass can read and change.

They have the same shapes and values on any mesh.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.ops.paged_attention import TokenPositions

EMBED, NORM = "embed", "norm"
# A block's sites, by what follows `blocks.N` in their names.
OUTPUT = ""
ATTENTION, HEADS, PATTERN = ".attention", ".attention.heads", ".attention.pattern"
MLP_OUTPUT, HIDDEN, ROUTER = ".mlp", ".mlp.hidden", ".mlp.router"
INSIDE_BLOCK = (ATTENTION, HEADS, PATTERN, MLP_OUTPUT, HIDDEN, ROUTER)

# Takes a site's values, shaped (batch, seq, ...), and where each of those tokens belongs.
Change = Callable[[Array, TokenPositions], Array]


def site_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """For one token. A pattern has one more axis, over the tokens of its row."""
    stream = (config.dim,)
    in_block = {
        OUTPUT: stream,
        ATTENTION: stream,
        HEADS: (config.n_heads, config.head_dim),
        PATTERN: (config.n_heads,),
        MLP_OUTPUT: stream,
    }
    dense = in_block | {HIDDEN: (config.ffn_dim,)}
    sparse = in_block | {ROUTER: (config.moe.n_experts,)} if config.moe else dense
    blocks = {
        f"blocks.{i}{part}": shape
        for i in range(config.n_layers)
        for part, shape in (sparse if config.is_sparse(i) else dense).items()
    }
    return {EMBED: stream, **blocks, NORM: stream}


def layers_needed(config: ModelConfig, sites: Collection[str]) -> int:
    """How many of the first layers decide these sites."""
    if NORM in sites:
        return config.n_layers
    return max((int(site.split(".")[1]) + 1 for site in sites if site != EMBED), default=0)


@dataclasses.dataclass
class HookPoints:
    """The sites of one entry of `blocks`, which holds a layer of each stage.

    The block passes each site's value through `apply`, which changes it and keeps it in `found`.
    """

    changes: Mapping[str, Change] = dataclasses.field(default_factory=dict)  # by site
    wanted: Collection[str] = ()
    positions: TokenPositions | None = None
    layers: Sequence[int] = ()  # each stage's
    found: dict[str, Array] = dataclasses.field(default_factory=dict)  # by part, for this stage

    def uses(self, *parts: str) -> bool:
        sites = (f"blocks.{i}{part}" for i in self.layers for part in parts)
        return any(site in self.changes or site in self.wanted for site in sites)

    def changes_by_stage(self, part: str) -> dict[int, Change]:
        found = (self.changes.get(f"blocks.{i}{part}") for i in self.layers)
        return {stage: change for stage, change in enumerate(found) if change}

    def apply(self, part: str, x: Array) -> Array:
        """For a value of which every device has all."""
        for stage, change in self.changes_by_stage(part).items():
            x = apply_change(x, change, self.positions, sharding.shard_index("layers") == stage)
        if self.uses(part):
            self.found[part] = x
        return x

    def apply_sharded(self, part: str, x: Array, config: ModelConfig, axis: str) -> Array:
        """For a value whose last dimension is this device's share of a logical axis."""
        if not self.uses(part):
            return x
        split = sharding.local_split(config, axis)
        joined = sharding.join_unpadded(x, axis, split)
        shape = (config.n_heads, config.head_dim) if part == HEADS else joined.shape[2:]
        changed = self.apply(part, joined.reshape(*x.shape[:2], *shape))
        if not self.changes_by_stage(part):
            return x
        return sharding.own_share(changed.reshape(joined.shape), axis, split)


def apply_change(
    x: Array, change: Change | None, positions: TokenPositions | None, applies: Array | bool = True
) -> Array:
    """Padding is left as it is, because the CPU's kernels skip it only while it is zero."""
    if change is None:
        return x
    assert positions is not None
    mask = jnp.expand_dims(positions.is_real & applies, range(2, x.ndim))

    def apply(x: Array) -> Array:
        return jnp.where(mask, change(x, positions).astype(x.dtype), x)

    if jax.lax.axis_size(sharding.RULES["layers"]) == 1:
        return apply(x)
    # A hook's callback must not see another stage's layer, or an idle stage's zeros.
    return jax.lax.cond(mask.any(), apply, lambda x: x, x)
