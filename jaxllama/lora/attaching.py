"""Shards an adapter onto a model's mesh, and gathers back the one that a model carries."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxllama.checkpoint import placement
from jaxllama.checkpoint.placement import to_host, unshard
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import CheckpointError
from jaxllama.lora.adapter import Adapter, LowRank, matrices, param_specs, sketch_index
from jaxllama.lora.overrides import overrides_to_save
from jaxllama.model import Transformer
from jaxllama.model.lora import Adaptable, Patch
from jaxllama.model.module import Scope
from jaxllama.ops.quantized import Quantized

_FLOAT = np.dtype(np.float32)

RANK = "rank"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an adapter's tensor lies on the mesh: padded and split as the base's is."""

    config: ModelConfig
    mesh: Mesh
    axes: tuple[str, ...]
    staged: bool

    def spread(self, tensors: Sequence[np.ndarray], dtype: np.dtype) -> jax.Array:
        """From one tensor for each stage, all of one shape."""
        return placement.place_arrays(self._parameter(tensors[0].shape), tensors, dtype, self.mesh)

    def collect(self, array: jax.Array) -> list[np.ndarray]:
        """The inverse of `spread`."""
        return placement.collect_arrays(self._parameter_of(array), array)

    def check_even(self, name: str, array: jax.Array) -> None:
        """Refuses an array that `collect` would not tell all of."""
        unshard(name, self._parameter_of(array), placement.to_host(array))

    def _parameter_of(self, array: jax.Array) -> sharding.Parameter:
        return self._parameter((len(array) // self._stages, *array.shape[1:]))

    @property
    def _stages(self) -> int:
        return self.mesh.shape["stage"] if self.staged else 1

    def _parameter(self, shape: tuple[int, ...]) -> sharding.Parameter:
        """Only the rank is taken from `shape`, so it may be padded or not."""
        shards, sizes = self.mesh.shape["tensor"], self.config.axis_sizes()
        splits = sharding.parameter_splits(self.config, shards)
        if RANK in self.axes:
            sizes[RANK] = rank = shape[self.axes.index(RANK)]
            splits[RANK] = sharding.plain_split(RANK, rank, shards)
        return sharding.Parameter(
            axes=self.axes,
            sizes=tuple(sizes[axis] for axis in self.axes),
            splits=tuple(splits[axis] for axis in self.axes),
            stored=(None,) * self._stages,
        )


def attach(model: Transformer, adapter: Adapter | None) -> None:
    """Replaces the model's adapter. If this raises, the model is as it was."""
    if hosts.count() > 1:
        hosts.agree(adapter=adapter and adapter.digest())
    if adapter is None:
        model.set_patches({}, None)
        return
    if adapter.sketch is not None:
        adapter.check_base(sketch(model))
    patches, axes = {}, matrices(model.config)
    for path, module in model.adaptable().items():
        names = _stored_modules(model, path)
        loras = [adapter.loras.get(name) for name in names]
        parts = _place_loras(module, axes[path], loras) if any(loras) else {}
        for leaf in ("weight", "bias"):
            if any(f"{name}.{leaf}" in adapter.saved for name in names):
                parts[leaf] = _place_saved(module, leaf, names, adapter)
        if parts:
            ranks = tuple(lora.rank if lora else 0 for lora in loras)
            patches[path] = Patch(Scope(model.config, model.backend, parts), ranks)
    rate = jax.device_put(np.float32(adapter.dropout), sharding.placed(model.backend.mesh))
    model.set_patches(patches, rate)


def carried(model: Transformer) -> Adapter | None:
    """The model's adapter with its present values."""
    if model.dropout_rate is None:
        return None
    loras: dict[str, LowRank] = {}
    saved: dict[str, np.ndarray] = {}
    for path, patch in model.patches().items():
        names = _stored_modules(model, path)
        if patch.a is not None:
            a, b, scales = (_collect(patch, part) for part in (patch.a, patch.b, patch.scale))
            for i, (name, rank) in enumerate(zip(names, patch.ranks, strict=False)):
                if rank:
                    loras[name] = LowRank(a[i][:rank], b[i][:, :rank], float(scales[i][0]))
        for leaf in ("weight", "bias"):
            if (variable := getattr(patch, leaf)) is not None:
                tensors = zip(names, _collect(patch, variable), variable.replaces, strict=False)
                saved |= {f"{name}.{leaf}": tensor for name, tensor, real in tensors if real}
    dropout = float(to_host(model.dropout_rate[...]))
    tokenizer, sampling = overrides_to_save(model.loaded_tokens)
    return Adapter(
        loras, saved, dropout, sketch(model), tokenizer=tokenizer, generation_config=sampling
    )


def check_even(model: Transformer) -> None:
    """Refuses an adapter whose padding an edit has filled."""
    for path, patch in model.patches().items():
        for leaf in ("a", "b", "weight", "bias"):
            if (variable := getattr(patch, leaf)) is not None:
                _layout(patch, variable).check_even(f"{path}.patch.{leaf}", variable[...])


def sketch(model: Transformer) -> np.ndarray:
    rows, columns = sketch_index(model.config)
    embed = jax.tree.map(lambda leaf: leaf, model.embed)
    embed.patch = None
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
        layout = Layout(module.config, module.backend.mesh, axes, len(loras) > 1)
        return kind(layout.spread(list(tensors), _FLOAT), axes=axes, staged=layout.staged)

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
        kept = _collect(module, base)
    else:
        kept = [np.zeros(adapter.saved[key].shape, np.int8)] * len(keys)
    tensors = [adapter.saved.get(key, own) for key, own in zip(keys, kept, strict=True)]
    dtype = _FLOAT if param_specs(module.config)[key].role.is_float32 else module.backend.dtype
    placed = _layout(module, base).spread(tensors, dtype)
    if dtype == np.float16 and jnp.isinf(placed).any():
        raise CheckpointError(
            f"{adapter.name} has values too large for float16 in {key}. Use bfloat16 or float32."
        )
    return nnx.Variable(placed, axes=base.axes, staged=base.staged, replaces=replaces)


def _layout(module: Adaptable | Patch, variable: nnx.Variable) -> Layout:
    return Layout(module.config, module.backend.mesh, variable.axes, variable.staged)


def _collect(module: Adaptable | Patch, variable: nnx.Variable) -> list[np.ndarray]:
    return _layout(module, variable).collect(variable[...])
