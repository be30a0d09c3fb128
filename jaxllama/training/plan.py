"""Settles and checks all of a run that needs no weights: its data, steps and initial adapter."""

import dataclasses
import math
import numbers
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxllama.checkpoint.fingerprint import short_digest
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.lora.adapter import Adapter, LowRank, matrices, target_modules
from jaxllama.lora.peft_format import as_folder
from jaxllama.training.examples import Example, encode_all, hold_out
from jaxllama.training.options import RANK, TARGETS, TrainingOptions
from jaxllama.training.run_folder import RunFolder
from jaxllama.utils.arithmetic import ceil_div

Records = list[tuple[str, Any]]  # examples as given, each with where it is from: "Example 3"

_MAX_HELD_OUT = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    options: TrainingOptions
    adapter: Adapter  # to start from
    continued: str | None  # a digest of it, unless it is newly initialised
    examples: list[Example]
    held_out: list[Example]
    steps: int
    warmup_steps: int
    folder: RunFolder | None

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its beginning, beside the model."""
        loras, options = self.adapter.loras, self.options
        names = ("seed", "batch_size", "learning_rate", "weight_decay", "max_grad_norm")
        return {
            **{name: getattr(options, name) for name in names},
            **{
                name: _digest(x.tobytes() for e in examples for x in (e.ids, e.loss_mask))
                for name, examples in (("data", self.examples), ("held_out", self.held_out))
            },
            "steps": self.steps,
            "warmup_steps": self.warmup_steps,
            "targets": _digest(name.encode() for name in sorted([*loras, *self.adapter.saved])),
            "rank": sorted({lora.rank for lora in loras.values()}),
            "alpha": sorted({float(f"{x.scale * x.rank:.5g}") for x in loras.values()}),
            "dropout": round(self.adapter.dropout, 6),
            "adapter": self.continued,
        }


def make_plan(
    processor: InputProcessor,
    current: Adapter | None,
    options: TrainingOptions,
    examples: Records,
    held_out: Records | float | None,
) -> Plan:
    """`current` is the model's adapter. `held_out` is that option, with its examples labelled."""
    if hosts.count() > 1:
        raise SettingError(
            "finetune does not run across several processes. Train in one, on all of its devices; "
            "the adapter then loads on any mesh."
        )
    if options.resume and options.output is None:
        raise SettingError("resume needs output: the folder of the run to continue.")
    if (longest := options.max_length or processor.max_seq_len) > processor.max_seq_len:
        raise SettingError(
            f"max_length={longest} is more than max_seq_len={processor.max_seq_len}. "
            "Raise that too."
        )
    adapter = (
        _continued(current, processor.config, options)
        if current
        else initial_adapter(processor.config, options)
    )
    folder = (
        None if options.output is None else RunFolder(as_folder(options.output), options.resume)
    )
    # Older runs cut long examples unasked. The digest of the data shows whether this one did.
    cut_at = longest if folder and folder.is_resumed else options.max_length
    encoded = encode_all(processor, examples, cut_at)
    if isinstance(held_out, list):
        held = encode_all(processor, held_out, cut_at) if held_out else []
    else:
        encoded, held = hold_out(encoded, _held_out_count(held_out, len(encoded)), options.seed)
    steps = options.steps or ceil_div(len(encoded), options.batch_size)
    warmup_steps = steps // 10 if options.warmup_steps is None else options.warmup_steps
    if warmup_steps > steps:
        raise SettingError(f"warmup_steps={warmup_steps} is more than the {steps} steps. Lower it.")
    plan = Plan(
        options=options,
        adapter=adapter,
        examples=encoded,
        held_out=held,
        steps=steps,
        warmup_steps=warmup_steps,
        folder=folder,
        continued=current.digest() if current else None,
    )
    if folder:
        folder.check(plan.identity())
    return plan


def _continued(adapter: Adapter, config: ModelConfig, options: TrainingOptions) -> Adapter:
    """The model's own adapter, to train further, unless an option contradicts it."""
    loras = adapter.loras.values()
    if not loras:
        raise SettingError(f"{adapter.name} has no LoRA to train. Start without it.")
    fits = {
        "rank": lambda rank: all(lora.rank == rank for lora in loras),
        "alpha": lambda alpha: all(
            math.isclose(x.scale * x.rank, alpha, rel_tol=1e-6) for x in loras
        ),
        "targets": lambda targets: set(target_modules(config, targets)) == adapter.loras.keys(),
    }
    for name, fit in fits.items():
        if (value := getattr(options, name)) is not None and not fit(value):
            raise SettingError(
                f"{name}={value} is not that of the model's adapter, which finetune continues. "
                f"Leave {name} out, or start without the adapter, as after set_adapter(None)."
            )
    dropout = adapter.dropout if options.dropout is None else options.dropout
    return dataclasses.replace(adapter, dropout=dropout)


def _held_out_count(share: Any, total: int) -> int:
    if share is None:
        return min(total // 10, _MAX_HELD_OUT)
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) < 1:
        raise SettingError(f"held_out must be examples, or a share from 0 to below 1, got {share}.")
    if (count := max(round(float(share) * total), int(share != 0))) >= total:
        raise SettingError(
            f"held_out={share} leaves none of {total} examples to train on. Lower it."
        )
    return count


def _digest(parts: Iterable[bytes]) -> str:
    return short_digest(len(part).to_bytes(8) + part for part in parts)


def initial_adapter(config: ModelConfig, options: TrainingOptions) -> Adapter:
    """An adapter that changes nothing yet, drawn as peft draws one. It is the same on any mesh."""
    sizes, axes, loras = config.axis_sizes(), matrices(config), {}
    rank = options.rank or min(RANK, config.dim)
    alpha = options.alpha or 2 * rank
    if rank > config.dim:
        raise SettingError(f"rank={rank} is more than the model's width. Use at most {config.dim}.")
    for module in target_modules(config, TARGETS if options.targets is None else options.targets):
        rng = np.random.default_rng([options.seed, zlib.crc32(module.encode())])
        *stack, rows, columns = (sizes[axis] for axis in axes[module])
        a, b = (np.zeros((*stack, *shape), np.float32) for shape in ((rank, columns), (rows, rank)))
        if module == "embed":
            b[...] = rng.standard_normal(b.shape)
        else:
            a[...] = rng.uniform(-1, 1, a.shape) * columns**-0.5
        loras[module] = LowRank(a, b, alpha / rank)
    return Adapter(loras, dropout=options.dropout or 0.0)
