"""How much memory the devices have left, and host memory that they take weights from."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxllama.ops import cgroups


def devices_sharing_memory(mesh: Mesh) -> int:
    """How many of this process's devices lie in one memory."""
    return len(mesh.local_devices) if mesh.local_devices[0].platform == "cpu" else 1


def free_bytes(mesh: Mesh) -> int:
    """The memory left on the fullest of this process's devices."""
    devices = mesh.local_devices
    stats = [device.memory_stats() or {} for device in devices]
    if devices[0].platform == "cpu" or not all("bytes_limit" in s for s in stats):
        return min([_free_host_bytes(), *cgroups.bytes_under_limits()]) // len(devices)
    return min(s["bytes_limit"] - s["bytes_in_use"] for s in stats)


def _free_host_bytes() -> int:
    try:
        fields = Path("/proc/meminfo").read_text().split()
        return int(fields[fields.index("MemAvailable:") + 1]) * 1024
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Arena:
    """Aligned arrays, cut from blocks of at least `block_bytes`."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._left = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if size + 64 > len(self._left):
            self._left = np.zeros(max(size + 64, self._block_bytes), np.uint8)
        skip = -self._left.ctypes.data % 64
        taken, self._left = self._left[skip : skip + size], self._left[skip + size :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: Any) -> Any:
        out = self.zeros(array.shape, array.dtype)
        out[...] = array
        return out
