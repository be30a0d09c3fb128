"""Lowers the pass of training from a config alone, for devices that need not be there."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from jaxllama.checkpoint.random_weights import describe
from jaxllama.distributed import sharding
from jaxllama.model import Transformer
from jaxllama.model.lora import LoraWeights
from jaxllama.model.module import ParamScope
from jaxllama.ops import Backend
from jaxllama.planner.training_memory import Training, TrainingEstimate, factor_axes, module_of
from jaxllama.training.trainer import lower_gradient


def lower_pass(
    training: Training, estimate: TrainingEstimate, backend: Backend
) -> tuple[jax.stages.Lowered, int]:
    """The gradient's program, and the bytes on each device that lie beside its arguments."""
    config, method = training.model.config, "lora" if training.ranks else "full"
    model = Transformer(config, backend, describe(config, backend, training.model.formats))
    if training.ranks:
        describe_adapter(model, training.ranks)
    shape = estimate.rows, training.width
    lowered = lower_gradient(model, method, *shape, estimate.checkpointing, training.pairs)
    return lowered, estimate.moment_bytes + estimate.trained_bytes


def describe_adapter(model: Transformer, ranks: Mapping[str, int]) -> None:
    """Gives the model an adapter that has shapes in place of arrays."""
    mesh, loras = model.backend.mesh, {}

    def part(kind: type[nnx.Variable], staged: bool, axes: Mapping[str, int]) -> nnx.Variable:
        spec = sharding.spec(*axes, staged=staged)
        shape = sharding.global_shape(tuple(axes.values()), spec, mesh)
        described = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        return kind(described, axes=tuple(axes), staged=staged)

    untied = dataclasses.replace(model.config, tied=False)
    for name, own in sharding.parameters(untied, mesh).items():
        by_stage = tuple(ranks.get(module_of(stored or ""), 0) for stored in own.stored)
        if any(by_stage):
            a, b = (part(nnx.LoRAParam, own.staged, x) for x in factor_axes(own, max(by_stage)))
            parts = {"a": a, "b": b, "scale": part(nnx.Variable, own.staged, {"rank": 1})}
            scope = ParamScope(model.config, model.backend, parts)
            loras[module_of(name)] = LoraWeights(scope, by_stage)
    model.set_lora_weights(loras, None)
