"""Implements `LLM`'s adapter methods. Calls that have begun keep the adapter that they had."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import flax.errors
from flax import nnx

from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.overrides import Vocabulary, check_compatible, needs_reload, sampling_with
from jaxllama.lora.peft_format import read_adapter, write_adapter
from jaxllama.model import Transformer
from jaxllama.model.lora import LoraWeights
from jaxllama.sampling.defaults import Defaults
from jaxllama.training.examples import numbered
from jaxllama.training.options import Finetuning, TrainingOptions
from jaxllama.training.plan import initial_adapter, make_plan
from jaxllama.utils.files import PathLike


def finetune(
    engine: LLMEngine,
    source: str | None,
    examples: Any,
    held_out: Any,
    output: PathLike | None,
    options: Mapping[str, Any],
) -> Finetuning:
    from jaxllama.training.loop import train  # which imports optax

    _check_not_aside(engine, "finetune")
    settings, model = TrainingOptions.of(options), engine.programs.snapshot().model
    if hasattr(held_out, "__iter__"):
        held_out = numbered(held_out, "Held-out example")
    placed, carried = numbered(examples, "Example"), attaching.carried(model)
    plan = make_plan(engine.input_processor, carried, settings, placed, held_out, output)
    adapter, record = train(model, plan, source)
    _install(engine, adapter)
    return record


def add_adapter(engine: LLMEngine, **options: Any) -> None:
    _check_not_aside(engine, "add_adapter")
    if engine.programs.model.dropout_rate is not None:
        raise SettingError(
            "The model already has an adapter, which would be lost. Call set_adapter(None) first."
        )
    _install(engine, initial_adapter(engine.input_processor.config, TrainingOptions(**options)))


def set_adapter(engine: LLMEngine, path: PathLike | None) -> None:
    _check_not_aside(engine, "set_adapter")
    reader, loaded = engine.input_processor, engine.programs.model.loaded_tokens
    adapter = None if path is None else read_adapter(path, reader.config)
    check_compatible(Vocabulary(reader.config, reader.tokenizer, loaded), adapter)
    sampling, current = sampling_with(adapter, engine.base_sampling), reader.defaults
    wanted = Defaults.of(sampling, reader.config.vocab_size, current.eos_ids)
    if wanted.effect() != current.effect():
        raise needs_reload(adapter, "generation_config.json")
    _install(engine, adapter)


def save_adapter(engine: LLMEngine, source: str | None, path: PathLike, overwrite: bool) -> None:
    _check_not_aside(engine, "save_adapter")
    adapter = attaching.carried(engine.programs.snapshot().model)
    if adapter is None:
        raise SettingError("The model has no adapter to save. Call finetune or add_adapter first.")
    hosts.from_first(
        lambda: write_adapter(adapter, engine.input_processor.config, path, source, overwrite)
    )


def _install(engine: LLMEngine, adapter: Adapter | None) -> None:
    def change(model: Transformer) -> None:
        attaching.attach(model, adapter)
        _keep_aside(engine, model)

    engine.programs.change_model(change)


@dataclasses.dataclass
class _Aside:
    """The adapter's own modules and variables, to which an optimizer may refer."""

    lora_weights: dict[str, LoraWeights] = dataclasses.field(default_factory=dict)
    dropout_rate: nnx.Variable | None = None
    # A count and not a stack, because the blocks of threads and tasks may end in any order.
    open_blocks: int = 0

    def take_from(self, model: Transformer) -> None:
        self.lora_weights, self.dropout_rate = model.lora_weights(), model.dropout_rate
        model.set_lora_weights({}, None)

    def give_to(self, model: Transformer) -> None:
        model.set_lora_weights(self.lora_weights, None)
        model.dropout_rate = self.dropout_rate


_asides: weakref.WeakKeyDictionary[LLMEngine, _Aside] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def without_adapter(engine: LLMEngine) -> Iterator[None]:
    """The model is its base, for every thread, until the last such block has ended."""
    aside: _Aside | None = None

    def enter(model: Transformer) -> None:
        nonlocal aside
        if engine not in _asides and model.dropout_rate is not None:
            _asides[engine] = _set_aside(model)
        if aside := _asides.get(engine):
            aside.open_blocks += 1

    def leave(model: Transformer) -> None:
        assert aside is not None
        aside.open_blocks -= 1
        if not aside.open_blocks:
            _asides.pop(engine).give_to(model)

    try:
        engine.programs.change_model(enter)
        yield
    finally:
        if engine.programs.closed:
            _asides.pop(engine, None)
        elif aside:
            engine.programs.change_model(leave)


def _check_not_aside(engine: LLMEngine, call: str) -> None:
    if engine in _asides:
        raise SettingError(
            f"{call} cannot run inside without_adapter(), which has set the adapter aside and "
            "will put it back. Call it after the `with` block."
        )


def _keep_aside(engine: LLMEngine, model: Transformer) -> None:
    """For an adapter that arrives in a block which opened while it was trained or read."""
    if aside := _asides.get(engine):
        aside.take_from(model)


def _set_aside(model: Transformer) -> _Aside:
    loaded, aside = model.loaded_tokens, _Aside()
    if loaded.tokenizer or loaded.base_rows != model.config.vocab_size:
        raise SettingError(
            "This model has the vocabulary or the chat template of the adapter that it was loaded "
            "with, so without the adapter it would not be the base. Load the reference as a second "
            "model. If the adapter adds no token, passing its folder as the tokenizer works too."
        )
    try:
        aside.take_from(model)
    except flax.errors.TraceContextError:
        raise SettingError(
            "without_adapter() cannot be entered under jit or grad, which work on a copy of the "
            "model. Compute the reference's values first, and pass them in."
        ) from None
    return aside
