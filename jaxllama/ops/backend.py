"""What the mesh's hardware is, and the settings that suit it."""

import dataclasses
import math
import os
from pathlib import Path

import numpy as np
from jax.sharding import Mesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """Static in every compiled program."""

    mesh: Mesh
    dtype: np.dtype  # of the weights, the cache and each matmul's input; all else is float32
    cpu_kernels: str | None = None  # the variant of the C++ kernels in use
    cudnn: bool = False
    # A promise that only reverse-mode gradients are taken, and none of the base's weights. The
    # CPU's kernels then serve the backward pass too.
    frozen_base: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    @property
    def replicas(self) -> int:
        return self.mesh.shape["data"]

    @property
    def prefill_widths(self) -> tuple[int, ...]:
        """The buckets for a chunk of a prompt. Longer prompts are cut into the largest."""
        return (32, 64, 256) if self.on_cpu else (128, 512, 2048)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The buckets for one replica's rows in a decode step."""
        return (1, 8) if self.on_cpu else (1, 8, 32)

    def steps_per_call(self, weight_bytes: int, rows: int) -> int:
        """Decode steps in one call: several where a step is short beside its dispatch."""
        return 1 if self.on_cpu and (rows > 1 or weight_bytes > 400e6) else 4

    @property
    def training_tokens(self) -> float:
        """How many tokens pass together in training. A CPU gains nothing from more, and the
        system clears the pages for their activations anew at every step."""
        return 256 if self.on_cpu else math.inf

    @property
    def extra_token_cost(self) -> float:
        """What one more token adds to a step, as a share of a step of one. A rough constant, not a
        measurement, so that every process makes the same choices with it."""
        return 0.2 if self.on_cpu else 0.03

    @property
    def cache_dtype(self) -> np.dtype:
        # To write one token to a 16-bit float array, XLA's CPU back end converts all of it.
        return np.dtype(np.uint16) if self.on_cpu and self.dtype.itemsize == 2 else self.dtype


def free_bytes(mesh: Mesh) -> int:
    """The memory left on the fullest of this process's devices."""
    devices = mesh.local_devices
    stats = [device.memory_stats() or {} for device in devices]
    if devices[0].platform == "cpu" or not all("bytes_limit" in s for s in stats):
        return _free_host_bytes() // len(devices)
    return min(s["bytes_limit"] - s["bytes_in_use"] for s in stats)


def _free_host_bytes() -> int:
    try:
        fields = Path("/proc/meminfo").read_text().split()
        return int(fields[fields.index("MemAvailable:") + 1]) * 1024
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
