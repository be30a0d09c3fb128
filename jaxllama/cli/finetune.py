"""`jaxllama finetune`: trains a LoRA adapter on a file of examples."""

import dataclasses
from typing import Any

from absl.flags import FlagValues

from jaxllama.cli import shared_flags
from jaxllama.cli.cells import EXAMPLE_COLUMNS
from jaxllama.cli.running import report
from jaxllama.data.data_files import read_records
from jaxllama.data.record_shapes import as_example
from jaxllama.errors import SettingError, error_context
from jaxllama.training.options import RANK, TARGETS, TrainingOptions
from jaxllama.utils.files import as_path

_ONLY_FOR_DECODING = ("draft", "max_batch_size", "cache_tokens")


def define(flags: FlagValues) -> None:
    shared_flags.define_model_flags(flags)
    for name in _ONLY_FOR_DECODING:
        delattr(flags, name)
    add, default = shared_flags.Definer(flags), TrainingOptions()
    add.string(
        "data",
        None,
        "A .jsonl, .json, .csv or .tsv file of examples with text, prompt and completion, or "
        "messages, or in ShareGPT's or Alpaca's shape; or a .txt file with a text on each line.",
    )
    add.string("output", None, "A new folder for the adapter, the log and the checkpoints.")
    add.bool("resume", False, "Continues the run in --output from its last checkpoint.")
    add.string("held_out", None, "A file, or a share of --data. By default a tenth, at most 256.")
    add.integer("rank", None, f"By default {RANK}.")
    add.float("alpha", None, "The adapter is scaled by alpha / rank. By default twice the rank.")
    add.string(
        "targets",
        None,
        "From attention (or q,k,v,out), mlp (or gate,up,down), embed and unembed. "
        f"By default {','.join(TARGETS)}.",
    )
    add.float("dropout", None, "The share of the adapter's inputs to drop. By default 0.")
    add.integer("steps", None, "Updates. By default, one pass over the data.")
    add.integer("batch_size", default.batch_size, "Examples in each update.")
    add.integer("micro_batch_size", None, "Examples at a time, if a whole batch does not fit.")
    add.float("learning_rate", default.learning_rate, "AdamW's, at its peak.")
    add.integer("warmup_steps", None, "Before the cosine decay. By default a tenth of the steps.")
    add.float("weight_decay", default.weight_decay, "AdamW's.")
    add.float("max_grad_norm", default.max_grad_norm, "Clips the gradient; 0 is off.")
    add.integer("max_length", None, "Truncates longer examples. By default none is cut.")
    add.bool("checkpointing", None, "Recomputes activations. By default, if memory is short.")
    add.integer("eval_every", default.eval_every, "Steps between held-out losses.")
    add.integer("save_every", default.save_every, "Steps between checkpoints.")
    add.integer("seed", default.seed, "For the adapter's start, the data's order and dropout.")
    add.bool("progress", default.progress, "Shows a progress bar.")


def main(flags: FlagValues) -> None:
    if not (flags.data and flags.output):
        raise SettingError("--data and --output are required: a file of examples and a new folder.")
    options = TrainingOptions.of(
        {f.name: flags[f.name].value for f in dataclasses.fields(TrainingOptions)}
    )
    shared_flags.join_processes(flags)
    examples = _read_examples(flags.data)
    try:
        held_out: Any = None if flags.held_out is None else float(flags.held_out)
    except ValueError:
        held_out = _read_examples(flags.held_out)
    prepared = shared_flags.prepare_model(flags)

    from jaxllama.training.loop import train
    from jaxllama.training.plan import make_plan

    plan = make_plan(
        prepared.input_processor, prepared.adapter, options, examples, held_out, flags.output
    )
    llm = shared_flags.load_model(prepared)
    size = sum(lora.a.size + lora.b.size for lora in plan.adapter.loras.values())
    report(
        f"Training {size:,} parameters on {len(plan.examples):,} examples, with "
        f"{len(plan.held_out):,} more held out."
    )
    _, record = train(llm.model, plan, prepared.source)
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
