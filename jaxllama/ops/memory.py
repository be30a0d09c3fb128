"""Measures the devices' memory: how much is free, and how fast it can be read."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllama.distributed import gpu_memory
from jaxllama.ops import cpu, cuda_driver
from jaxllama.ops.common import read_system_file

_CUDA_BYTES = 2**30  # of a card, kept from JAX for compiled kernels, graphs and cuBLAS
_TEST_BYTES = 2**30  # that a test of bandwidth reads: far beyond any processor's caches
# A control group's mount, its files for the limit and the usage, and the prefix in its memory.stat.
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "", "memory.max", "memory.current", ""


def is_gpu(mesh: Mesh) -> bool:
    return mesh.local_devices[0].platform != "cpu"


def devices_sharing_memory(mesh: Mesh) -> int:
    """How many of this process's devices lie in one memory."""
    return len(mesh.local_devices) if mesh.local_devices[0].platform == "cpu" else 1


def free_bytes(mesh: Mesh) -> int:
    """The memory left on the fullest of this process's devices."""
    devices = mesh.local_devices
    if is_gpu(mesh):
        return min(map(free_gpu_bytes, devices))
    return min([_free_host_bytes(), *bytes_under_limits()]) // len(devices)


def free_gpu_bytes(device: Any) -> int:
    """What JAX can still allocate: within its limit, and beside what other processes hold."""
    if (device.memory_stats() or {}).get("pool_bytes") == 0:
        _reserve_pool(device)
    stats = device.memory_stats() or {}
    try:
        untaken = max(0, cuda_driver.free_bytes(device) - _CUDA_BYTES)
    except OSError:  # it is not NVIDIA's, and JAX's figures are all there is
        untaken = stats.get("bytes_limit") or _free_host_bytes()
    if "bytes_limit" not in stats:  # as with XLA_PYTHON_CLIENT_ALLOCATOR=platform
        return untaken
    limit = stats["bytes_limit"]
    pool = stats.get("pool_bytes", limit if gpu_memory.is_preallocated() else stats["bytes_in_use"])
    # XLA asks for a tenth less until it gets its pool. Growing into the rest would starve CUDA.
    most = pool if 9 * untaken < pool else pool + untaken
    return max(0, min(limit, most) - stats["bytes_in_use"])


def _reserve_pool(device: Any) -> None:
    """XLA reserves at its first allocation, and may leave nothing of a card that is shared."""
    with contextlib.ExitStack() as stack:
        if not gpu_memory.is_set_by_user():
            with contextlib.suppress(OSError):
                stack.enter_context(cuda_driver.holding(device, _CUDA_BYTES))
        jax.device_put(np.int32(0), device).block_until_ready()


def _free_host_bytes() -> int:
    if found := re.search(r"MemAvailable: *(\d+)", read_system_file("/proc/meminfo")):
        return int(found[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def bytes_under_limits(root: Path = Path("/")) -> Iterator[int]:
    """The room under each limit of a container or a batch job, which /proc/meminfo ignores."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        # A parent's limit binds too. In a container, the mount itself is often the only one there.
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
            if (limit := read_system_file(folder / limit_file)).isdigit():
                stats = dict(map(str.split, read_system_file(folder / "memory.stat").splitlines()))
                # The kernel takes the pages of cached files back on demand.
                keys = f"{prefix}active_file", f"{prefix}inactive_file"
                cached = sum(int(stats.get(key, 0)) for key in keys)
                used = max(0, int(read_system_file(folder / usage_file) or 0) - cached)
                yield max(0, int(limit) - used)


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
