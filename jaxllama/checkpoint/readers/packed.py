"""How a converted folder stores a quantised matrix: as plain arrays named after it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint.base import LazyTensor, QuantizedTensor, Tensor
from jaxllama.checkpoint.lazy import Index, Nibbles
from jaxllama.checkpoint.matching import StoredArrays
from jaxllama.utils.arithmetic import ceil_div


def flatten(tensors: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
    """The arrays to store."""
    arrays: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor) and tensor.bits == 4:
            tensor = dataclasses.replace(tensor, codes=_Pairs(tensor.codes))
        arrays |= parts(name, tensor)
    return arrays


def parts(name: str, tensor: Tensor) -> dict[str, LazyTensor]:
    """The arrays that make up a tensor, quantised or not."""
    if not isinstance(tensor, QuantizedTensor):
        return {name: tensor}
    return {f"{name}.{key}": part for key, part in vars(tensor).items() if part is not None}


def unflatten(
    where: Path, arrays: Mapping[str, LazyTensor], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """Puts together and checks each quantised matrix. Other arrays pass as they are."""
    stored = StoredArrays(where, arrays)
    matrices: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and f"{name}.codes" in stored:
            matrices[name] = _take_matrix(stored, name, *shape)
    return {**matrices, **stored.remaining}


def _take_matrix(stored: StoredArrays, name: str, height: int, width: int) -> QuantizedTensor:
    def take(key: str, shape: tuple[int | None, ...], dtype: str) -> LazyTensor:
        return stored.take(f"{name}.{key}", shape, dtype)

    if f"{name}.zeros" not in stored or name == "embed.weight":  # which is never int4
        codes = take("codes", (height, width), "int8")
        scaled = f"{name}.gains" in stored and not name.startswith("blocks.")
        gains = take("gains", (1, width), "float32") if scaled else None
        return QuantizedTensor(codes, take("scales", (height, 1), "float32"), gains=gains)
    codes = Nibbles(take("codes", (height, ceil_div(width, 2)), "uint8"), 1, width)
    scales = take("scales", (height, None), "float16")
    groups = stored.take_groups(f"{name}.groups", width, scales.shape[1])
    return QuantizedTensor(codes, scales, take("zeros", scales.shape, "uint8"), groups)


class _Pairs:
    """Neighbouring 4-bit codes in one byte, low bits first."""

    def __init__(self, codes: LazyTensor) -> None:
        self._codes = codes
        self.shape, self.dtype = (codes.shape[0], ceil_div(codes.shape[1], 2)), codes.dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        codes = self._codes[index[0], slice(None)]
        pairs = codes[:, 0::2].copy()
        pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
        return pairs[:, index[1]]
