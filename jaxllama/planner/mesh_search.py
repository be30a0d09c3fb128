"""Which meshes a model fits on, which of them is best, and what to do if there is none."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxllama.checkpoint.quantizer import planned_formats
from jaxllama.errors import SettingError
from jaxllama.model import PAGE_SIZE
from jaxllama.planner.memory import MemoryEstimate, Workload
from jaxllama.quantization import FORMATS
from jaxllama.utils.arithmetic import ceil_div

_MOST_SUGGESTED = 1024  # devices


class Hardware(NamedTuple):
    device_bytes: int  # that JAX may use on each device
    devices_per_host: int = 8


def choose_mesh(workload: Workload, n_devices: int, hardware: Hardware) -> dict[str, int]:
    """The best mesh over all the devices. If none holds the workload, the one that comes nearest:
    a smaller cache may still fit, which is for `check_fits` to say."""
    return ranked(workload, n_devices, hardware)[0].sizes


def check_fits(
    workload: Workload, sizes: Mapping[str, int], cache_tokens: int | None, hardware: Hardware
) -> None:
    """`require_fit` for a cache of this size over all replicas, or else of one page."""
    each = ceil_div(cache_tokens or 1, sizes["data"])
    cache = dataclasses.replace(workload, max_seq_len=each, rows=sizes["data"], whole_rows=True)
    require_fit(cache, sizes, hardware)


def default_cache_tokens(estimate: MemoryEstimate, free_bytes: int) -> int:
    """Over all replicas: what the models' rows need, but at most half of the free memory."""
    room = free_bytes // 2 // estimate.token_bytes
    # The size is part of each compiled program, so it must not follow small changes in memory.
    coarse = 1 << max(0, room.bit_length() - 3)
    in_replica = min(estimate.cache_tokens, max(PAGE_SIZE, room // coarse * coarse))
    return in_replica * estimate.sizes["data"]


def ranked(workload: Workload, n_devices: int, hardware: Hardware) -> list[MemoryEstimate]:
    """Every mesh over all the devices, best first. Those that do not fit come last."""
    device_bytes, in_host = hardware.device_bytes, min(n_devices, hardware.devices_per_host)

    def drawbacks(estimate: MemoryEstimate) -> tuple[int, ...]:
        stage, tensor = estimate.sizes["stage"], estimate.sizes["tensor"]
        return (
            max(0, estimate.total_bytes - device_bytes),
            # Two all-reduces in every block are too many for the network between hosts.
            in_host % tensor > 0,
            # Only this axis makes a row faster. Across hosts, the less of it the better.
            tensor if in_host % tensor else -tensor,
            # By default the cache gets half of the free memory.
            estimate.total_bytes + estimate.cache_bytes > device_bytes,
            # Replicas never wait for each other, and stages do.
            stage,
        )

    return sorted(map(workload.on, _meshes(n_devices, workload.most_stages)), key=drawbacks)


def require_fit(workload: Workload, sizes: Mapping[str, int], hardware: Hardware) -> None:
    """Refuses a model that cannot fit, and names what would."""
    estimate, device_bytes = workload.on(sizes), hardware.device_bytes
    if estimate.total_bytes <= device_bytes:
        return
    remedies = "; or ".join(_remedies(workload, estimate, hardware))
    subject = "The model with its draft" if workload.draft else "The model"
    raise SettingError(
        f"{subject} does not fit the mesh {format_mesh(sizes)}: each device needs "
        f"{format_bytes(estimate.total_bytes)} ({format_bytes(estimate.weight_bytes)} of weights, "
        f"{format_bytes(estimate.cache_bytes)} of cache) and has {format_bytes(device_bytes)}. "
        + (f"It would fit with {remedies}." if remedies else "Use devices with more memory.")
    )


def format_mesh(sizes: Mapping[str, int]) -> str:
    """As `mesh` takes it."""
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "tensor=1"


def format_bytes(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (0, "kB")) if size >= pair[0])
    return f"{size / (unit or 1e3):.1f} {name}"


def _meshes(n_devices: int, n_layers: int) -> Iterator[dict[str, int]]:
    divisors = [n for n in range(1, n_devices + 1) if n_devices % n == 0]
    for stage in divisors:
        for tensor in divisors:
            if stage <= n_layers and n_devices % (stage * tensor) == 0:
                yield {"data": n_devices // (stage * tensor), "stage": stage, "tensor": tensor}


def _quantized(workload: Workload, quantize: str) -> Workload:
    draft = workload.draft
    if draft and not draft.formats:
        draft = draft._replace(formats=planned_formats(draft.config, quantize))
    formats = planned_formats(workload.config, quantize)
    return dataclasses.replace(workload, formats=formats, draft=draft)


def _remedies(workload: Workload, estimate: MemoryEstimate, hardware: Hardware) -> Iterator[str]:
    """Changes of which each is enough alone."""
    sizes, n_devices = estimate.sizes, math.prod(estimate.sizes.values())
    device_bytes = hardware.device_bytes
    if tokens := estimate.most_tokens(device_bytes) * sizes["data"]:
        row = workload.row_tokens if workload.row_tokens < workload.max_seq_len else "max_seq_len"
        yield f"a cache of at most {tokens} tokens (cache_tokens, or max_batch_size x {row})"

    lighter = {f"quantize={name}": _quantized(workload, name) for name in FORMATS}
    if workload.draft:
        lighter["draft=lookup"] = dataclasses.replace(workload, draft=None)
    if not workload.int8_cache:
        lighter["cache_dtype=int8"] = dataclasses.replace(workload, int8_cache=True)
    if workload.dtype.itemsize > 2:
        half = dataclasses.replace(workload, dtype=jnp.dtype("bfloat16"))
        lighter = {"dtype=bfloat16": half} | lighter
    yield from (name for name, w in lighter.items() if w.on(sizes).total_bytes <= device_bytes)

    powers = (2**n for n in range(n_devices.bit_length(), _MOST_SUGGESTED.bit_length()))
    weight_bytes = workload.on(dict.fromkeys(sizes, 1)).weight_bytes
    for count in (n for n in (n_devices, *powers) if weight_bytes <= n * device_bytes):
        best = ranked(workload, count, hardware)[0]
        if best.total_bytes <= device_bytes:
            more = f"{count} devices and " if count > n_devices else ""
            yield f"{more}mesh={format_mesh(best.sizes)}"
            return
