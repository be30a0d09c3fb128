"""Seeded random weights, made on their devices. They are the same model on every mesh."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.checkpoint.placement import dtype_of
from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding
from jaxllama.ops import Backend
from jaxllama.ops.quantized import GROUP, ZERO_STEPS
from jaxllama.quantization.regroup import Regrouping
from jaxllama.utils.arithmetic import round_up


def place_random(config: ModelConfig, backend: Backend, bits: Mapping[str, int]) -> dict[str, Any]:
    """`bits` names the tensors to make as int8 or int4."""
    return {name: make(seeds) for name, (make, seeds) in _makers(config, backend, bits).items()}


def describe(config: ModelConfig, backend: Backend, bits: Mapping[str, int]) -> dict[str, Any]:
    """The shapes, dtypes and shardings of the parameters. Nothing is allocated."""
    makers = _makers(config, backend, bits)
    return {name: make.eval_shape(seeds) for name, (make, seeds) in makers.items()}


def _makers(config: ModelConfig, backend: Backend, bits: Mapping[str, int]) -> dict[str, Any]:
    compiled: dict[Any, Callable[..., Any]] = {}
    makers = {}
    for name, parameter in sharding.parameters(config, backend.mesh).items():
        kind = (
            parameter.axes,
            parameter.staged,
            bits.get(name),
            float(name.endswith("norm.weight")),
        )
        if kind not in compiled:
            layout = parameter.repeated if name in bits else parameter
            local = functools.partial(_make_shard, layout, backend, config.dim**-0.5, *kind[2:])
            sharded = jax.shard_map(
                local,
                mesh=backend.mesh,
                in_specs=sharding.spec(),
                out_specs=parameter.spec,
                check_vma=False,
            )
            target = jax.sharding.NamedSharding(backend.mesh, parameter.spec)
            compiled[kind] = jax.jit(sharded, out_shardings=target)
        seeds = [zlib.crc32(stored.encode()) if stored else 0 for stored in parameter.stored]
        makers[name] = compiled[kind], np.array(seeds, np.uint32)
    return makers


def _make_shard(
    parameter: sharding.Parameter,
    backend: Backend,
    spread: float,
    bits: int | None,
    centre: float,
    seeds: jax.Array,
) -> Any:
    stage = sharding.shard_index("layers") if parameter.staged else 0
    shard = sharding.shard_index("heads") if parameter.is_split else 0
    parts = [parameter.part(i) for i in range(parameter.shards)]
    bounds = jnp.array([[(axis.start, axis.stop) for axis in part] for part in parts])[shard]
    offsets = [jnp.arange(size) for size in parameter.local_shape]
    gather = None
    if bits == 8:
        offsets[1] = jnp.arange(round_up(parameter.local_shape[1], GROUP))
    elif regrouping := bits and Regrouping.of(parameter, [np.arange(parameter.sizes[1]) // GROUP]):
        offsets[1] = jnp.asarray(regrouping.orders[0])[shard]
        gather = offsets[1][None] if regrouping.gathers else None

    # A hash of the stored indices is elementwise, so each device makes only its own slice.
    noise, real = seeds[stage], seeds[stage] > 0
    for (start, stop), offset in zip(bounds, jnp.ix_(*offsets), strict=True):
        noise = _mix(_mix(noise) + (start + offset).astype(jnp.uint32))
        real &= (offset >= 0) & (start + offset < stop)
    values = jnp.where(real, centre + (noise.astype(jnp.float32) / 2.0**31 - 1) * spread, 0)
    if bits is None:
        return values.astype(dtype_of(parameter, backend))

    most, (height, width) = 2 ** (bits - 1) - 1, values.shape
    codes = jnp.round(values / spread * most)
    if bits == 8:
        scales = jnp.full((height, 1), spread / most, jnp.float32)
        packed = backend.pack(codes.astype(jnp.int8), scales, None, None)
        gains = (
            jnp.ones((1, parameter.sizes[1]), jnp.float32) if "vocab" in parameter.axes else None
        )
        return dataclasses.replace(packed, gains=gains)
    scales = jnp.full((height, width // GROUP), spread / most, jnp.float16)
    zeros = jnp.full(scales.shape, 8 * ZERO_STEPS, jnp.uint8)
    return backend.pack((codes + 8).astype(jnp.uint8), scales, zeros, gather)


def _mix(bits: jax.Array) -> jax.Array:
    for odd in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    return bits ^ (bits >> 15)
