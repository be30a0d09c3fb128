"""Settles and checks all of a run that needs no weights: its data, steps and initial adapter."""

import dataclasses
import datetime
import functools
import math
import numbers
from collections.abc import Iterable
from typing import Any, cast

from jaxllama.chat.template import dated
from jaxllama.checkpoint.fingerprint import short_digest
from jaxllama.checkpoint.random_weights import Formats
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.lora.adapter import Adapter, target_modules
from jaxllama.lora.peft_format import as_folder
from jaxllama.model import Transformer
from jaxllama.ops import Backend
from jaxllama.training import memory
from jaxllama.training.examples import (
    DATA_VERSION,
    Example,
    encode_all,
    examples_for_step,
    hold_out,
    width_for,
)
from jaxllama.training.new_adapter import initial_adapter
from jaxllama.training.options import LEARNING_RATES, TrainingOptions
from jaxllama.training.run_checkpoint import Shapes, stored_bytes
from jaxllama.training.run_folder import RunFolder
from jaxllama.training.trainer import check_dtype
from jaxllama.utils.arithmetic import ceil_div, round_up

Records = list[tuple[str, Any]]  # examples as given, each with where it is from: "Example 3"

_MAX_HELD_OUT = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    options: TrainingOptions
    adapter: Adapter | None  # to start from; None in full training
    continued: str | None  # a digest of it, unless it is newly initialised
    shapes: Shapes
    examples: list[Example]
    held_out: list[Example]
    date: str  # which chat templates wrote in them
    data_version: int
    steps: int
    warmup_steps: int
    replicas: int
    folder: RunFolder | None

    @property
    def is_dpo(self) -> bool:
        return self.examples[0].rejected is not None

    @property
    def learning_rate(self) -> float:
        return self.options.learning_rate or LEARNING_RATES[self.options.method, self.is_dpo]

    @property
    def n_params(self) -> int:
        """Those that are trained."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def rows(self) -> int:
        """The examples that the mesh takes at a time."""
        most = self.options.batch_size
        return round_up(min(self.options.micro_batch_size or most, most), self.replicas)

    @property
    def replica_rows(self) -> int:
        """The rows that one replica takes at a time: two for each pair."""
        return self.rows // self.replicas * len(self.examples[0].rows)

    @functools.cached_property
    def longest(self) -> int:
        return max(example.length for example in (*self.examples, *self.held_out))

    def drawn(self) -> list[int]:
        """The places of the examples that the steps take. A short run leaves some."""
        places: Any = range(len(self.examples))
        count = min(self.steps * self.options.batch_size, len(places))
        return cast(list[int], examples_for_step(places, 0, count, self.options.seed))

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its beginning, beside the model."""
        options, names = self.options, ("method", "seed", "batch_size")
        identity = {
            **{name: getattr(options, name) for name in (*names, "weight_decay", "max_grad_norm")},
            "date": self.date,
            "data_version": self.data_version,
            "data": _digest_examples(self.examples),
            "held_out": _digest_examples(self.held_out),
            "learning_rate": self.learning_rate,
            "beta": options.dpo_beta if self.is_dpo else None,
            "steps": self.steps,
            "warmup_steps": self.warmup_steps,
        }
        if self.adapter is None:
            return identity
        loras = self.adapter.loras
        return identity | {
            "targets": _digest(name.encode() for name in sorted([*loras, *self.adapter.saved])),
            "rank": sorted({lora.rank for lora in loras.values()}),
            "alpha": sorted({float(f"{x.scale * x.rank:.5g}") for x in loras.values()}),
            "dropout": round(self.adapter.dropout, 6),
            "adapter": self.continued,
        }


