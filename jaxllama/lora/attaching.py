"""Shards an adapter onto a model's mesh, and gathers back the one that a model carries."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllama.checkpoint import placement
from jaxllama.checkpoint.placement import to_host, unshard
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import CheckpointError
from jaxllama.lora.adapter import Adapter, LowRank, matrices, param_specs, sample_index
from jaxllama.lora.overrides import overrides_to_save
from jaxllama.model import Transformer
from jaxllama.model.lora import Adaptable, LoraWeights
from jaxllama.model.module import ParamScope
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
    placed, axes = {}, matrices(model.config)
    for path, module in model.adaptable().items():
        names = _stored_modules(model, path)
        loras = [adapter.loras.get(name) for name in names]
        parts = _place_loras(module, axes[path], loras) if any(loras) else {}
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
    for path, own in model.lora_weights().items():
        names = _stored_modules(model, path)
        if own.a is not None:
            a, b, scales = (_gather(own, part) for part in (own.a, own.b, own.scale))
            for i, (name, rank) in enumerate(zip(names, own.ranks, strict=False)):
                if rank:
                    loras[name] = LowRank(a[i][:rank], b[i][:, :rank], float(scales[i][0]))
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


def check_padding(model: Transformer) -> None:
    """Refuses an adapter whose padding an edit has filled."""
    for path, own in model.lora_weights().items():
        for leaf in ("a", "b", "weight", "bias"):
            if (variable := getattr(own, leaf)) is not None:
                unshard(f"{path}.lora.{leaf}", _layout_of(own, variable), to_host(variable[...]))


def embedding_sample(model: Transformer) -> np.ndarray:
    """The values of the base's embedding by which an adapter recognises it."""
    rows, columns = sample_index(model.config)
    embed = jax.tree.map(lambda leaf: leaf, model.embed)
    embed.lora = None
    return to_host(embed(rows))[:, columns]


def _stored_modules(model: Transformer, path: str) -> list[str]:
    """The module that each stage holds at this path. A short stage has "" in its last block."""
    if not path.startswith("blocks."):
        return [path]
    _, j, rest = path.split(".", 2)
    stages = sharding.stage_layers(model.config.n_layers, model.backend.mesh.shape["stage"])
    return [f"blocks.{s[int(j)]}.{rest}" if int(j) < len(s) else "" for s in stages]


def _place_loras(
    module: Adaptable, axes: tuple[str, str], loras: list[LowRank | None]
) -> dict[str, nnx.Variable]:
    sizes, rank = module.config.axis_sizes(), max(lora.rank for lora in loras if lora)
    a = np.zeros((len(loras), rank, sizes[axes[1]]), _FLOAT)
    b = np.zeros((len(loras), sizes[axes[0]], rank), _FLOAT)
    scales = np.zeros((len(loras), 1), _FLOAT)
    for i, lora in enumerate(loras):
        if lora:
            a[i, : lora.rank], b[i, :, : lora.rank], scales[i] = lora.a, lora.b, lora.scale

    def place(kind: type[nnx.Variable], tensors: np.ndarray, *axes: str) -> nnx.Variable:
        placed = _shard(module, axes, list(tensors), _FLOAT)
        return kind(placed, axes=axes, staged=len(loras) > 1)

    return {
        "a": place(nnx.LoRAParam, a, RANK, axes[1]),
        "b": place(nnx.LoRAParam, b, axes[0], RANK),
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
