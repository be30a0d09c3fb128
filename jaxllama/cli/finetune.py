"""`jaxllama finetune`: trains a LoRA adapter, or every weight, on a file of examples."""

from typing import Any, cast

from absl.flags import FlagValues

from jaxllama.cli import shared_flags
from jaxllama.cli.prompts_file import EXAMPLE_COLUMNS
from jaxllama.cli.terminal import report
from jaxllama.data.data_files import read_records
from jaxllama.data.dataset_formats import as_example
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError, error_context
from jaxllama.training.options import TrainingOptions
from jaxllama.utils.files import as_path

_ONLY_FOR_DECODING = ("draft", "max_batch_size", "cache_tokens")


def define(flags: FlagValues) -> None:
    shared_flags.define_model_flags(flags)
    for name in _ONLY_FOR_DECODING:
        delattr(flags, name)
    add = shared_flags.Definer(flags)
    add.string(
        "data",
        None,
        "A .jsonl, .json, .csv or .tsv file of examples with text, prompt and completion, or "
        "messages, or in ShareGPT's or Alpaca's shape, or for DPO with chosen and rejected; or a "
        ".txt file with a text on each line. --held_out may name such a file too.",
    )
    add.options(TrainingOptions)


def main(flags: FlagValues) -> None:
    if not (flags.data and flags.output):
        raise SettingError("--data and --output are required: a file of examples and a new folder.")
    options = TrainingOptions(**shared_flags.given_options(flags, TrainingOptions))
    # Once before any download, and again when the model's files are known.
    options.check_model(bool(flags.quantize), bool(flags.adapter))
    shared_flags.join_processes(flags)
    examples = _read_examples(flags.data)
    try:
        held_out: Any = None if flags.held_out is None else float(flags.held_out)
    except ValueError:
        held_out = _read_examples(flags.held_out)
    prepared = shared_flags.prepare_model(flags)

    from jaxllama.training.plan import make_plan  # which imports JAX

    processor, backend, adapter = prepared.input_processor, prepared.backend, prepared.adapter
    with hosts.together():
        formats = prepared.weights.formats
        options.check_model(bool(formats), adapter is not None)
        plan = make_plan(processor, backend, formats, adapter, options, examples, held_out)
    llm = shared_flags.load_model(prepared)
    report(
        f"Training {plan.n_params:,} parameters on {len(plan.examples):,} "
        f"{'pairs' if plan.is_dpo else 'examples'}, with {len(plan.held_out):,} more held out."
    )
    record = llm.finetune(cast(Any, plan))  # its public type lists only examples
    what, losses = (
        ("Held-out", record.held_out_losses) if plan.held_out else ("Training", record.losses)
    )
    print(f"Wrote {flags.output}. {what} loss: {losses[0]:.4g} at first, {losses[-1]:.4g} at last.")


def _read_examples(name: str) -> list[tuple[str, Any]]:
    """Their shapes are checked here, because opening the model may take a download."""
    examples = read_records(as_path(name), "example", "text", EXAMPLE_COLUMNS)
    for place, record in examples:
        with error_context(place):
            as_example(record)
    return examples
