"""Shards an adapter onto a model's mesh, and gathers back the one that a model carries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllama.checkpoint import placement
from jaxllama.checkpoint.placement import to_host, unshard
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.lora.adapter import Adapter, LowRank, matrices, param_specs, sample_index
from jaxllama.lora.overrides import overrides_to_save
from jaxllama.model import Transformer
from jaxllama.model.lora import Adaptable, LoraWeights
from jaxllama.model.module import ParamScope
from jaxllama.model.own_modules import copy_of
from jaxllama.ops.quantized import Quantized

_FLOAT = np.dtype(np.float32)
RANK = "rank"


def attach(model: Transformer, adapter: Adapter | None) -> None:
    """Replaces the model's adapter. If this raises, the model is as it was."""
    if hosts.count() > 1:
        hosts.agree(adapter=adapter and adapter.digest())
    if adapter is None:
        model.set_lora_weights({}, None)
        return
    if adapter.base_sample is not None:
        adapter.check_base(embedding_sample(model))
    placed, axes, stored = {}, matrices(model.config), _stored_modules(model)
    modules = model.adaptable()
    changed = {*adapter.loras, *(name.rpartition(".")[0] for name in adapter.saved)}
    if lost := sorted(changed.difference(*(stored.get(path, []) for path in modules))):
        raise SettingError(
            f"The adapter changes {lost[0]}, which an edit of the model has moved or removed. "
            "Undo that edit, or choose targets without that module."
        )
    for path, module in modules.items():
        names = stored.get(path, [])
        loras = [adapter.loras.get(name) for name in names]
        parts = _place_loras(module, axes[next(filter(None, names))], loras) if any(loras) else {}
        for leaf in ("weight", "bias"):
            if any(f"{name}.{leaf}" in adapter.saved for name in names):
                parts[leaf] = _place_saved(module, leaf, names, adapter)
        if parts:
            ranks = tuple(lora.rank if lora else 0 for lora in loras)
            placed[path] = LoraWeights(ParamScope(model.config, model.backend, parts), ranks)
    rate = jax.device_put(np.float32(adapter.dropout), sharding.placed(model.backend.mesh))
    model.set_lora_weights(placed, rate)


def gather_adapter(model: Transformer) -> Adapter | None:
    """The model's adapter with its present values."""
    if model.dropout_rate is None:
        return None
    loras: dict[str, LowRank] = {}
    saved: dict[str, np.ndarray] = {}
    stored = _stored_modules(model)
    for path, own in model.lora_weights().items():
        if (names := stored.get(path)) is None:
            raise SettingError(
                f"An edit of the model has moved a part of its adapter to {path}, for which an "
                "adapter has no name. Undo that edit first."
            )
        if own.a is not None:
            a, b, scales = (_gather(own, part) for part in (own.a, own.b, own.scale))
            for i, (name, rank) in enumerate(zip(names, own.ranks, strict=False)):
                if rank:
                    loras[name] = LowRank(a[i][..., :rank, :], b[i][..., :rank], scales[i].item())
        for leaf in ("weight", "bias"):
            if (variable := getattr(own, leaf)) is not None:
                tensors = zip(names, _gather(own, variable), variable.replaces, strict=False)
                saved |= {f"{name}.{leaf}": tensor for name, tensor, real in tensors if real}
    dropout = float(to_host(model.dropout_rate[...]))
    tokenizer, sampling = overrides_to_save(model.loaded_tokens)
    return Adapter(
        loras,
        saved,
        dropout,
        embedding_sample(model),
        tokenizer=tokenizer,
        generation_config=sampling,
    )


def factor_parameters(model: Transformer) -> dict[str, sharding.Parameter]:
    """Each LoRA's `a` and `b` by their paths, with names such as "blocks.7.mlp.up.a" as `stored`.

    Where the stages differ in rank, `sizes` has the largest.
    """
    found, stored = {}, _stored_modules(model)
    for path, own in model.lora_weights().items():
        for leaf in "ab" if own.a is not None else "":
            stages = zip(stored[path], own.ranks, strict=True)
            names = tuple(f"{name}.{leaf}" if rank else None for name, rank in stages)
            layout = _layout_of(own, getattr(own, leaf))
            found[f"{path}.{leaf}"] = dataclasses.replace(layout, stored=names)
    return found


def check_padding(model: Transformer) -> None:
    """Refuses an adapter whose padding an edit has filled."""
    for path, own in model.lora_weights().items():
        for leaf in ("a", "b", "weight", "bias"):
            if (variable := getattr(own, leaf)) is not None:
                unshard(f"{path}.lora.{leaf}", _layout_of(own, variable), to_host(variable[...]))


def embedding_sample(model: Transformer) -> np.ndarray:
    """The values of the base's embedding by which an adapter recognises it."""
    rows, columns = sample_index(model.config)
    embed = copy_of(model.embed)
    embed.lora = None
    return to_host(embed(rows))[:, columns]


