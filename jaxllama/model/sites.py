"""Sites (hook points): the named activations that a forward pass can read and change.

They have the same shapes and values on any mesh.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.ops.paged_attention import Places, Ragged

EMBED, NORM = "embed", "norm"
# A block's sites, by what follows `blocks.N` in their names.
OUTPUT = ""
ATTENTION, HEADS, PATTERN = ".attention", ".attention.heads", ".attention.pattern"
MLP_OUTPUT, HIDDEN = ".mlp", ".mlp.hidden"
INSIDE_BLOCK = (ATTENTION, HEADS, PATTERN, MLP_OUTPUT, HIDDEN)

# Takes a site's values, shaped (batch, seq, ...), and where each of those tokens belongs.
Change = Callable[[Array, Places], Array]


def site_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """For one token. A pattern has one more axis, over the tokens of its row."""
    stream = (config.dim,)
    in_block = {
        OUTPUT: stream,
        ATTENTION: stream,
        HEADS: (config.n_heads, config.head_dim),
        PATTERN: (config.n_heads,),
        MLP_OUTPUT: stream,
        HIDDEN: (config.ffn_dim,),
    }
    layers = range(config.n_layers)
    blocks = {f"blocks.{i}{part}": shape for i in layers for part, shape in in_block.items()}
    return {EMBED: stream, **blocks, NORM: stream}


def layers_needed(config: ModelConfig, sites: Collection[str]) -> int:
    """How many of the first layers decide these sites."""
    if NORM in sites:
        return config.n_layers
    return max((int(site.split(".")[1]) + 1 for site in sites if site != EMBED), default=0)


def places_of(tokens: Int[Array, "batch seq"], rows: Ragged | None) -> Places:
    """Shaped like `tokens`, which are one flat batch that `rows` divides, or else whole rows."""
    if rows is None:
        row, position = jnp.indices(tokens.shape)
        return Places(row, position, is_real=tokens >= 0)
    return Places(*(field[None] for field in rows.locate(tokens.shape[1])))


@dataclasses.dataclass
class Probe:
    """What one pass changes and reads. The pass fills `found`."""

    changes: Mapping[str, Change] = dataclasses.field(default_factory=dict)
    wanted: Collection[str] = ()
    places: Places | None = None
    found: dict[str, Array] = dataclasses.field(default_factory=dict)

    def uses(self, site: str) -> bool:
        return site in self.changes or site in self.wanted

    def at(self, site: str, x: Array) -> Array:
        """For a site that every stage has."""
        if site in self.changes:
            x = _changed(x, self.changes[site], self.places, True)
        if site in self.wanted:
            self.found[site] = x
        return x


class Tap:
    """A probe's view of one entry of `blocks`, which holds a layer of each stage."""

    def __init__(self, probe: Probe, layers: Sequence[int], places: Places | None) -> None:
        self.found: dict[str, Array] = {}  # by part, for this device's stage
        self._probe, self._layers, self._places = probe, layers, places

    @classmethod
    def idle(cls) -> "Tap":
        return cls(Probe(), (), None)

    def uses(self, *parts: str) -> bool:
        return any(self._probe.uses(f"blocks.{i}{part}") for i in self._layers for part in parts)

    def changes(self, part: str) -> dict[int, Change]:
        """By stage."""
        found = (self._probe.changes.get(f"blocks.{i}{part}") for i in self._layers)
        return {stage: change for stage, change in enumerate(found) if change}

    def whole(self, part: str, x: Array) -> Array:
        """For a value of which every device has all."""
        for stage, change in self.changes(part).items():
            x = _changed(x, change, self._places, sharding.shard_index("layers") == stage)
        if self.uses(part):
            self.found[part] = x
        return x

    def split(self, part: str, x: Array, config: ModelConfig, axis: str) -> Array:
        """For a value whose last dimension is this device's share of a logical axis."""
        if not self.uses(part):
            return x
        split = sharding.local_split(config, axis)
        joined = sharding.join_unpadded(x, axis, split)
        shape = (config.n_heads, config.head_dim) if part == HEADS else joined.shape[2:]
        changed = self.whole(part, joined.reshape(*x.shape[:2], *shape))
        if not self.changes(part):
            return x
        return sharding.own_share(changed.reshape(joined.shape), axis, split)


def _changed(x: Array, change: Change, places: Places | None, applies: Array | bool) -> Array:
    """Padding is left as it is, because the CPU's kernels skip it only while it is zero."""
    assert places is not None
    mask = jnp.expand_dims(places.is_real & applies, range(2, x.ndim))

    def apply(x: Array) -> Array:
        return jnp.where(mask, change(x, places).astype(x.dtype), x)

    if jax.lax.axis_size(sharding.RULES["layers"]) == 1:
        return apply(x)
    # A hook's callback must not see another stage's layer, or an idle stage's zeros.
    return jax.lax.cond(mask.any(), apply, lambda x: x, x)
