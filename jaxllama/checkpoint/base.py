"""What every reader gives: a config and lazy, named tensors."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxllama.config import ModelConfig


class LazyTensor(Protocol):
    """A tensor on disk. A NumPy view of a mapped file is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> np.ndarray:
        """Reads one block, given a unit-step slice per axis. The result may be a read-only view."""


@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """int8 is `codes * scales`, with int8 codes and a float32 scale for each row. A matrix over
    the vocabulary may be multiplied by `gains` too, with a float32 for each column.

    int4 is `(codes - zeros[:, groups] / 8) * scales[:, groups]`, with codes from 0 to 15 in uint8,
    float16 scales and uint8 zero points. Groups may have any size and lie in any order.
    """

    codes: LazyTensor  # (out, in): one for each weight, however the file packs them
    scales: LazyTensor  # (out, 1) or (out, number of groups)
    zeros: LazyTensor | None = None  # None for int8
    groups: np.ndarray | None = None  # (in,): each column's group; None for int8
    gains: LazyTensor | None = None  # (1, in)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4


Tensor = LazyTensor | QuantizedTensor


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An opened and checked model. No weight has been read yet."""

    config: ModelConfig
    tensors: Mapping[str, Tensor]  # exactly `config.tensor_shapes()`
    folder: Path
    context_is_guessed: bool = False  # where no file states it

    def floats(self, name: str) -> LazyTensor:
        """A tensor that the caller knows is not quantised."""
        tensor = self.tensors[name]
        assert not isinstance(tensor, QuantizedTensor), name
        return tensor


def stored_bits(checkpoint: Checkpoint) -> dict[str, int]:
    """The bits of each matrix that is quantised."""
    return {n: t.bits for n, t in checkpoint.tensors.items() if isinstance(t, QuantizedTensor)}
