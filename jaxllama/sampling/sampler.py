"""The sampler: from logits to a token.

Each row's parameters are arrays, so new values compile nothing. A new `SamplerConfig` does.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllama.ops import Backend
from jaxllama.ops.sampling import Logits, Sampling
from jaxllama.sampling.options import MOST_BIASES, Options
from jaxllama.utils.arithmetic import bucket, ceil_div

# Calls that ask for up to this many share their programs, and so their batch, with all others.
TOP_LOGPROBS = 32
_ALWAYS = 2**31 - 1


class SamplerConfig(NamedTuple):
    """What is compiled into the sampler."""

    n_tokens: int  # later ids are never sampled, unless they are among `eos_ids`
    eos_ids: tuple[int, ...]
    max_seq_len: int
    top_logprobs: int  # the most that a row can ask for
    full_logprobs: bool = False
    processor: Callable[..., Array] | None = None


class SamplingTensors(NamedTuple):
    """Each row's temperature, seed and so on, in two arrays because each costs a transfer.

    `of` fills their columns: those that `Sampling` lists, and then one more in each.
    """

    integers: UInt32[Array, "batch 4"]
    floats: Float[Array, "batch 4"]

    @classmethod
    def of(cls, rows: Sequence[tuple[Options, int]]) -> "SamplingTensors":
        """From each row's options and seed."""
        # A greedy row has no use for filters, and the kernels skip those that are off.
        integers = [
            (
                *divmod(seed, 2**32),
                min(o.top_k, 2**31 - 1) * bool(o.temperature),
                o.top_logprobs > 0,
            )
            for o, seed in rows
        ]
        floats = [
            (o.temperature, o.top_p if o.temperature else 1, o.min_p, o.repetition_penalty)
            for o, _ in rows
        ]
        return cls(np.array(integers, np.uint32), np.array(floats, np.float32))  # type: ignore[arg-type]

    def at(self, position: Int[Array, " batch"]) -> Sampling:
        return Sampling(self.integers, self.floats, position.astype(jnp.int32))

    @property
    def wants_top_logprobs(self) -> Bool[Array, " batch"]:
        return self.integers[:, 3] > 0

    @property
    def penalty(self) -> Float[Array, " batch"]:
        return self.floats[:, 3]


class LogitAdjustments(NamedTuple):
    """What few rows ask for: biases, penalties for repeats, and bitmasks over the vocabulary.

    They are NumPy arrays while the host fills them in. Zeros change nothing.
    """

    prompt_length: Int[Any, " batch"]  # 0 for a row that has none but a bitmask
    penalties: Float[Any, "batch 2"]  # for presence and for frequency
    bias_ids: Int[Any, "batch most"]
    biases: Float[Any, "batch most"]
    masked_until: Int[Any, " batch"]  # the row's length from which its mask no longer counts
    masks: Int[Any, "batch words"]  # bit t % 32 of word t // 32 allows token t

    @classmethod
    def zeros(cls, batch: int, vocab_size: int) -> "LogitAdjustments":
        return cls(
            prompt_length=np.zeros(batch, np.int32),
            penalties=np.zeros((batch, 2), np.float32),
            bias_ids=np.zeros((batch, MOST_BIASES), np.int32),
            biases=np.zeros((batch, MOST_BIASES), np.float32),
            masked_until=np.zeros(batch, np.int32),
            masks=np.zeros((batch, ceil_div(vocab_size, 32)), np.int32),
        )

    def set(self, rows: slice, options: Options, prompt_length: int, ends: Collection[int]) -> None:
        self.prompt_length[rows] = prompt_length
        self.penalties[rows] = options.presence_penalty, options.frequency_penalty
        if biases := options.logit_bias:
            self.bias_ids[rows, : len(biases)] = list(biases)
            self.biases[rows, : len(biases)] = list(biases.values())
        if options.min_gen_len:
            allowed = np.ones(32 * self.masks.shape[1], bool)
            allowed[list(ends)] = False
            self.masks[rows] = np.packbits(allowed, bitorder="little").view(np.int32)
            self.masked_until[rows] = min(prompt_length + options.min_gen_len, _ALWAYS)

    def constrain(self, rows: slice) -> np.ndarray:
        """These rows' masks, which allow every token until they are filled in."""
        self.masked_until[rows], self.masks[rows] = _ALWAYS, -1
        return self.masks[rows]

    @property
    def in_use(self) -> Bool[Array, ""]:
        return self.prompt_length.any() | self.masked_until.any()

    def add_biases(self, logits: Float[Array, "batch vocab"]) -> Array:
        return logits.at[jnp.arange(len(logits))[:, None], self.bias_ids].add(self.biases)

    def penalize(self, logits: Array, held: Int[Array, "batch width"]) -> Array:
        """OpenAI's penalties, which count generated tokens only. `held` is padded past the ids."""
        is_generated = jnp.arange(held.shape[1]) >= self.prompt_length[:, None]
        rows = jnp.arange(len(logits))[:, None]
        counts = jnp.zeros_like(logits).at[rows, held].add(is_generated, mode="drop")
        return logits - (counts > 0) * self.penalties[:, :1] - counts * self.penalties[:, 1:]

    def mask(self, logits: Array, lengths: Int[Array, " batch"]) -> Array:
        bits = self.masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
        allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1
        return jnp.where(allowed | (lengths >= self.masked_until)[:, None], logits, -jnp.inf)


