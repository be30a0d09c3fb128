"""Checks that a model is still the one that its config describes, whatever its weights' values."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.model.transformer import Transformer
from jaxllama.ops.quantized import Quantized


def base_weights(model: Transformer, advice: str) -> dict[str, Any]:
    """Each of the base's parameters by its path. Any other edit is refused, with the advice."""
    base, mesh = model.copy(), model.backend.mesh
    base.set_lora_weights({}, None)
    nodes, parameters = _nodes(base), sharding.parameters(model.config, mesh)
    variables = {path: node for path, node in nodes.items() if isinstance(node, nnx.Variable)}
    if missing := [name for name in parameters if name not in variables]:
        raise SettingError(f"The model has lost {missing[0]}. {advice}")
    values = {name: variables[name].get_value() for name in parameters}
    expected = _nodes(Transformer(model.config, model.backend, values))
    for path, node in nodes.items():
        if path not in expected or (path not in values and type(node) is not type(expected[path])):
            raise SettingError(
                f"{path or 'The model'} is a {type(node).__name__} that the config does not "
                f"describe. {advice}"
            )
        if getattr(node, "layers", None) != getattr(expected[path], "layers", None):
            raise SettingError(f"{path} has another layer's window or RoPE. {advice}")
        if getattr(node, "sparse", None) != getattr(expected[path], "sparse", None):
            raise SettingError(f"{path} is another kind of layer's. {advice}")
        if getattr(node, "config", model.config) != model.config:
            raise SettingError(f"{path} has another config than the model. {advice}")
    for name, parameter in parameters.items():
        shape = sharding.global_shape(parameter.local_shape, parameter.spec, mesh)
        if isinstance(value := values[name], Quantized):
            continue
        if value.shape != shape or value.dtype not in (jnp.float32, jnp.float16, jnp.bfloat16):
            raise SettingError(
                f"{name} is {value.dtype} of shape {value.shape}, where the config calls for "
                f"floats of shape {shape}. {advice}"
            )
    return values


def _nodes(model: Transformer) -> dict[str, Any]:
    """The modules, variables and arrays, by path."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Module | nnx.Variable | jax.Array)
    }