def make_plan(
    processor: InputProcessor,
    backend: Backend,
    weights: Transformer | Formats,
    current: Adapter | None,
    options: TrainingOptions,
    examples: Records,
    held_out: Records | float | None,
) -> Plan:
    """`weights` is the model, or its formats until it is loaded. `current` is its adapter.
    `held_out` is that option, with its examples labelled.

    Every process must call it, inside `hosts.together`.
    """
    # The identity has the others.
    names = ("method", "micro_batch_size", "checkpointing", "eval_every", "save_every", "resume")
    hosts.agree(**{n: getattr(options, n) for n in names}, output=options.output is not None)
    check_dtype(backend.dtype, options.method)
    if options.resume and options.output is None:
        raise SettingError("resume needs output: the folder of the run to continue.")
    if (longest := options.max_length or processor.max_seq_len) > processor.max_seq_len:
        raise SettingError(
            f"max_length={longest} is more than max_seq_len={processor.max_seq_len}. "
            "Raise that too."
        )
    config, adapter = processor.config, None
    if options.method == "lora":
        adapter = (
            _continued(current, config, options) if current else initial_adapter(config, options)
        )
    folder = (
        None if options.output is None else RunFolder(as_folder(options.output), options.resume)
    )
    begun = folder.begun_with() if folder else None
    date, version = begun or (hosts.from_first(datetime.date.today().isoformat), DATA_VERSION)
    # Older runs cut long examples unasked. The digest of the data shows whether this one did.
    cut_at = longest if begun else options.max_length
    with dated(date):
        encoded = encode_all(processor, examples, cut_at, version)
        if isinstance(held_out, list):
            held = encode_all(processor, held_out, cut_at, version) if held_out else []
        else:
            encoded, held = hold_out(encoded, _held_out_count(held_out, len(encoded)), options.seed)
    steps = options.steps or ceil_div(len(encoded), options.batch_size)
    warmup_steps = steps // 10 if options.warmup_steps is None else options.warmup_steps
    if warmup_steps > steps:
        raise SettingError(f"warmup_steps={warmup_steps} is more than the {steps} steps. Lower it.")
    plan = Plan(
        options=options,
        adapter=adapter,
        shapes=_factor_shapes(adapter) if adapter else config.tensor_shapes(),
        examples=encoded,
        held_out=held,
        date=date,
        data_version=version,
        steps=steps,
        warmup_steps=warmup_steps,
        replicas=backend.replicas,
        folder=folder,
        continued=current.digest() if current else None,
    )
    _check_pairs(plan)
    hosts.agree(**(identity := plan.identity()))
    width = width_for(max(encoded[i].length for i in plan.drawn()), plan.longest)
    memory.check_fits(config, backend, weights, adapter, plan.rows, width, plan.is_dpo)
    if folder:
        folder.check(identity)
        folder.check_shared()
        result = plan.n_params * (4 if adapter else backend.dtype.itemsize)
        folder.check_space(steps, options.save_every, stored_bytes(plan.shapes), result)
    return plan


def _check_pairs(plan: Plan) -> None:
    if plan.options.beta is not None and not plan.is_dpo:
        raise SettingError(
            "beta is DPO's, and these examples have no chosen and rejected. Leave it out.",
            field="beta",
        )
    if plan.held_out and (plan.held_out[0].rejected is not None) != plan.is_dpo:
        pairs, others = ("examples", "held_out")[:: 1 if plan.is_dpo else -1]
        raise SettingError(
            f"There are pairs of chosen and rejected in {pairs}, and none in {others}, so their "
            "losses would differ in kind. Give pairs in both, or in neither.",
            field="held_out",
        )


def _factor_shapes(adapter: Adapter) -> Shapes:
    loras = adapter.loras.items()
    return {f"{name}.{x}": getattr(lora, x).shape for name, lora in loras for x in "ab"}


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


def _digest_examples(examples: list[Example]) -> str:
    return _digest(
        x.tobytes() for e in examples for row in e.rows for x in (row.ids, row.loss_mask)
    )


def _digest(parts: Iterable[bytes]) -> str:
    return short_digest(len(part).to_bytes(8) + part for part in parts)
