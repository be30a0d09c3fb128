"""The options with which XLA compiles the model's programs."""

import os
from typing import Any

from jax.sharding import Mesh

_LEVEL = "xla_backend_optimization_level"


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    """For `jax.jit`. A level that the user has set in `$XLA_FLAGS` stands.

    On a CPU, LLVM's default -O3 takes up to twice as long as -O2, and its loops are no faster.
    """
    is_ours = mesh.devices.flat[0].platform == "cpu" and _LEVEL not in os.getenv("XLA_FLAGS", "")
    return {_LEVEL: 2} if is_ours else {}


def gradient_compiler_options(mesh: Mesh) -> dict[str, Any]:
    """For `jax.jit`, so that `jax.checkpoint` and `optimization_barrier` save memory.

    XLA's CPU back end drops barriers early, and then merges what is recomputed with the original.
    Its default order of work suits many threads, and keeps more buffers at once.
    For a GPU, it would fill the zeroed buffers of every block's experts in one kernel at the start.
    """
    if mesh.devices.flat[0].platform != "cpu":
        return {"xla_disable_hlo_passes": "copy_fusion"}
    return compiler_options(mesh) | {
        "xla_disable_hlo_passes": "cse_barrier_expander",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
