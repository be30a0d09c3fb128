"""The description of a model, and the names and shapes of its tensors."""

import dataclasses
import math
from typing import Literal

from jaxllama.errors import CheckpointError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How RoPE's frequencies are stretched for a longer context."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 8192  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn: the ramp starts and ends on whole pairs
    attention_factor: float = 1.0  # multiplies cos and sin


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that tells one Llama or OLMo from another."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    vocab_size: int  # rows of the embedding, and width of the logits
    context_length: int
    n_tokens: int | None = None  # where fewer than vocab_size, later ids are padding
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_weight: bool = True
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    output_bias: bool = False
    tied: bool = False
    clip_qkv: float | None = None
    logit_scale: float = 1.0
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    eos_ids: tuple[int, ...] = ()  # end tokens that the checkpoint names, beside the tokenizer's

    def __post_init__(self) -> None:
        sizes = "dim n_layers n_heads n_kv_heads head_dim ffn_dim vocab_size context_length"
        for name in sizes.split():
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise CheckpointError(f"{name} must be a positive integer, got {value!r}.")
        if self.n_heads % self.n_kv_heads:
            raise CheckpointError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})."
            )
        if self.head_dim % 2:
            raise CheckpointError(f"RoPE needs an even head_dim, got {self.head_dim}.")

    def tensor_axes(self) -> dict[str, tuple[str, ...]]:
        """Every tensor's name, which is its path in the model, and its logical axes.

        Matrices are `(out, in)`. The rows of q and k pair feature i with i + head_dim / 2.
        """
        axes: dict[str, tuple[str, ...]] = {"embed.weight": ("vocab", "embed")}

        def linear(name: str, rows: str, columns: str, bias: bool) -> None:
            axes[f"{name}.weight"] = (rows, columns)
            if bias:
                axes[f"{name}.bias"] = (rows,)

        def norm(name: str) -> None:
            if self.norm_weight:
                axes[f"{name}.weight"] = ("embed",)
            if self.norm_bias:
                axes[f"{name}.bias"] = ("embed",)

        for block in (f"blocks.{i}" for i in range(self.n_layers)):
            norm(f"{block}.attention_norm")
            linear(f"{block}.attention.q", "heads", "embed", self.attention_bias)
            linear(f"{block}.attention.k", "kv_heads", "embed", self.attention_bias)
            linear(f"{block}.attention.v", "kv_heads", "embed", self.attention_bias)
            linear(f"{block}.attention.out", "embed", "heads", self.attention_bias)
            norm(f"{block}.mlp_norm")
            linear(f"{block}.mlp.gate", "ffn", "embed", self.mlp_bias)
            linear(f"{block}.mlp.up", "ffn", "embed", self.mlp_bias)
            linear(f"{block}.mlp.down", "embed", "ffn", self.mlp_bias)
        norm("norm")
        if not self.tied:
            linear("unembed", "vocab", "embed", self.output_bias)
        return axes

    def axis_sizes(self) -> dict[str, int]:
        return {
            "embed": self.dim,
            "vocab": self.vocab_size,
            "heads": self.n_heads * self.head_dim,
            "kv_heads": self.n_kv_heads * self.head_dim,
            "ffn": self.ffn_dim,
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = self.axis_sizes()
        return {name: tuple(sizes[a] for a in axes) for name, axes in self.tensor_axes().items()}

    @property
    def n_params(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())
