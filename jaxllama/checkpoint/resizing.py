"""Gives a checkpoint a vocabulary of another size, by dropping last rows or adding zero ones."""

import dataclasses

import numpy as np

from jaxllama.checkpoint.base import Checkpoint, LazyTensor, QuantizedTensor, Tensor
from jaxllama.checkpoint.lazy import Index
from jaxllama.config import ModelConfig


def resize_vocabulary(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """`config` is the checkpoint's own, but for the number of tokens."""
    tensors = dict(checkpoint.tensors)
    for name, axes in config.tensor_axes().items():
        if axes[0] == "vocab" and tensors[name].shape[0] != config.vocab_size:
            tensors[name] = _resized(tensors[name], config.vocab_size)
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


def _resized(tensor: Tensor, rows: int) -> Tensor:
    if not isinstance(tensor, QuantizedTensor):
        return _Rows(tensor, rows)
    return dataclasses.replace(
        tensor,
        codes=_Rows(tensor.codes, rows),
        scales=_Rows(tensor.scales, rows),
        zeros=None if tensor.zeros is None else _Rows(tensor.zeros, rows),
    )


class _Rows:
    def __init__(self, tensor: LazyTensor, rows: int) -> None:
        self._tensor = tensor
        self.shape, self.dtype = (rows, *tensor.shape[1:]), tensor.dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        start, stop, _ = index[0].indices(self.shape[0])
        end = self._tensor.shape[0]
        stored = self._tensor[slice(min(start, end), min(stop, end)), *index[1:]]
        missing = max(0, stop - start - len(stored))
        return np.concatenate([stored, np.zeros((missing, *stored.shape[1:]), self.dtype)])