class SamplingMetadata(NamedTuple):
    """All that the sampler takes from the host, for each token that it draws."""

    tensors: SamplingTensors
    adjustments: LogitAdjustments


class TokenHistory(NamedTuple):
    """Each row's tokens so far, which lie in pages as its keys do."""

    ids: Int[Array, "pages slots"]
    tables: Int[Array, "batch pages"]
    lengths: Int[Array, " batch"]

    def padded(self, width: int, padding: int) -> Int[Array, "batch width"]:
        position, page_size = jnp.arange(width), self.ids.shape[1]
        pages = jnp.take(self.tables, position // page_size, axis=1, mode="clip")
        ids = self.ids[pages, position % page_size]
        return jnp.where(position < self.lengths[:, None], ids, padding)


class SamplerOutput(NamedTuple):
    token: Int[Array, " batch"]
    logprob: Float[Array, " batch"]  # NaN if the logits were unusable
    top: tuple[Float[Array, "batch k"], Int[Array, "batch k"]] | None  # zeros if no row wants it
    full: Logits | None


def top_logprobs_size(wanted: int, vocab_size: int) -> int:
    """How many of the best tokens a program reports, when a row asks for `wanted`."""
    return min(bucket(wanted, (TOP_LOGPROBS,)), vocab_size)


def sample(
    backend: Backend,
    logits: Logits,
    history: TokenHistory,
    metadata: SamplingMetadata,
    config: SamplerConfig,
) -> SamplerOutput:
    """Each row's next token. A stage that no row has asked for is skipped."""
    raw, lengths, sampling = logits, history.lengths, metadata.tensors
    if config.processor:
        tokens = history.padded(config.max_seq_len, 0)
        logits = jax.vmap(config.processor)(logits, tokens, lengths).astype(jnp.float32)
    logits = hide_padding(logits, config.n_tokens, config.eos_ids)
    logits = jax.lax.cond(
        (sampling.penalty != 1).any() | metadata.adjustments.in_use,
        lambda x: _adjust(x, history, metadata, config),
        lambda x: x,
        logits,
    )
    token, logprob = backend.sample(logits, raw, sampling.at(lengths))
    return SamplerOutput(
        token=token,
        logprob=logprob,
        top=_top(backend, raw, config.top_logprobs, sampling) if config.top_logprobs else None,
        full=backend.log_softmax(raw) if config.full_logprobs else None,
    )


def _adjust(
    logits: Logits, history: TokenHistory, metadata: SamplingMetadata, config: SamplerConfig
) -> Logits:
    sampling, adjustments = metadata
    held = history.padded(config.max_seq_len, logits.shape[1])
    logits = penalize(adjustments.add_biases(logits), held, sampling)
    return adjustments.mask(adjustments.penalize(logits, held), history.lengths)


def _top(
    backend: Backend, logits: Logits, k: int, sampling: SamplingTensors
) -> tuple[Array, Array]:
    """It takes logits, or every step would write out all its log-probabilities for this branch."""
    shape = len(logits), k
    return jax.lax.cond(
        sampling.wants_top_logprobs.any(),
        lambda x: backend.top_k(backend.log_softmax(x), k),
        lambda _: (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)),
        logits,
    )


def penalize(logits: Logits, held: Int[Array, "batch width"], sampling: SamplingTensors) -> Logits:
    """Makes the tokens that a row holds less likely, whatever the sign of their logits."""
    rows, penalty = jnp.arange(len(logits))[:, None], sampling.penalty[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, held].set(True, mode="drop")
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def hide_padding(logits: Array, n_tokens: int, eos_ids: tuple[int, ...]) -> Array:
    """Ids from `n_tokens` on only pad the embedding, unless they are end tokens."""
    if n_tokens >= logits.shape[-1]:
        return logits
    ids = jnp.arange(logits.shape[-1])
    real = (ids < n_tokens) | jnp.isin(ids, jnp.array(eos_ids, jnp.int32))
    return jnp.where(real, logits, -jnp.inf)
