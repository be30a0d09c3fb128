"""Implements `LLM`'s adapter methods. Calls that have begun keep their weights."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import flax.errors
from flax import nnx

from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.peft_format import write_adapter
from jaxllama.model import Transformer
from jaxllama.model.lora import LoraWeights
from jaxllama.model_loader.adapters import read_compatible
from jaxllama.training.new_adapter import initial_adapter
from jaxllama.training.options import TrainingOptions
from jaxllama.utils.files import PathLike

# Their source is no longer their base, so an adapter must not send peft to it.
fully_trained: weakref.WeakSet[LLMEngine] = weakref.WeakSet()


def base_name(engine: LLMEngine, source: str | None) -> str | None:
    return None if engine in fully_trained else source


def add_adapter(engine: LLMEngine, **options: Any) -> None:
    check_enabled(engine, "add_adapter")
    if engine.programs.model.dropout_rate is not None:
        raise SettingError(
            "The model already has an adapter, which would be lost. Call set_adapter(None) first."
        )
    install(engine, initial_adapter(engine.input_processor.config, TrainingOptions(**options)))


def set_adapter(engine: LLMEngine, path: PathLike | None) -> None:
    check_enabled(engine, "set_adapter")
    install(engine, read_compatible(engine, path))


def save_adapter(engine: LLMEngine, source: str | None, path: PathLike, overwrite: bool) -> None:
    check_enabled(engine, "save_adapter")
    adapter = attaching.gather_adapter(engine.programs.snapshot().model)
    if adapter is None:
        raise SettingError("The model has no adapter to save. Call finetune or add_adapter first.")
    config, base = engine.input_processor.config, base_name(engine, source)
    hosts.from_first(lambda: write_adapter(adapter, config, path, base, overwrite))


def install(engine: LLMEngine, adapter: Adapter | None) -> None:
    def change(model: Transformer) -> None:
        attaching.attach(model, adapter)
        # Another thread may have entered `without_adapter` while this one was trained or read.
        if disabled := _disabled.get(engine):
            disabled.take_from(model)

    engine.programs.change_model(change)


@dataclasses.dataclass
class _DisabledAdapter:
    """Keeps the adapter's own modules and variables, since an optimizer may refer to them."""

    lora_weights: dict[str, LoraWeights] = dataclasses.field(default_factory=dict)
    dropout_rate: nnx.Variable | None = None
    # A count and not a stack, because the blocks of threads and tasks may end in any order.
    open_blocks: int = 0

    def take_from(self, model: Transformer) -> None:
        self.lora_weights, self.dropout_rate = model.lora_weights(), model.dropout_rate
        model.set_lora_weights({}, None)


_disabled: weakref.WeakKeyDictionary[LLMEngine, _DisabledAdapter] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def without_adapter(engine: LLMEngine) -> Iterator[None]:
    """The model is its base, for every thread, until the last such block has ended."""
    disabled: _DisabledAdapter | None = None

    def enter(model: Transformer) -> None:
        nonlocal disabled
        if engine not in _disabled and model.dropout_rate is not None:
            _disabled[engine] = _disable(model)
        if disabled := _disabled.get(engine):
            disabled.open_blocks += 1

    def leave(model: Transformer) -> None:
        assert disabled is not None
        disabled.open_blocks -= 1
        if not disabled.open_blocks:
            model.set_lora_weights(_disabled.pop(engine).lora_weights, None)
            model.dropout_rate = disabled.dropout_rate

    try:
        engine.programs.change_model(enter)
        yield
    finally:
        if engine.programs.closed:
            _disabled.pop(engine, None)
        elif disabled:
            engine.programs.change_model(leave)


def check_enabled(engine: LLMEngine, call: str) -> None:
    if engine in _disabled:
        raise SettingError(
            f"{call} cannot run inside without_adapter(), which has set the adapter aside and "
            "will put it back. Call it after the `with` block."
        )


def _disable(model: Transformer) -> _DisabledAdapter:
    loaded, disabled = model.loaded_tokens, _DisabledAdapter()
    if loaded.tokenizer or loaded.base_rows != model.config.vocab_size:
        raise SettingError(
            "This model has the vocabulary or the chat template of the adapter that it was loaded "
            "with, so without the adapter it would not be the base. Load the reference as a second "
            "model. If the adapter adds no token, passing its folder as the tokenizer works too."
        )
    try:
        disabled.take_from(model)
    except flax.errors.TraceContextError:
        raise SettingError(
            "without_adapter() cannot be entered under jit or grad, which work on a copy of the "
            "model. Compute the reference's values first, and pass them in."
        ) from None
    return disabled
