"""Routed experts: which ones a token chose, and the reference implementation of a grouped matmul.

The experts' matrices are one stack. That is an array of (experts, out, in), or a `Quantized` whose
arrays each have one more axis in front. A pair is a token with one of the experts that it chose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.config import MoE
from jaxllama.ops.quantized import Quantized, arranges_input

Stack = Float[Array, "experts out in"] | Quantized


class Routing(NamedTuple):
    experts: Int[Array, "tokens top_k"]  # best first; -1 for padding
    weights: Float[Array, "tokens top_k"]


def weights_of(
    chosen: Int[Array, "tokens top_k"], logits: Float[Array, "tokens experts"], moe: MoE
) -> Float[Array, "tokens top_k"]:
    own = jnp.take_along_axis(logits, chosen, axis=1)
    if moe.routing == "sigmoid":
        return jax.nn.sigmoid(own)
    among = logits if moe.routing == "softmax" else own
    return jnp.exp(own - jax.nn.logsumexp(among, axis=1, keepdims=True))


def count(stack: Stack) -> int:
    return len(jax.tree.leaves(stack)[0])


def matrix(stack: Stack, expert: Int[Array, ""] | int) -> Any:
    """One expert's weight."""
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, expert, keepdims=False), stack)


def arrange_input(x: Array, experts: Int[Array, "tokens top_k"], stack: Quantized) -> Array:
    """The input as a stack's kernel takes it: one for each pair, if each expert has its order."""

    def for_expert(x: Array, expert: Array | int) -> Array:
        return matrix(stack, expert).arrange_input(x)

    if not arranges_input(stack):
        return for_expert(x, 0)
    pairs = jnp.broadcast_to(x, (*experts.shape, x.shape[-1]))
    return jax.vmap(jax.vmap(for_expert))(pairs, experts)


def most_tiles(n_pairs: int, n_experts: int, size: int) -> int:
    """That any routing can need, where a tile holds up to `size` pairs of one expert."""
    busy = min(n_pairs, n_experts)
    return busy + (n_pairs - busy) // size


def place_in_tiles(
    experts: Int[Array, " pairs"], n_experts: int, size: int
) -> tuple[Int[Array, " tiles"], Int[Array, " pairs"]]:
    """Each tile's expert, and each pair's place in the tiles, counted through them all.

    It counts where others would sort. A spare tile gets the expert `n_experts`, and a pair whose
    expert is out of range gets a place past the last.
    """
    n_tiles = most_tiles(len(experts), n_experts, size)
    chose = experts[:, None] == jnp.arange(n_experts)
    tiles = (chose.sum(0) + size - 1) // size
    ends = jnp.cumsum(tiles)
    places = jnp.where(chose, (ends - tiles) * size + jnp.cumsum(chose, 0) - 1, 0).sum(1)
    owners = (jnp.arange(n_tiles)[:, None] >= ends).sum(1)
    return owners, jnp.where(chose.any(1), places, n_tiles * size)


def grouped_matmul(
    matmul: Callable[[Array, Sequence[Any]], list[Array]],
    x: Float[Array, "tokens #top_k in"],
    experts: Int[Array, "tokens top_k"],
    stacks: Sequence[Stack],
) -> list[Float[Array, "tokens top_k out"]]:
    """`matmul` for one tile after another. At most half of the tiles' room is padding."""
    n_experts, width = count(stacks[0]), x.shape[-1]
    size = max(1, experts.size // n_experts)
    owners, places = place_in_tiles(experts.ravel(), n_experts, size)
    # Spare tiles take the last expert that is read anyway.
    owners = jnp.minimum(owners, jnp.where(owners < n_experts, owners, 0).max(initial=0))
    pairs = jnp.broadcast_to(x, (*experts.shape, width)).reshape(-1, width)
    tiles = jnp.zeros((len(owners) * size, width), x.dtype)
    tiles = tiles.at[places].set(pairs, mode="drop", unique_indices=True)

    @jax.checkpoint  # or a backward pass would keep a matrix for each tile
    def multiply(stacks: Sequence[Stack], tile: tuple[Array, Array]) -> list[Array]:
        inputs, expert = tile
        return matmul(inputs, [matrix(stack, expert) for stack in stacks])

    by_tile = tiles.reshape(-1, size, width), owners
    outputs = jax.lax.map(functools.partial(multiply, stacks), by_tile)
    places = places.reshape(experts.shape)
    return [jax.lax.collapse(y, 0, 2).at[places].get(mode="fill", fill_value=0) for y in outputs]
