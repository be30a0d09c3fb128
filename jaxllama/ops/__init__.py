"""All that differs by hardware, behind one class, `Backend`. No other package asks which it has.

This file picks the dtype and the back end for a mesh.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllama.config import ModelConfig, Role
from jaxllama.errors import SettingError
from jaxllama.ops.backend import Backend, Buckets, Rotation
from jaxllama.ops.batched_lora import LoraStack
from jaxllama.ops.common import compute_capability
from jaxllama.ops.compiler import compiler_options, gradient_compiler_options
from jaxllama.ops.cpu import choose_variant, int4_search
from jaxllama.ops.cpu.backend import CpuBackend
from jaxllama.ops.cpu.reproducible import ReproducibleBackend
from jaxllama.ops.experts import Routing
from jaxllama.ops.memory import free_bytes
from jaxllama.ops.paged_attention import LayerCache, Ragged

# What other packages take from the other files here.
__all__ = [
    "Backend",
    "Buckets",
    "LayerCache",
    "LoraStack",
    "Ragged",
    "Rotation",
    "Routing",
    "compiler_options",
    "free_bytes",
    "gradient_compiler_options",
    "int4_search",
]

DTYPES = ("bfloat16", "float16", "float32")
_AMPERE = 80  # the first generation with bfloat16, Triton and cuDNN's attention


def default_dtype(mesh: Mesh) -> np.dtype:
    is_older = 0 < compute_capability(mesh.local_devices[0]) < _AMPERE
    return jnp.dtype("float16" if is_older else "bfloat16")


def format_names(config: ModelConfig, formats: Mapping[str, Any]) -> set[str | None]:
    """Of a model's quantised matrices, given by name, and None if it has experts in floats.

    XLA serves a matrix that a quantiser left in floats, but for a stack it would need a loop.
    """
    stacks = {name for name, spec in config.param_specs().items() if spec.role is Role.EXPERTS}
    return {formats[name].name if name in formats else None for name in stacks.union(formats)}


def choose_backend(
    config: ModelConfig,
    mesh: Mesh,
    dtype: np.dtype,
    formats: Collection[str | None] = (),
    int8_cache: bool = False,
    reproducible: bool = False,
) -> Backend:
    """A GPU tunes the kernels for `formats`, which come from `format_names`."""
    settings: dict[str, Any] = {"mesh": mesh, "dtype": dtype, "int8_cache": int8_cache}
    if reproducible:
        return ReproducibleBackend(**settings, variant=reproducible_variant(mesh))
    if mesh.local_devices[0].platform == "cpu":
        variant = choose_variant()
        return CpuBackend(**settings, variant=variant) if variant else Backend(**settings)
    from jaxllama.ops import gpu  # Triton is slow to import

    reference = gpu.GpuBackend(**settings)
    if not runs_gpu_kernels(mesh):
        return reference
    return gpu.tuned_backend(config, reference, formats)


def runs_gpu_kernels(mesh: Mesh) -> bool:
    return compute_capability(mesh.local_devices[0]) >= _AMPERE


def reproducible_variant(mesh: Mesh) -> str:
    """The CPU kernels for `reproducible=True`, which it refuses where that cannot be promised."""
    if (platform := mesh.local_devices[0].platform) != "cpu":
        raise SettingError(
            f"reproducible=True is only for CPUs, and this mesh is on {platform.upper()}s, where "
            "a token's rounding may depend on its batch. Leave it out, or set JAX_PLATFORMS=cpu."
        )
    if not (variant := choose_variant()):
        raise SettingError(
            "reproducible=True needs the C++ kernels, because XLA's own sums round differently in "
            "each shape. Unset JAXLLAMA_CPU_KERNELS if it is none. Otherwise install a C++ "
            "compiler, then install jaxllama again."
        )
    return variant


def deviceless_gpu_backend(
    config: ModelConfig,
    mesh: Mesh,
    dtype: np.dtype,
    formats: Collection[str | None],
    int8_cache: bool,
) -> Backend:
    """For recent GPUs that can be compiled for but not run on, so that no kernel can be tried."""
    from jaxllama.ops import gpu

    reference = gpu.GpuBackend(mesh=mesh, dtype=dtype, int8_cache=int8_cache)
    return gpu.untried_backend(config, reference, formats)


def parse_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        if (parsed := jnp.dtype(dtype)).name in DTYPES:
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise SettingError(f"dtype={dtype!r} is not supported. Use {', '.join(DTYPES)}.")


def is_int8_cache(cache_dtype: DTypeLike | None, dtype: np.dtype) -> bool:
    """The only other cache is one in the model's own `dtype`."""
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if (parsed := jnp.dtype(dtype if cache_dtype is None else cache_dtype)) in (dtype, np.int8):
            return parsed == np.int8
    raise SettingError(
        f"cache_dtype={cache_dtype!r} is not supported. Use int8, or leave it out for a cache in "
        f"the model's {dtype.name}."
    )
