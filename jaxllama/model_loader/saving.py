"""`LLM.save`: gathers the weights from the mesh as a lazy checkpoint, and writes that."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllama.checkpoint import Checkpoint, QuantizedTensor
from jaxllama.checkpoint.quantizer import dequantized
from jaxllama.checkpoint.writers.folder import (
    FORMATS,
    check_output,
    staged,
    staged_inside,
    stored_bytes,
    write_model,
)
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.lora.adapter import Adapter, merge
from jaxllama.model import Transformer
from jaxllama.model.gathering import GatheredWeights
from jaxllama.ops.quantized import Quantized
from jaxllama.utils.checks import check_flag
from jaxllama.utils.files import PathLike, is_path, real_path, writing

_STRUCTURE_ADVICE = "Only the values of weights can be saved. Undo that change first."


def save(engine: LLMEngine, folder: PathLike, to: str, overwrite: bool) -> None:
    """Every process must call it, and process 0 writes.

    A loaded model reads no file, so it may replace the folder that it came from.
    """
    if not is_path(folder):
        raise SettingError(f"folder must be a path, got {folder!r}. Name a new or empty folder.")
    if not isinstance(to, str) or to not in FORMATS:
        raise SettingError(f"to must be {' or '.join(map(repr, FORMATS))}, got {to!r}.")
    check_flag("overwrite", overwrite)
    output, model = real_path(folder), engine.programs.snapshot().model
    weights = gathered(model)
    hosts.agree(saving=to, adapter=model.dropout_rate is not None)
    hosts.from_first(writing(output)(lambda: check_output(output, overwrite)))
    attaching.check_padding(model)
    adapter = attaching.gather_adapter(model)

    def write() -> None:
        checkpoint = Checkpoint(model.config, weights.tensors(), output)
        checkpoint = _dequantized(checkpoint, adapter, to, model.backend.dtype)
        merged = merge(checkpoint, adapter) if adapter else checkpoint
        with staged(output, stored_bytes(merged), overwrite) as new:
            tokenizer = engine.input_processor.tokenizer
            write_model(new, merged, tokenizer, engine.stated_sampling, to, "Saving")

    weights.serve(write)


def save_inside(engine: LLMEngine, model: Transformer, folder: Path, progress: bool) -> None:
    """Adds a model that has no adapter to a run's folder, with the engine's tokenizer."""
    weights = gathered(model)

    def write() -> None:
        checkpoint = Checkpoint(model.config, weights.tensors(), folder)
        with staged_inside(folder) as new:
            tokenizer, label = engine.input_processor.tokenizer, "Saving" if progress else None
            write_model(new, checkpoint, tokenizer, engine.stated_sampling, "orbax", label)

    weights.serve(write)


def gathered(model: Transformer) -> GatheredWeights:
    """The base's weights. It refuses a model that its config no longer describes."""
    parameters = sharding.parameters(model.config, model.backend.mesh)
    return GatheredWeights(parameters, _checked_values(model, parameters), model.backend.mesh)


def _checked_values(
    model: Transformer, parameters: dict[str, sharding.Parameter]
) -> dict[str, Any]:
    base = model.copy()
    base.set_lora_weights({}, None)
    nodes = _nodes(base)
    variables = {path: node for path, node in nodes.items() if isinstance(node, nnx.Variable)}
    if missing := [name for name in parameters if name not in variables]:
        raise SettingError(f"The model has lost {missing[0]}. {_STRUCTURE_ADVICE}")
    values = {name: variables[name].get_value() for name in parameters}
    expected = _nodes(Transformer(model.config, model.backend, values))
    for path, node in nodes.items():
        if path not in expected or (path not in values and type(node) is not type(expected[path])):
            raise SettingError(
                f"{path or 'The model'} is a {type(node).__name__} that the config does not "
                f"describe. {_STRUCTURE_ADVICE}"
            )
        if getattr(node, "layers", None) != getattr(expected[path], "layers", None):
            raise SettingError(f"{path} has another layer's window or RoPE. {_STRUCTURE_ADVICE}")
        if getattr(node, "sparse", None) != getattr(expected[path], "sparse", None):
            raise SettingError(f"{path} is another kind of layer's. {_STRUCTURE_ADVICE}")
        if getattr(node, "config", model.config) != model.config:
            raise SettingError(f"{path} has another config than the model. {_STRUCTURE_ADVICE}")
    for name, parameter in parameters.items():
        shape = sharding.global_shape(parameter.local_shape, parameter.spec, model.backend.mesh)
        if isinstance(value := values[name], Quantized):
            continue
        if value.shape != shape or value.dtype not in (jnp.float32, jnp.float16, jnp.bfloat16):
            raise SettingError(
                f"{name} is {value.dtype} of shape {value.shape}, where the config calls for "
                f"floats of shape {shape}. {_STRUCTURE_ADVICE}"
            )
    return values


def _nodes(model: Transformer) -> dict[str, Any]:
    """The modules, variables and arrays, by path."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Module | nnx.Variable | jax.Array)
    }


def _dequantized(base: Checkpoint, adapter: Adapter | None, to: str, dtype: np.dtype) -> Checkpoint:
    """Unpacks the quantised matrices that cannot stay so. Rounding again would lose the adapter.

    A kind of matrix is unpacked in every layer or in none, or the folder could not run in stages.
    """

    def kind(name: str) -> str:
        name = re.sub(r"^blocks\.\d+\.", "", name)
        return name.replace("unembed", "embed") if base.config.tied else name

    changed = [*adapter.saved, *(f"{m}.weight" for m in adapter.loras)] if adapter else []
    kinds, tensors = set(map(kind, changed)), dict(base.tensors)
    for name, tensor in base.tensors.items():
        if isinstance(tensor, QuantizedTensor) and (to == "hf" or kind(name) in kinds):
            tensors[name] = dequantized(tensor, dtype)
    return dataclasses.replace(base, tensors=tensors)