def _stored_modules(model: Transformer) -> dict[str, list[str]]:
    """For each path in the model, the module that each stage holds there, or "" for zeros."""
    untied = dataclasses.replace(model.config, tied=False)
    return {
        name.rpartition(".")[0]: [(own or "").rpartition(".")[0] for own in parameter.stored]
        for name, parameter in sharding.parameters(untied, model.backend.mesh).items()
    }


def _place_loras(
    module: Adaptable, axes: tuple[str, ...], loras: list[LowRank | None]
) -> dict[str, nnx.Variable]:
    config, shards = module.config, module.backend.mesh.shape["tensor"]
    *stack, outputs, inputs = sharding.on_shards(axes, config, shards)
    a_axes, b_axes = (*stack, RANK, inputs), (*stack, outputs, RANK)
    sizes = config.axis_sizes() | {RANK: max(lora.rank for lora in loras if lora)}
    a, b = (np.zeros((len(loras), *(sizes[x] for x in own)), _FLOAT) for own in (a_axes, b_axes))
    scales = np.zeros((len(loras), 1), _FLOAT)
    for i, lora in enumerate(loras):
        if lora:
            a[i, ..., : lora.rank, :], b[i, ..., : lora.rank] = lora.a, lora.b
            scales[i] = lora.scale

    def place(kind: type[nnx.Variable], tensors: np.ndarray, *axes: str) -> nnx.Variable:
        placed = _shard(module, axes, list(tensors), _FLOAT)
        return kind(placed, axes=axes, staged=len(loras) > 1)

    return {
        "a": place(nnx.LoRAParam, a, *a_axes),
        "b": place(nnx.LoRAParam, b, *b_axes),
        "scale": place(nnx.Variable, scales, RANK),
    }


def _place_saved(module: Adaptable, leaf: str, names: list[str], adapter: Adapter) -> nnx.Variable:
    base, keys = getattr(module, leaf), [f"{name}.{leaf}" for name in names]
    replaces = tuple(key in adapter.saved for key in keys)
    key = keys[replaces.index(True)]
    if any(name and not real for name, real in zip(names, replaces, strict=True)):
        if isinstance(base.get_value(), Quantized):
            raise CheckpointError(
                f"{adapter.name} replaces {key} but leaves other layers quantised, so stages "
                "cannot share a program. Use a mesh without 'stage'."
            )
        kept = _gather(module, base)
    else:
        kept = [np.zeros(adapter.saved[key].shape, np.int8)] * len(keys)
    tensors = [adapter.saved.get(key, own) for key, own in zip(keys, kept, strict=True)]
    dtype = _FLOAT if param_specs(module.config)[key].role.is_float32 else module.backend.dtype
    placed = _shard(module, base.axes, tensors, dtype)
    if dtype == np.float16 and jnp.isinf(placed).any():
        raise CheckpointError(
            f"{adapter.name} has values too large for float16 in {key}. Use bfloat16 or float32."
        )
    return nnx.Variable(placed, axes=base.axes, staged=base.staged, replaces=replaces)


def _shard(
    module: Adaptable, axes: tuple[str, ...], tensors: list[np.ndarray], dtype: np.dtype
) -> jax.Array:
    """Puts one tensor for each stage on the mesh."""
    layout = _layout(module, axes, tensors[0].shape, len(tensors))
    return placement.place_arrays(layout, tensors, dtype, module.backend.mesh)


def _gather(module: Adaptable | LoraWeights, variable: nnx.Variable) -> list[np.ndarray]:
    """The inverse of `_shard`."""
    return placement.collect_arrays(_layout_of(module, variable), variable[...])


def _layout_of(module: Adaptable | LoraWeights, variable: nnx.Variable) -> sharding.Parameter:
    stages = module.backend.mesh.shape["stage"] if variable.staged else 1
    rows, *others = variable[...].shape
    return _layout(module, variable.axes, (rows // stages, *others), stages)


def _layout(
    module: Adaptable | LoraWeights, axes: tuple[str, ...], shape: tuple[int, ...], stages: int
) -> sharding.Parameter:
    """Padded and split as the base is. Only the LoRA's rank is taken from `shape`."""
    shards, sizes = module.backend.mesh.shape["tensor"], module.config.axis_sizes()
    splits = sharding.parameter_splits(module.config, shards)
    if RANK in axes:
        sizes[RANK] = shape[axes.index(RANK)]
        splits[RANK] = sharding.plain_split(RANK, sizes[RANK], shards)
    return sharding.Parameter(
        axes=axes,
        sizes=tuple(sizes[axis] for axis in axes),
        splits=tuple(splits[axis] for axis in axes),
        stored=(None,) * stages,
    )
