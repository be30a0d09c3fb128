"""Quantises a checkpoint as its rows are read, and chooses the bits of each kind of matrix."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxllama.checkpoint.base import Checkpoint, LazyTensor, QuantizedTensor, stored_bits
from jaxllama.checkpoint.importance import column_importance, not_finite
from jaxllama.checkpoint.lazy import Index, whole
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.ops.quantized import GROUP
from jaxllama.quantization import rounding
from jaxllama.utils.arithmetic import ceil_div

QUANTIZATIONS = ("int8", "int4")
# The logits read the output matrix directly, so its errors do not average out.
_KEPT_IN_INT8 = ("embed.weight", "unembed.weight")
_BLOCK_WEIGHTS = 2**22
_SAMPLE_ROWS = 64


def check_quantize(quantize: object) -> None:
    if quantize is not None and (not isinstance(quantize, str) or quantize not in QUANTIZATIONS):
        raise SettingError(
            f"quantize must be {' or '.join(QUANTIZATIONS)}, got {quantize!r}. "
            "Leave it out to keep the weights as they are stored."
        )


def planned_bits(config: ModelConfig, quantize: str | None) -> dict[str, int]:
    """The bits that `quantize` gives each matrix. Norms and biases stay as they are."""
    check_quantize(quantize)
    if quantize is None:
        return {}
    return {
        name: 8 if quantize == "int8" or name in _KEPT_IN_INT8 else 4
        for name, shape in config.tensor_shapes().items()
        if len(shape) == 2
    }


def quantize_checkpoint(checkpoint: Checkpoint, quantize: str | None) -> Checkpoint:
    """The same model with quantised matrices. None is rounded until it is read."""
    plan = planned_bits(checkpoint.config, quantize)
    if not plan:
        return checkpoint
    if stored := stored_bits(checkpoint):
        raise SettingError(
            f"{checkpoint.folder} is already quantised to int{min(stored.values())}, so "
            f"quantize={quantize} would round it twice. Leave quantize out, or use the model's "
            "16-bit release."
        )
    for name in checkpoint.tensors:
        if name not in plan and not np.isfinite(whole(checkpoint.floats(name))).all():
            raise not_finite(name)
    gains = {n: _column_gains(checkpoint.floats(n)) for n in _KEPT_IN_INT8 if n in plan}
    # Readers finish a matrix before they start the next, so only the latest one is remembered.
    matrix = functools.lru_cache(1)(lambda n: _Matrix(checkpoint, n, plan[n], gains.get(n)))
    tensors = dict(checkpoint.tensors)
    for name, bits in plan.items():
        shape = tensors[name].shape
        codes, scales, *zeros = (
            _Part(functools.partial(matrix, name), i, *layout)
            for i, layout in enumerate(_layouts(shape, bits))
        )
        groups = np.arange(shape[1], dtype=np.int32) // GROUP if zeros else None
        tensors[name] = QuantizedTensor(
            codes, scales, zeros[0] if zeros else None, groups, gains.get(name)
        )
    return dataclasses.replace(checkpoint, tensors=tensors)


def _column_gains(table: LazyTensor) -> np.ndarray:
    """Each column's size, from a sample of rows. An embedding has a few columns that are ten times
    the rest, and they would otherwise set every row's scale."""
    starts = range(0, table.shape[0], max(_SAMPLE_ROWS, table.shape[0] // 16))
    sample = np.concatenate([table[slice(i, i + _SAMPLE_ROWS), slice(None)] for i in starts])
    with np.errstate(all="ignore"):  # rounding finds and names weights that are not finite
        sizes = np.sqrt(np.square(sample, dtype=np.float64).mean(0, keepdims=True))
        gains = np.nan_to_num(sizes / np.median(sizes), nan=1, posinf=1)
    return gains.clip(0.5, 64).astype(np.float32)


class _Matrix:
    """The codes, scales and zero points of the rows that have been asked for so far."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, bits: int, gains: np.ndarray | None
    ) -> None:
        self._name, self._bits, self._source = name, bits, checkpoint.floats(name)
        self._rounded: Callable[[np.ndarray], list[np.ndarray]] = rounding.to_int8
        if gains is not None:
            self._rounded = lambda rows: rounding.to_int8(rows.astype(np.float32) / gains)
        elif bits == 4:
            importance = column_importance(checkpoint, name)
            self._rounded = functools.partial(rounding.to_int4, importance=importance)
        self._done = np.zeros(self._source.shape[0], bool)
        self._parts = [np.empty(*layout) for layout in _layouts(self._source.shape, bits)]

    def read(self, part: int, index: Index) -> np.ndarray:
        start, stop, _ = index[0].indices(len(self._done))
        step = max(1, _BLOCK_WEIGHTS // self._source.shape[1])
        for begin in range(start, stop, step):
            if not self._done[rows := slice(begin, min(begin + step, stop))].all():
                self._round(rows)
        return self._parts[part][index]

    def _round(self, rows: slice) -> None:
        block = self._source[rows, slice(None)]
        found = self._rounded(block)
        if not np.isfinite(found[1]).all():
            if not np.isfinite(block).all():
                raise not_finite(self._name)
            raise CheckpointError(
                f"{self._name} has values too large for int{self._bits}'s scales. "
                "Leave quantize out."
            )
        for part, values in zip(self._parts, found, strict=True):
            part[rows] = values
        self._done[rows] = True


@dataclasses.dataclass(frozen=True)
class _Part:
    matrix: Callable[[], _Matrix]
    number: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.matrix().read(self.number, index)


def _layouts(shape: tuple[int, ...], bits: int) -> list[tuple[tuple[int, ...], np.dtype]]:
    if bits == 8:
        return [(shape, np.dtype(np.int8)), ((shape[0], 1), np.dtype(np.float32))]
    groups, byte = (shape[0], ceil_div(shape[1], GROUP)), np.dtype(np.uint8)
    return [(shape, byte), (groups, np.dtype(np.float16)), (groups, byte)]
