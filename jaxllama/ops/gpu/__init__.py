"""The back end for GPUs."""

import dataclasses
import os

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.ops.gpu import cudnn, tuning
from jaxllama.ops.gpu.backend import GpuBackend
from jaxllama.ops.gpu.kernels import INT4_KERNELS, Kernel, untried
from jaxllama.ops.gpu.trials import Widths

__all__ = ["GpuBackend", "tuned_backend", "untried_backend", "usable_kernels"]

_VARIABLE = "JAXLLAMA_GPU_KERNELS"


def tuned_backend(config: ModelConfig, reference: GpuBackend, int4: bool) -> GpuBackend:
    """`reference`, which has no kernels, with those that prove right and faster."""
    kernels = usable_kernels(config, reference, int4)
    hosts.agree(**{_VARIABLE: bool(kernels)})
    chosen = tuning.choose(reference, kernels, Widths.of(config, reference))
    return dataclasses.replace(reference, kernels=chosen)


def untried_backend(config: ModelConfig, reference: GpuBackend) -> GpuBackend:
    """`reference` with the first candidate of each kernel."""
    kernels = usable_kernels(config, reference, int4=True)
    return dataclasses.replace(reference, kernels=untried(kernels, reference.dtype))


def usable_kernels(config: ModelConfig, reference: GpuBackend, int4: bool) -> list[Kernel]:
    setting = os.environ.get(_VARIABLE, "").strip().lower()
    if setting == "none":
        return []
    if setting:
        raise SettingError(f"{_VARIABLE}={setting} is not understood. Use none, or leave it unset.")
    unused = set() if int4 else set(INT4_KERNELS)
    if not cudnn.supports(reference.dtype, config.head_dim):
        unused.add(Kernel.CUDNN)
    if reference.int8_cache:
        unused.add(Kernel.CACHE_WRITE)
    return [kernel for kernel in Kernel if kernel not in unused]
