"""Picks the dtype and the kernels for a mesh."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllama import sharding
from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.ops import cpu, cudnn
from jaxllama.ops.backend import Backend

DTYPES = ("bfloat16", "float16", "float32")


def choose_backend(config: ModelConfig, mesh: Mesh, dtype: np.dtype | None) -> Backend:
    device = mesh.local_devices[0]
    capability = str(getattr(device, "compute_capability", ""))
    # NVIDIA's cards give a number such as "8.0", which is Ampere: the first with bfloat16.
    generation = float(capability) if capability.replace(".", "", 1).isdigit() else None
    if dtype is None:
        dtype = jnp.dtype("float16" if generation is not None and generation < 8 else "bfloat16")
    backend = Backend(mesh=mesh, dtype=dtype)
    if backend.on_cpu:
        return dataclasses.replace(backend, cpu_kernels=cpu.choose_variant())
    if generation is None or generation < 8 or not cudnn.supports(backend.dtype, config.head_dim):
        return backend
    splits = sharding.splits(config, mesh.shape["tensor"])
    heads, kv_heads = (splits[axis].width // config.head_dim for axis in ("heads", "kv_heads"))
    works = cudnn.agrees_with_twin(device, backend.dtype, heads, kv_heads, config.head_dim)
    return dataclasses.replace(backend, cudnn=works)


def parse_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        if (parsed := jnp.dtype(dtype)).name in DTYPES:
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise SettingError(f"dtype={dtype!r} is not supported. Use {', '.join(DTYPES)}.")
