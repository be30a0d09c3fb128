"""Loads the CPU's C++ kernels, whose source is in `kernels/`, and calls them through `jax.ffi`."""

import functools
import importlib
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxllama.errors import SettingError
from jaxllama.ops.common import read_system_file


@functools.cache
def _module() -> Any:
    """None if the kernels were not built."""
    try:
        kernels = importlib.import_module("jaxllama.ops.cpu._kernels")
    except ImportError:
        return None
    kernels.set_threads(thread_count())
    for name, handler in kernels.handlers().items():
        jax.ffi.register_ffi_target(f"jaxllama_{name}", handler, platform="cpu")
    return kernels


@functools.cache
def variants() -> tuple[str, ...]:
    """The kernels that this processor can run, best first. Empty if they were not built."""
    if _module() is None:
        warnings.warn(
            "jaxllama's CPU kernels were not built, so it runs several times slower. "
            "Install a C++ compiler, then install jaxllama again.",
            stacklevel=1,
        )
        return ()
    return _module().variants()


def choose_variant() -> str | None:
    """The best variant, or the one that `$JAXLLAMA_CPU_KERNELS` names."""
    wanted = os.environ.get("JAXLLAMA_CPU_KERNELS")
    if wanted == "none":
        return None
    if wanted and wanted not in variants():
        choices = ", ".join([*variants(), "none"])
        raise SettingError(f"JAXLLAMA_CPU_KERNELS={wanted} cannot run here. Use one of {choices}.")
    return wanted or next(iter(variants()), None)


def int4_search() -> Callable[..., None] | None:
    """Runs on the host, outside XLA, on the contiguous arrays that `Int4Search` in kernels.h lists.

    A GPU's host may well lack the kernels, so it gets None and no warning.
    """
    if not (variant := _module() and choose_variant()):
        return None

    def search(values: np.ndarray, *others: np.ndarray) -> None:
        arrays = (x.view(np.uint8) for x in (values, *others))
        _module().search_int4(variant, values.dtype.name, *arrays)

    return search


def thread_count() -> int:
    """`$JAXLLAMA_NUM_THREADS`, or one for each physical core that this process may use."""
    if wanted := os.environ.get("JAXLLAMA_NUM_THREADS"):
        if not wanted.isdecimal() or not 1 <= int(wanted) <= 1024:
            raise SettingError(f"JAXLLAMA_NUM_THREADS must be from 1 to 1024, got {wanted!r}.")
        return int(wanted)
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {
        read_system_file(f"/sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list") or i
        for i in os.sched_getaffinity(0)
    }
    # Spinning threads beyond a container's quota would use it up and be throttled.
    quota, _, period = read_system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(len(cores), math.ceil(int(quota) / int(period))) if quota.isdigit() else len(cores)


def kernel(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    return jax.ffi.ffi_call(
        f"jaxllama_{name}", results, vmap_method="sequential", input_output_aliases=aliases
    )


def like(x: jax.Array) -> jax.ShapeDtypeStruct:
    """For a kernel's result."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
