"""Reads an adapter for a model that is already loaded, and holds it by a name."""

import threading

import numpy as np

from jaxllama.checkpoint import QuantizedTensor
from jaxllama.checkpoint.quantizer import dequantized
from jaxllama.distributed import hosts, sharding
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.frontend.device_memory import allocating
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.attaching import embedding_sample
from jaxllama.lora.overrides import check_compatible, needs_reload, sampling_with
from jaxllama.lora.peft_format import read_adapter
from jaxllama.lora.slots import LoraSlots, NamedAdapter
from jaxllama.model import Transformer
from jaxllama.model.gathering import stored_tensors
from jaxllama.model.lora import LoadedTokens
from jaxllama.sampling.defaults import Defaults
from jaxllama.utils.checks import brief
from jaxllama.utils.files import PathLike

_TABLES = ("embed", "unembed")
_COMPARED_ROWS = 4096  # at a time
# How far a row may be from its copy, as a share of its size, and differ only by rounding.
_ROUNDING, _QUANTIZED_ROUNDING = 2**-7, 0.3
_changing = threading.Lock()


def read_compatible(engine: LLMEngine, path: PathLike | None) -> Adapter | None:
    """For `set_adapter`: it must keep the tokens, chat template and defaults that the model has."""
    inputs, loaded = engine.input_processor, engine.programs.model.loaded_tokens
    adapter = None if path is None else read_adapter(path, inputs.config)
    check_compatible(inputs.config, inputs.tokenizer, loaded, adapter)
    if _defaults_with(adapter, inputs, engine.base_sampling).effect() != inputs.defaults.effect():
        raise needs_reload(adapter, "generation_config.json")
    return adapter


def read_for_name(
    path: PathLike, inputs: InputProcessor, loaded: LoadedTokens, base_sampling: dict[str, object]
) -> tuple[Adapter, Defaults]:
    """With all of `load_adapter`'s checks that need no weights."""
    adapter = read_adapter(path, inputs.config)
    check_compatible(inputs.config, inputs.tokenizer, loaded, adapter)
    # peft saves a copy of each table that has a LoRA, which `load_adapter` compares.
    # In a tied model, that one array may stand for both. Any other tensor has been trained.
    copies = [adapter.saved.get(f"{table}.weight") for table in _TABLES if table in adapter.loras]
    for name, tensor in adapter.saved.items():
        if not any(tensor is copy for copy in copies):
            raise _replaces(adapter, name)
    return adapter, _defaults_with(adapter, inputs, base_sampling)


def _defaults_with(
    adapter: Adapter | None, inputs: InputProcessor, base_sampling: dict[str, object]
) -> Defaults:
    stated = sampling_with(adapter, base_sampling)
    return Defaults.of(stated, inputs.config.vocab_size, inputs.defaults.eos_ids)


def load_adapter(engine: LLMEngine, path: PathLike, name: str) -> None:
    snapshot = engine.programs.snapshot()
    if not (isinstance(name, str) and name and name.isprintable()):
        raise SettingError(f"An adapter's name must be printable text, got {brief(name)}.")
    if refusal := snapshot.named_adapter_refusal:
        raise SettingError(refusal)
    _check_unused(engine, name)
    model = snapshot.model
    with hosts.together():
        adapter, defaults = read_for_name(
            path, engine.input_processor, model.loaded_tokens, engine.base_sampling
        )
    if hosts.count() > 1:
        hosts.agree(adapter=adapter.digest(), adapter_name=name)
    adapter.check_base(embedding_sample(model))
    for table, copy in adapter.saved.items():
        if not _is_copy(model, table, copy):
            raise _replaces(adapter, table)
    with _changing:
        _check_unused(engine, name)
        held = engine.adapters
        layout, slots = held.layout.with_room_for(adapter), held.slots
        if slots is None or layout != held.layout:
            problem = (
                f"max_loras={layout.slots} adapters of {adapter.name}'s rank take "
                f"{layout.device_bytes / 1e9:,.1f} GB, which does not fit in memory. Load the "
                "model with a lower max_loras."
            )
            with allocating(model.backend.mesh, layout.device_bytes, problem):
                slots = LoraSlots(layout)
        named = NamedAdapter.of(adapter, held.last_id + 1, slots)
        engine.adapters = held.adding(name, named, defaults)


def unload_adapter(engine: LLMEngine, name: str) -> None:
    engine.programs.check_open()
    with _changing:
        engine.adapters = engine.adapters.removing(name)


def _check_unused(engine: LLMEngine, name: str) -> None:
    if name in engine.adapters.by_name:
        raise SettingError(
            f"An adapter is already named {name!r}. Call unload_adapter first, or use another name."
        )


def _is_copy(model: Transformer, name: str, copy: np.ndarray) -> bool:
    """Whether a table that an adapter has saved is the model's own."""
    mesh, module = model.backend.mesh, getattr(model, name.removesuffix(".weight"))
    name = "embed.weight" if model.config.tied else name
    parameter = sharding.parameters(model.config, mesh)[name]
    own = stored_tensors(name, parameter, module.weight.get_value(), mesh)[name]
    rounding = _ROUNDING
    if isinstance(own, QuantizedTensor):
        own, rounding = dequantized(own, np.dtype(np.float32)), _QUANTIZED_ROUNDING
    for first in range(0, len(copy), _COMPARED_ROWS):
        rows = slice(first, min(first + _COMPARED_ROWS, len(copy)))
        ours, theirs = own[rows, slice(None)].astype(np.float32), copy[rows].astype(np.float32)
        distances, sizes = (np.linalg.norm(x, axis=1) for x in (ours - theirs, theirs))
        if (distances > rounding * sizes + 1e-5).any():
            return False
    return True


def _replaces(adapter: Adapter, name: str) -> CheckpointError:
    return CheckpointError(
        f"{adapter.name} replaces {name}, as modules_to_save and trained biases do, but rows that "
        "share a batch share that tensor. Give it to load or set_adapter, or merge it."
    )
