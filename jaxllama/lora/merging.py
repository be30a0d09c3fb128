"""Adds an adapter into a checkpoint's tensors as they are read."""

import dataclasses

import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor, QuantizedTensor
from jaxllama.checkpoint.lazy import Index
from jaxllama.checkpoint.matching import tie_if_equal
from jaxllama.errors import SettingError
from jaxllama.lora.adapter import Adapter, LowRank, sketch_index

_TILE_ROWS = 64


def merge(base: Checkpoint, adapter: Adapter, dtype: np.dtype | None = None) -> Checkpoint:
    """Each changed tensor is rounded once: to `dtype`, or else to the type that the base has."""
    config, tensors = base.config, dict(base.tensors)
    changed = {*adapter.saved, *(f"{module}.weight" for module in adapter.loras)}
    if untie := config.tied and bool(changed & {"embed.weight", "unembed.weight"}):
        config = dataclasses.replace(config, tied=False)
        tensors["unembed.weight"] = tensors["embed.weight"]
    for name in changed:
        if isinstance(tensor := tensors[name], QuantizedTensor):
            raise SettingError(
                f"{base.folder} is quantised, so merging would round it twice. Merge into the "
                "16-bit model and add --quantize, or load this one with the adapter unmerged."
            )
        lora = adapter.loras.get(name.removesuffix(".weight"))
        if lora and name == "embed.weight":
            lora = LowRank(lora.b.T, lora.a.T, lora.scale)
        tensors[name] = _Merged(name, adapter.saved.get(name, tensor), lora, dtype or tensor.dtype)
    if not isinstance(embedding := base.tensors["embed.weight"], QuantizedTensor):
        rows, columns = sketch_index(config)
        adapter.check_base(np.concatenate([embedding[slice(i, i + 1), columns] for i in rows]))
    merged = dataclasses.replace(base, config=config, tensors=tensors)
    return tie_if_equal(merged, warn=False) if untie else merged


class _Merged:
    def __init__(
        self, name: str, tensor: LazyTensor, lora: LowRank | None, dtype: np.dtype
    ) -> None:
        self._name, self._tensor, self._lora = name, tensor, lora
        self.shape, self.dtype = tensor.shape, dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        block = self._tensor[index].astype(np.float32)
        if (lora := self._lora) and block.size:
            # BLAS rounds by the shape that it is given, and --verify reads other blocks than the
            # writer did. Fixed tiles give both the same bits.
            start, stop, _ = index[0].indices(self.shape[0])
            tops = range(start - start % _TILE_ROWS, stop, _TILE_ROWS)
            change = np.concatenate([lora.b[top : top + _TILE_ROWS] @ lora.a for top in tops])
            block += np.float32(lora.scale) * change[start - tops[0] : stop - tops[0], index[1]]
        with np.errstate(over="ignore"):
            rounded = block.astype(self.dtype)
        if self.dtype == np.float16 and np.isinf(rounded).any():
            raise SettingError(
                f"With the adapter, {self._name} is too large for float16. Pass --dtype=bfloat16."
            )
        return rounded
