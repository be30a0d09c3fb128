"""All that differs by hardware, behind one class, `Backend`. No other package asks which it has."""

from jaxllama.ops.backend import Backend, Buckets, Rotation
from jaxllama.ops.choose import (
    DTYPES,
    check_reproducible,
    choose_backend,
    default_dtype,
    deviceless_gpu_backend,
    is_int8_cache,
    parse_dtype,
    runs_gpu_kernels,
)
from jaxllama.ops.cpu import int4_search
from jaxllama.ops.memory import free_bytes
from jaxllama.ops.paged_attention import LayerCache, Ragged

__all__ = [
    "DTYPES",
    "Backend",
    "Buckets",
    "LayerCache",
    "Ragged",
    "Rotation",
    "check_reproducible",
    "choose_backend",
    "default_dtype",
    "deviceless_gpu_backend",
    "free_bytes",
    "int4_search",
    "is_int8_cache",
    "parse_dtype",
    "runs_gpu_kernels",
]
