"""Named adapters inside a pass, where each token takes the one in its own slot."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllama.ops import Backend, LoraStack, batched_lora
from jaxllama.ops.paged_attention import TokenPositions

NO_ADAPTER = 0  # the id of a row that has none, and of an empty slot


class LoraArrays(NamedTuple):
    """What a program takes of the adapters that are on the devices."""

    ids: Int[Array, " slots"]  # of the adapter in each slot
    stacks: Mapping[str, LoraStack]  # by a module's path in its block, or "embed" and "unembed"

    def select(self, adapter_ids: Int[Array, "*batch"] | None) -> "BatchedLoras":
        assert adapter_ids is not None
        is_own = (adapter_ids[..., None] == self.ids) & (self.ids != NO_ADAPTER)
        slots = jnp.where(is_own.any(-1), is_own.argmax(-1), -1).astype(jnp.int32)
        return BatchedLoras(self.stacks, slots, np.int32(0))


class BatchedLoras(NamedTuple):
    stacks: Mapping[str, LoraStack]
    slots: Int[Array, "*batch"]  # of each row or token; -1 for one with no named adapter
    layer: Array | np.int32  # among this stage's

    def for_tokens(self, positions: TokenPositions) -> "BatchedLoras":
        """From a slot for each row."""
        return self._replace(slots=jnp.where(positions.is_real, self.slots[positions.row], -1))

    def unless_named(self, x: Array, otherwise: Array | int = 0) -> Array:
        """For the model's own adapter, whose place a named one takes."""
        return jnp.where(self.slots[..., None] >= 0, otherwise, x)

    def add(
        self, backend: Backend, x: Array, paths: Sequence[str], outputs: Sequence[Array]
    ) -> list[Array]:
        """Adds each token's LoRA of `x` to the output of each of these modules."""
        stacks = [self.stacks[path] for path in paths]
        return backend.add_batched_lora(x, self.slots, self.layer, outputs, stacks)

    def add_to_embeddings(self, backend: Backend, ids: Array, rows: Array) -> Array:
        """A token's product with `a` is a lookup, so the kernel gets that and an identity `a`."""
        stack = self.stacks["embed"]
        narrow, (*leading, rank, _) = batched_lora.columns(stack, self.slots, ids), stack.a.shape
        one = jnp.eye(rank, dtype=jnp.float32 if stack.a.dtype == jnp.float32 else jnp.bfloat16)
        one = jnp.broadcast_to(one.view(stack.a.dtype), (*leading, rank, rank))
        stack = stack._replace(a=one)
        return backend.add_batched_lora(narrow, self.slots, self.layer, [rows], [stack])[0]

    def add_to_experts(
        self,
        backend: Backend,
        x: Array,
        experts: Int[Array, "tokens top_k"],
        paths: Sequence[str],
        outputs: Sequence[Array],
    ) -> list[Array]:
        """Their stacks have an axis of experts after the slots, and `slots` is (tokens, 1)."""
        if paths[0] not in self.stacks:  # they are large, so they wait for an adapter to need them
            return list(outputs)
        held, slots = self.stacks[paths[0]].a.shape[2], self.slots
        is_here = (slots >= 0) & (experts >= 0) & (experts < held)
        slots = jnp.where(is_here, slots * held + experts, -1)
        stacks = [jax.tree.map(lambda a: jax.lax.collapse(a, 1, 3), self.stacks[p]) for p in paths]
        x = jnp.broadcast_to(x, (*experts.shape, x.shape[-1]))
        return backend.add_batched_lora(x, slots, self.layer, outputs, stacks)
