"""A quantised matrix as the floats that it stands for."""

import numpy as np

from jaxllama.checkpoint.base import QuantizedTensor
from jaxllama.checkpoint.lazy import Index
from jaxllama.ops.quantized import ZERO_STEPS


class Dequantized:
    def __init__(self, matrix: QuantizedTensor, dtype: np.dtype) -> None:
        self._matrix = matrix
        self.shape, self.dtype = matrix.shape, dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        matrix, (rows, columns), every = self._matrix, index, slice(None)
        values, scales = matrix.codes[index].astype(np.float32), matrix.scales[rows, every]
        if matrix.zeros is not None and matrix.groups is not None:
            groups = matrix.groups[columns]
            values -= matrix.zeros[rows, every][:, groups] / np.float32(ZERO_STEPS)
            scales = scales[:, groups]
        values *= scales
        if matrix.gains is not None:
            values *= matrix.gains[every, columns]
        return values.astype(self.dtype)
