"""What few rows ask of the sampler: biases, penalties for repeats, and masks over the vocabulary.

They are traced like the other settings, but are much larger. So a step in which no row has any is
given arrays that are already on the device.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxllama.sampling.options import MOST_BIASES, Options
from jaxllama.utils.arithmetic import ceil_div

_ALWAYS = 2**31 - 1


class Adjustments(NamedTuple):
    """NumPy arrays while the host fills them in. Zeros change nothing."""

    prompt_length: Int[Any, " batch"]  # 0 for a row that has no adjustment
    penalties: Float[Any, "batch 2"]  # for presence and for frequency
    bias_ids: Int[Any, "batch most"]
    biases: Float[Any, "batch most"]
    masked_until: Int[Any, " batch"]  # the row's length from which its mask no longer counts
    masks: Int[Any, "batch words"]  # bit t % 32 of word t // 32 allows token t

    @classmethod
    def zeros(cls, batch: int, vocab_size: int) -> "Adjustments":
        return cls(
            prompt_length=np.zeros(batch, np.int32),
            penalties=np.zeros((batch, 2), np.float32),
            bias_ids=np.zeros((batch, MOST_BIASES), np.int32),
            biases=np.zeros((batch, MOST_BIASES), np.float32),
            masked_until=np.zeros(batch, np.int32),
            masks=np.zeros((batch, ceil_div(vocab_size, 32)), np.int32),
        )

    def set(
        self, lines: slice, options: Options, prompt_length: int, ends: Collection[int]
    ) -> None:
        self.prompt_length[lines] = prompt_length
        self.penalties[lines] = options.presence_penalty, options.frequency_penalty
        if biases := options.logit_bias:
            self.bias_ids[lines, : len(biases)] = list(biases)
            self.biases[lines, : len(biases)] = list(biases.values())
        if options.min_gen_len:
            allowed = np.ones(32 * self.masks.shape[1], bool)
            allowed[list(ends)] = False
            self.masks[lines] = np.packbits(allowed, bitorder="little").view(np.int32)
            self.masked_until[lines] = min(prompt_length + options.min_gen_len, _ALWAYS)

    def constrain(self, lines: slice) -> np.ndarray:
        """These lines' masks, which allow every token until they are filled in."""
        self.masked_until[lines], self.masks[lines] = _ALWAYS, -1
        return self.masks[lines]

    @property
    def in_use(self) -> Bool[Array, ""]:
        return self.prompt_length.any()

    def add_biases(self, logits: Float[Array, "batch vocab"]) -> Array:
        return logits.at[jnp.arange(len(logits))[:, None], self.bias_ids].add(self.biases)

    def penalize(self, logits: Array, held: Int[Array, "batch width"]) -> Array:
        """OpenAI's penalties, which count generated tokens only. `held` is padded past the ids."""
        is_generated = jnp.arange(held.shape[1]) >= self.prompt_length[:, None]
        lines = jnp.arange(len(logits))[:, None]
        counts = jnp.zeros_like(logits).at[lines, held].add(is_generated, mode="drop")
        return logits - (counts > 0) * self.penalties[:, :1] - counts * self.penalties[:, 1:]

    def mask(self, logits: Array, lengths: Int[Array, " batch"]) -> Array:
        bits = self.masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
        allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1
        return jnp.where(allowed | (lengths >= self.masked_until)[:, None], logits, -jnp.inf)
