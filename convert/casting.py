"""Changes a tensor's dtype as it is read."""

import dataclasses

import ml_dtypes
import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor, QuantizedTensor
from jaxllama.errors import SettingError

DTYPES: dict[str, np.dtype] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def cast_floats(checkpoint: Checkpoint, dtype: np.dtype) -> Checkpoint:
    """Quantised matrices stay as they are."""
    tensors = {
        name: tensor if isinstance(tensor, QuantizedTensor) else _Cast(name, tensor, dtype)
        for name, tensor in checkpoint.tensors.items()
    }
    return dataclasses.replace(checkpoint, tensors=tensors)


class _Cast:
    """Rounds to the nearest value of `dtype`, and refuses a value beyond its range."""

    def __init__(self, name: str, tensor: LazyTensor, dtype: np.dtype) -> None:
        self._name, self._tensor = name, tensor
        self.shape, self.dtype = tensor.shape, dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        block = self._tensor[index]
        if block.dtype == self.dtype:
            return block
        with np.errstate(over="ignore", invalid="ignore"):
            cast = block.astype(self.dtype)
        sources = block[np.isinf(cast)]
        if len(lost := sources[np.isfinite(sources)]):
            raise SettingError(
                f"--dtype={self.dtype.name} cannot hold {self._name}, which has the value "
                f"{float(lost[0]):g}. Leave --dtype out to keep {block.dtype.name}."
            )
        return cast
