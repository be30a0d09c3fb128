"""Counts bytes: to share tensors out among files, and to show progress."""

import math
from collections.abc import Mapping

from tqdm import tqdm

from jaxllama.checkpoint import LazyTensor


def n_bytes(*tensors: LazyTensor) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


def progress_bar(action: str, total: int) -> tqdm:
    # Cleared when it ends, so that an error is the only thing left on the terminal.
    return tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, mininterval=0.5)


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
