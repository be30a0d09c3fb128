"""Lazy tensors that rearrange others as they are read, and helpers to read one block by block."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxllama.checkpoint.base import Checkpoint, LazyTensor, QuantizedTensor, Tensor
from jaxllama.config import ModelConfig
from jaxllama.utils.arithmetic import ceil_div

Index = tuple[slice, ...]


class Joined:
    """Equal parts, side by side along one axis."""

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self.dtype = parts[0].dtype
        self.shape = tuple(n * len(parts) if a == axis else n for a, n in enumerate(parts[0].shape))

    def __getitem__(self, index: Index) -> np.ndarray:
        axis, width = self._axis, self._parts[0].shape[self._axis]
        start, stop, _ = index[axis].indices(self.shape[axis])
        pieces = []
        for i, part in enumerate(self._parts):
            within = slice(max(start - i * width, 0), max(stop - i * width, 0))
            pieces.append(part[(*index[:axis], within, *index[axis + 1 :])])
        pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate([bits(piece) for piece in pieces], axis).view(self.dtype)


class EvenRowsFirst:
    """A q or k matrix of Meta's, whose RoPE pairs are neighbours, with them half a head apart."""

    def __init__(self, matrix: LazyTensor, head_dim: int) -> None:
        self._matrix, self._head_dim = matrix, head_dim
        self.shape, self.dtype = matrix.shape, matrix.dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        size = self._head_dim
        start, stop, _ = index[0].indices(self.shape[0])
        first = start - start % size
        heads = self._matrix[slice(first, stop + -stop % size), index[1]]
        order = np.arange(len(heads)).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
        return bits(heads)[order[start - first : max(stop - first, 0)]].view(self.dtype)


class Nibbles:
    """A matrix of 4-bit values, from integers that each hold several along one axis.

    `fields` gives the place of each value within its integer, counted from the low bits.
    """

    def __init__(
        self, words: LazyTensor, axis: int, length: int, fields: Sequence[int] = ()
    ) -> None:
        self._words, self._axis = words, axis
        self._fields = fields or range(2 * words.dtype.itemsize)
        self.shape = tuple(length if a == axis else n for a, n in enumerate(words.shape))
        self.dtype = np.dtype(np.uint8)

    def __getitem__(self, index: Index) -> np.ndarray:
        axis, each = self._axis, len(self._fields)
        start, stop, _ = index[axis].indices(self.shape[axis])
        span = slice(start // each, ceil_div(stop, each))
        words = bits(self._words[(index[0], span) if axis else (span, index[1])])
        planes = [(words >> 4 * field).astype(np.uint8) & 15 for field in self._fields]
        shape = [n * each if a == axis else n for a, n in enumerate(words.shape)]
        kept = slice(start % each, start % each + max(stop - start, 0))
        return np.stack(planes, axis + 1).reshape(shape)[(slice(None), kept) if axis else kept]


def whole(tensor: LazyTensor) -> np.ndarray:
    return tensor[(slice(None),) * len(tensor.shape)]


def bits(array: np.ndarray) -> np.ndarray:
    """A view as integers, which NumPy copies faster than bfloat16 and in which NaN equals NaN."""
    return array.view(f"u{array.itemsize}")


def row_blocks(tensor: LazyTensor, block_bytes: int = 2**24) -> Iterator[Index]:
    """Indices of consecutive runs of whole rows."""
    rows = max(1, block_bytes // (math.prod(tensor.shape[1:]) * tensor.dtype.itemsize))
    for start in range(0, tensor.shape[0], rows):
        yield slice(start, start + rows), *(slice(None) for _ in tensor.shape[1:])


def identical(a: LazyTensor, b: LazyTensor) -> bool:
    """Whether two tensors hold the same bits. It stops reading at the first difference."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return all(np.array_equal(bits(a[i]), bits(b[i])) for i in row_blocks(a, 2**20))


def resize_vocabulary(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """`config` is the checkpoint's own, but for the number of tokens."""
    tensors = dict(checkpoint.tensors)
    for name, spec in config.param_specs().items():
        if spec.axes[0] == "vocab" and tensors[name].shape[0] != config.vocab_size:
            tensors[name] = _resized(tensors[name], config.vocab_size)
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


def _resized(tensor: Tensor, rows: int) -> Tensor:
    if not isinstance(tensor, QuantizedTensor):
        return _Rows(tensor, rows)
    arrays = {
        key: _Rows(array, rows) if "out" in tensor.format.arrays[key].axes else array
        for key, array in tensor.arrays.items()
    }
    return QuantizedTensor(tensor.format, arrays)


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


def n_bytes(*tensors: LazyTensor) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


def in_groups(tensors: Mapping[str, LazyTensor], limit: int) -> list[dict[str, LazyTensor]]:
    """Runs of consecutive tensors, each within `limit` bytes unless it is a single tensor."""
    groups: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if n_bytes(tensor) > room:
            groups.append({})
            room = limit
        groups[-1][name] = tensor
        room -= n_bytes(tensor)
    return groups
