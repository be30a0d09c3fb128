"""What a back end provides. There are three: `reference`, `cpu` and `gpu`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllama.distributed.sharding import Split
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window
from jaxllama.ops.quantized import Quantized

Weight = Float[Array, "out in"] | Quantized
Factors = tuple[Float[Array, "rank in"], Float[Array, "out rank"], Float[Array, "1"]]


class Buckets(NamedTuple):
    """The totals to which one replica's tokens in a step are padded."""

    decode: tuple[int, ...]  # the last is the default size of a batch
    prefill: tuple[int, ...]  # for a step with any piece of a prompt; the last is its budget
    mixed_budget: int  # that a step spends while decoding rows wait for its end


class Rotation(NamedTuple):
    cos: Float[Array, "batch seq 1 half"]
    sin: Float[Array, "batch seq 1 half"]


class Arena:
    """Aligned arrays, cut from blocks of at least `block_bytes`."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._left = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if size + 64 > len(self._left):
            self._left = np.zeros(max(size + 64, self._block_bytes), np.uint8)
        skip = -self._left.ctypes.data % 64
        taken, self._left = self._left[skip : skip + size], self._left[skip + size :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: Any) -> Any:
        out = self.zeros(array.shape, array.dtype)
        out[...] = array
        return out


class Backend(Protocol):
    """Hashable, and static in every compiled program. Its operations see one device's shards."""

    def __hash__(self) -> int: ...

    @property
    def mesh(self) -> Mesh: ...

    @property
    def dtype(self) -> np.dtype:
        """Of the weights, the cache and each product's input. All else is float32."""

    @property
    def int8_cache(self) -> bool:
        """Whether `new_cache` holds int8 in place of `dtype`."""

    @property
    def reproducible(self) -> bool:
        """Whether each token's results are the same bits in any shape and by any operation."""

    @property
    def replicas(self) -> int: ...

    @property
    def buckets(self) -> Buckets: ...

    @property
    def extra_token_cost(self) -> float:
        """What one more token adds to a step, as a share of a step of one. A rough constant, not a
        measurement, so that every process makes the same choices with it."""

    @property
    def samples_in_decode(self) -> bool:
        """Whether a step of decoding rows samples in the same program: on a GPU, one CUDA graph."""

    def steps_ahead(self, weight_bytes: int) -> int:
        """How many steps a lone row takes in one launch: several where they are short."""

    def describe(self) -> dict[str, Any]:
        """The kernels in use, for `jaxllama info`."""

    # Attention

    def attend_paged(
        self,
        qkv: Sequence[Float[Array, "tokens _heads dim"]],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
        """Stores every row's keys and values, and then attends causally over each row's pages.

        Queries and keys are first turned by `angles`, which have a batch of 1.
        Pages behind the `window` are not read. Padding stores nothing and gets zeros.
        A NaN reaches only the queries that see its token, so the pages before it stay good.
        """

    def attend(
        self, q: Array, k: Array, v: Array, window: Window | None = None
    ) -> Float[Array, "batch seq heads dim"]:
        """Causal attention within whole rows. Unlike `attend_paged`, it can be differentiated."""

    def as_cached(self, k: Array, v: Array) -> Sequence[Array]:
        """For `attend`: rounded as an int8 cache would hold them, unless `attend` does that itself.

        Gradients pass unchanged.
        """

    def new_cache(self, shape: tuple[int, ...], layers: int) -> list[LayerCache]: ...

    # Weights

    def matmul(
        self, x: Float[Array, "*batch in"], weights: Sequence[Weight]
    ) -> list[Float[Array, "*batch out"]]:
        """`x @ w.T` for each weight, with float32 sums."""

    def take_rows(
        self, table: Weight, ids: Int[Array, "*batch"], width: int
    ) -> Float[Array, "*batch width"]:
        """Rows as float32. An id outside the table gives the nearest row."""

    def repack(self, weight: Quantized) -> Quantized:
        """The weight in the layout that this back end's kernel for its format reads."""

    def new_arena(self) -> Arena:
        """Host memory in which to make weights for these devices."""

    # The steps between products

    def sum_shards(self, x: Array, axis: str) -> Array:
        """Inside `shard_map`: adds up the partial sums over a logical axis."""

    def center(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """Each row less its mean."""

    def rms_norm(self, x: Array, gain: Float[Array, " dim"], eps: float) -> Array: ...

    def normalize_shards(self, x: Array, axis: str, split: Split, eps: float) -> Array:
        """Inside `shard_map`: `rms_norm` with no gain, over a logical axis that is split."""

    def scaled(self, x: Array, factor: float) -> Array:
        """`x * factor`."""

    def add_and_norm(self, x: Array, branch: Array, gain: Array, eps: float) -> tuple[Array, Array]:
        """`x + branch`, and its `rms_norm`, which may already be rounded to `dtype`."""

    def gated(self, gate: Array, up: Array) -> Array:
        """`silu(gate) * up`."""

    def rotation(self, angles: Float[Array, "batch seq 1 half"], gain: float) -> Rotation:
        """Their cosines and sines, times `gain`."""

    def rotate(
        self, arrays: Sequence[Float[Array, "batch seq _heads dim"]], cos: Array, sin: Array
    ) -> list[Array]:
        """Turns feature i of each head with feature i + dim / 2."""

    def add_low_rank(
        self, x: Array, outputs: Sequence[Array], factors: Sequence[Factors]
    ) -> list[Array]:
        """`y + scale * x @ a.T @ b.T` for each output y and its `(a, b, scale)`, in float32."""

    def add_low_rank_rows(
        self, rows: Float[Array, "*batch out"], ids: Int[Array, "*batch"], factors: Factors
    ) -> Float[Array, "*batch out"]:
        """`rows + scale * (b @ a).T[ids]`, for an embedding. Ids are as in `take_rows`."""

    # After the logits

    def log_softmax(self, logits: Float[Array, "*batch vocab"]) -> Float[Array, "*batch vocab"]: ...

    def logprobs_of(
        self, logits: Float[Array, "*batch vocab"], ids: Int[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        """One entry from each row of `log_softmax`, which need not make the others."""

    def keep_best(self, scores: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
        """Zeroes each row's weights outside top-k (0 is off), then outside top-p of what is left.

        `scores` are at most 0 and `weights` are their exponentials. Ties go to the lower id.
        """

    # Training

    @property
    def training_tokens(self) -> float:
        """How many tokens should pass together."""

    def with_frozen_base(self) -> "Backend":
        """For reverse-mode gradients that leave the base's weights out, which may be faster."""

    def widens_for_gradient(self, weight: Weight) -> bool:
        """Whether a backward pass keeps a float32 copy of this weight."""
