"""The back end for CPUs. Its C++ is in `kernels/`."""

from jaxllama.ops.cpu.backend import CpuBackend
from jaxllama.ops.cpu.library import choose_variant, int4_search, kernel, thread_count, variants
from jaxllama.ops.cpu.reproducible import ReproducibleBackend

__all__ = [
    "CpuBackend",
    "ReproducibleBackend",
    "choose_variant",
    "int4_search",
    "kernel",
    "thread_count",
    "variants",
]
