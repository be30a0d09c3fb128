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
class Checkpoint:
    """An opened and checked model. No weight has been read yet."""

    config: ModelConfig
    tensors: Mapping[str, LazyTensor]  # exactly `config.tensor_shapes()`
    folder: Path
