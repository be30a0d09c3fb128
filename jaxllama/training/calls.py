"""What `LLM`'s adapter methods do. Calls that have begun keep the adapter that they had."""

from collections.abc import Mapping
from typing import Any

from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.peft_reader import read_adapter
from jaxllama.lora.peft_writer import write_adapter
from jaxllama.lora.vocabulary import Vocabulary, check_settings
from jaxllama.model import Transformer
from jaxllama.training.examples import numbered
from jaxllama.training.fresh_adapter import fresh
from jaxllama.training.options import Finetuning, TrainingOptions
from jaxllama.training.plan import make_plan
from jaxllama.training.reference import check_not_aside, keep_aside, without_adapter
from jaxllama.utils.files import PathLike

__all__ = ["add_adapter", "finetune", "save_adapter", "set_adapter", "without_adapter"]


def finetune(
    engine: LLMEngine,
    source: str | None,
    examples: Any,
    held_out: Any,
    output: PathLike | None,
    options: Mapping[str, Any],
) -> Finetuning:
    from jaxllama.training.loop import train  # which imports optax

    check_not_aside(engine, "finetune")
    settings, model = TrainingOptions.of(options), engine.programs.snapshot().model
    if hasattr(held_out, "__iter__"):
        held_out = numbered(held_out, "Held-out example")
    placed, carried = numbered(examples, "Example"), attaching.carried(model)
    plan = make_plan(engine.input_processor, carried, settings, placed, held_out, output)
    adapter, record = train(model, plan, source)
    _install(engine, adapter)
    return record


def add_adapter(engine: LLMEngine, **options: Any) -> None:
    check_not_aside(engine, "add_adapter")
    if engine.programs.model.dropout_rate is not None:
        raise SettingError(
            "The model already has an adapter, which would be lost. Call set_adapter(None) first."
        )
    _install(engine, fresh(engine.input_processor.config, TrainingOptions(**options)))


def set_adapter(engine: LLMEngine, path: PathLike | None) -> None:
    check_not_aside(engine, "set_adapter")
    reader, loaded = engine.input_processor, engine.programs.model.loaded_tokens
    adapter = None if path is None else read_adapter(path, reader.config)
    current = Vocabulary(reader.config, reader.tokenizer, loaded)
    check_settings(current, reader.defaults, engine.base_sampling, adapter)
    _install(engine, adapter)


def save_adapter(engine: LLMEngine, source: str | None, path: PathLike, overwrite: bool) -> None:
    check_not_aside(engine, "save_adapter")
    adapter = attaching.carried(engine.programs.snapshot().model)
    if adapter is None:
        raise SettingError("The model has no adapter to save. Call finetune or add_adapter first.")
    hosts.from_first(
        lambda: write_adapter(adapter, engine.input_processor.config, path, source, overwrite)
    )


def _install(engine: LLMEngine, adapter: Adapter | None) -> None:
    def change(model: Transformer) -> None:
        attaching.attach(model, adapter)
        keep_aside(engine, model)

    engine.programs.change_model(change)
