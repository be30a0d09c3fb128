"""How far back a layer's queries see."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Int

UNLIMITED = 2**31 - 1  # for a stage with no window, beside one that has


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A query sees its last `size` tokens, itself included."""

    widest: int = dataclasses.field(metadata={"static": True})  # over the stages
    # Stages share one program, so where their windows differ, each one's is data.
    own: Int[Array, ""] | None = None

    @property
    def size(self) -> int | Array:
        return self.widest if self.own is None else self.own


def is_visible(
    queries: Int[Array, " queries"], keys: Int[Array, " keys"], window: Window | None
) -> Bool[Array, "queries keys"]:
    """From their positions."""
    distance = queries[:, None] - keys
    return distance >= 0 if window is None else (distance >= 0) & (distance < window.size)
