"""Measures how fast a device reads memory, which bounds how fast it can decode one row."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllama.ops import cpu

_BYTES = 2**30  # far beyond any processor's caches


def read_bandwidth(mesh: Mesh) -> float:
    """Bytes per second for one of this process's devices: the best of several passes."""
    device, passes = mesh.local_devices[0], 1
    if device.platform == "cpu":
        # NumPy asks for huge pages, as the weights have. XLA's own sum is bound by arithmetic.
        block = np.ones(_BYTES // 4 + 16, np.uint32)
        data = jax.device_put(block[-block.ctypes.data % 64 // 4 :][: _BYTES // 4], device)
    else:
        data, passes = jnp.ones(_BYTES // 4, jnp.uint32, device=device), 20
    fast = device.platform == "cpu" and cpu.variants()
    read = jax.jit(
        cpu.kernel("read_all", jax.ShapeDtypeStruct((), jnp.uint32)) if fast else jnp.sum
    )

    def seconds() -> float:
        began = time.perf_counter()
        jax.block_until_ready([read(data) for _ in range(passes)])
        return (time.perf_counter() - began) / passes

    return _BYTES / min(seconds() for _ in range(6))
