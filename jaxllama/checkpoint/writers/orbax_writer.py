"""Writes the converted folder's weights: one Orbax checkpoint per group of tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from jaxllama.checkpoint import Checkpoint, LazyTensor
from jaxllama.checkpoint.lazy import bits, row_blocks
from jaxllama.checkpoint.readers import converted, packed
from jaxllama.checkpoint.writers.orbax_quirks import save_arrays
from jaxllama.checkpoint.writers.sizes import in_groups, n_bytes

# Orbax holds all of a tree in memory while it saves, so the group's size bounds the memory used.
GROUP_BYTES = 2**28


def write_weights(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> None:
    for i, group in enumerate(in_groups(packed.flatten(checkpoint.tensors), GROUP_BYTES)):
        # Uncompressed, each tensor is one file of its plain bytes, which the reader can map.
        save_arrays(folder / converted.WEIGHTS / f"{i:04}", _read(group), compress=False)
        advance(n_bytes(*group.values()))


def _read(group: Mapping[str, LazyTensor]) -> dict[str, np.ndarray]:
    arrays = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in group.items()}
    for name, tensor in group.items():
        for index in row_blocks(tensor):
            bits(arrays[name])[index] = bits(tensor[index])
    return arrays
