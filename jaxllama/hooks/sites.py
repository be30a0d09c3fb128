"""Sites (hook points): the named activations that a forward pass can read and change.

They have the same shapes and values on any mesh.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.ops.common import recomputed
from jaxllama.ops.paged_attention import TokenPositions
from jaxllama.utils.checks import brief

EMBED, NORM = "embed", "norm"
# A block's sites, by what follows `blocks.N` in their names.
OUTPUT = ""
ATTENTION_NORM, ATTENTION = ".attention_norm", ".attention"
QUERY, KEY, VALUE = ".attention.q", ".attention.k", ".attention.v"
PATTERN, HEADS = ".attention.pattern", ".attention.heads"
MLP_NORM, MLP_OUTPUT = ".mlp_norm", ".mlp"
GATE, HIDDEN, ROUTER = ".mlp.gate", ".mlp.hidden", ".mlp.router"

# Each site's shape for one token. A pattern has one more axis, over the tokens of its row.
SiteShapes = Mapping[str, tuple[int, ...]]
# Takes a site's values, shaped (batch, seq, ...), and where each of those tokens belongs. One
# inside a block is a `jax.tree_util.Partial`, so that blocks with the same hooks are traced once.
Change = Callable[[Array, TokenPositions], Array]

_IN_BLOCK = re.compile(r"blocks\.(\d+|\*)(.*)", re.DOTALL)


def layer_of(site: str) -> int | None:
    found = _IN_BLOCK.fullmatch(site)
    return int(found[1]) if found else None


def stream_sites(n_layers: int) -> tuple[str, ...]:
    """The residual stream: the embeddings, and then each block's output."""
    return EMBED, *(f"blocks.{i}" for i in range(n_layers))


def matching_sites(name: Any, known: SiteShapes) -> tuple[str, ...]:
    """The site of that name, or for `blocks.*`, that of every layer that has it."""
    spelt = [name] if isinstance(name, str) else []
    if spelt and name.startswith("blocks.*"):
        spelt = [name.replace("*", str(layer), 1) for layer in dict.fromkeys(map(layer_of, known))]
    if not (found := [site for site in spelt if site in known]):
        raise SettingError(f"There is no site {brief(name)}. {_advice(str(name), known)}")
    return tuple(found)


def checked_sites(given: Any, known: SiteShapes) -> tuple[str, ...]:
    """From one name or several."""
    given = given.tolist() if hasattr(given, "tolist") else given
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(site for name in names for site in matching_sites(name, known)))


def _advice(name: str, known: SiteShapes) -> str:
    blocks = [found for site in known if (found := _IN_BLOCK.fullmatch(site))]
    layer, part = found.groups() if (found := _IN_BLOCK.fullmatch(name)) else (None, None)
    own = dict.fromkeys(each[2] for each in blocks if layer in (each[1], "*"))
    mlp = f"blocks.{layer}.mlp"
    if part in (GATE, HIDDEN) and ROUTER in own:
        return (
            "That layer is a mixture of experts, which has no one hidden vector. Use "
            f"'{mlp}.router' or '{mlp}'."
        )
    if part == ROUTER and HIDDEN in own:
        return f"That layer is dense, and has no router. Use '{mlp}.hidden' or '{mlp}'."
    if own and any(each[2] == part for each in blocks):
        return "A module of your own has replaced the one that has it. Use that module's output."
    inside = ", ".join(dict.fromkeys(f"'blocks.N{each[2]}'" for each in blocks if each[2]))
    outputs = f", 'blocks.0' to 'blocks.{blocks[-1][1]}'" if blocks else ""
    return f"Use {EMBED!r}, {NORM!r}{outputs}" + (
        f", or inside a block {inside}. N may be *." if inside else "."
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class HookPoints:
    """The sites inside one entry of `blocks`, which holds a layer of each stage.

    The block passes each site's value through `apply`, which changes it and keeps it in `found`.
    """

    # By part, and then by stage.
    changes: dict[str, dict[int, Change]] = dataclasses.field(default_factory=dict)
    used: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    positions: TokenPositions | None = None
    found: dict[str, Array] = dataclasses.field(default_factory=dict)  # for this stage

    @classmethod
    def of(
        cls,
        layers: Sequence[int],
        changes: Mapping[str, Change],
        wanted: Collection[str],
        positions: TokenPositions,
    ) -> "HookPoints":
        """`layers` has each stage's. The changes and the sites that are wanted are the model's."""
        own: dict[str, dict[int, Change]] = {}
        used = set()
        for site in (*changes, *wanted):
            if (found := _IN_BLOCK.fullmatch(site)) and int(found[1]) in layers:
                if found[2] != OUTPUT or site in changes:  # every block gives its output
                    used.add(found[2])
                if site in changes:
                    own.setdefault(found[2], {})[layers.index(int(found[1]))] = changes[site]
        return cls(own, frozenset(used), positions)

    def apply(self, part: str, x: Array) -> Array:
        """For a value of which every device has all."""
        if part not in self.used:
            return x
        if part in self.found:
            raise SettingError(
                f"A module of your own passes the site {part[1:]} twice, so it has no one value. "
                "Use the site of that module's output."
            )
        x = x.astype(jnp.float32)
        for stage, change in self.changes.get(part, {}).items():
            x = apply_change(x, change, self.positions, stage)
        self.found[part] = x
        return x

    def apply_sharded(self, part: str, x: Array, config: ModelConfig, axis: str) -> Array:
        """For a value that is this device's share of a logical axis, after (batch, seq)."""
        if part not in self.used:
            return x
        whole = sharding.to_whole(x.reshape(*x.shape[:2], -1), config, axis)
        shape = (-1, config.head_dim) if axis in ("heads", "kv_heads") else (-1,)
        changed = self.apply(part, whole.reshape(*x.shape[:2], *shape))
        if part not in self.changes:
            return x
        return sharding.to_local(changed.reshape(whole.shape), config, axis).reshape(x.shape)

    def check_all_reached(self) -> None:
        if missed := sorted(self.used - self.found.keys()):
            raise SettingError(
                f"A module of your own skips the site {missed[0][1:]}, or reaches it with reshaped "
                "tokens or under a JAX transformation. Use the site of that module's output."
            )


@recomputed
def where_tokens(mask: Bool[Array, "batch seq"], x: Array, other: Array | float) -> Array:
    """`jnp.where`, whose backward pass would keep a mask and zeros as large as `x`."""
    return jnp.where(jnp.expand_dims(mask, range(2, x.ndim)), x, other)


def apply_change(
    x: Array, change: Change | None, positions: TokenPositions | None, stage: int | None = None
) -> Array:
    """Padding is left as it is, because the CPU's kernels skip it only while it is zero."""
    if change is None:
        return x
    assert positions is not None
    mask, has_stages = positions.is_real, jax.lax.axis_size(sharding.RULES["layers"]) > 1
    if has_stages and stage is not None:
        mask &= sharding.shard_index("layers") == stage

    def apply(x: Array) -> Array:
        return where_tokens(mask, change(x, positions).astype(x.dtype), x)

    if not has_stages:
        return apply(x)
    # A hook's callback must not see another stage's layer, or an idle stage's zeros.
    return jax.lax.cond(mask.any(), apply, lambda x: x, x)
