"""Measures the devices' memory: how much is free, and how fast it can be read."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllama.ops import cpu

_TEST_BYTES = 2**30  # that a test of bandwidth reads: far beyond any processor's caches


def devices_sharing_memory(mesh: Mesh) -> int:
    """How many of this process's devices lie in one memory."""
    return len(mesh.local_devices) if mesh.local_devices[0].platform == "cpu" else 1


def free_bytes(mesh: Mesh) -> int:
    """The memory left on the fullest of this process's devices."""
    devices = mesh.local_devices
    stats = [device.memory_stats() or {} for device in devices]
    if devices[0].platform == "cpu" or not all("bytes_limit" in s for s in stats):
        return min([_free_host_bytes(), *bytes_under_limits()]) // len(devices)
    return min(s["bytes_limit"] - s["bytes_in_use"] for s in stats)


def _free_host_bytes() -> int:
    try:
        fields = Path("/proc/meminfo").read_text().split()
        return int(fields[fields.index("MemAvailable:") + 1]) * 1024
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class _Cgroup(NamedTuple):
    mount: str
    limit: str
    usage: str
    cached: tuple[str, ...]  # in memory.stat: files' pages, which the kernel takes back on demand


_CGROUP_V1 = _Cgroup(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _Cgroup(
    "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
)


def bytes_under_limits(root: Path = Path("/")) -> Iterator[int]:
    """The room under each limit of a container or a batch job, which /proc/meminfo ignores."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version, group = _CGROUP_V1 if controllers else _CGROUP_V2, Path(path.lstrip("/"))
        # A parent's limit binds too. In a container, the mount itself is often the only one there.
        for level in (group, *group.parents):
            folder = root / version.mount / level
            if (limit := _read(folder / version.limit).strip()).isdigit():
                yield max(0, int(limit) - _used(folder, version))


def _used(folder: Path, version: _Cgroup) -> int:
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    cached = sum(int(stats.get(key, 0)) for key in version.cached)
    return max(0, int(_read(folder / version.usage) or 0) - cached)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_bandwidth(mesh: Mesh) -> float:
    """Bytes per second for one of this process's devices: the best of several passes."""
    device, passes = mesh.local_devices[0], 1
    if device.platform == "cpu":
        # NumPy asks for huge pages, as the weights have. XLA's own sum is bound by arithmetic.
        block = np.ones(_TEST_BYTES // 4 + 16, np.uint32)
        data = jax.device_put(block[-block.ctypes.data % 64 // 4 :][: _TEST_BYTES // 4], device)
    else:
        data, passes = jnp.ones(_TEST_BYTES // 4, jnp.uint32, device=device), 20
    fast = device.platform == "cpu" and cpu.variants()
    read = jax.jit(
        cpu.kernel("read_all", jax.ShapeDtypeStruct((), jnp.uint32)) if fast else jnp.sum
    )

    def seconds() -> float:
        began = time.perf_counter()
        jax.block_until_ready([read(data) for _ in range(passes)])
        return (time.perf_counter() - began) / passes

    return _TEST_BYTES / min(seconds() for _ in range(6))
