"""The options of a fine-tuning run, checked as they are given, and the record that it leaves."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict

from jaxllama.errors import SettingError
from jaxllama.utils.checks import check_number, checked_integer, no_such_option

RANK, TARGETS = 16, ("attention", "mlp")
# The model bounds rank and max_length, and these two bound warmup_steps and micro_batch_size.
_MOST = {"steps": 10**7, "batch_size": 2**16}


class TrainingKeywords(TypedDict, total=False):
    """`TrainingOptions` as `finetune` takes them, for type checkers."""

    rank: int | None
    alpha: float | None
    targets: str | Sequence[str] | None
    dropout: float | None
    seed: int
    steps: int | None
    batch_size: int
    learning_rate: float
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    max_length: int | None
    micro_batch_size: int | None
    checkpointing: bool | None
    eval_every: int
    save_every: int
    resume: bool
    progress: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """docs/finetuning.md describes each, and what None stands for."""

    rank: int | None = None
    alpha: float | None = None
    targets: str | Sequence[str] | None = None
    dropout: float | None = None
    seed: int = 0
    steps: int | None = None
    batch_size: int = 4
    learning_rate: float = 2e-4
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    max_length: int | None = None
    # The rest leave the result as it is, so a resumed run may change them, but for the first
    # where there is dropout.
    micro_batch_size: int | None = None
    checkpointing: bool | None = None
    eval_every: int = 50
    save_every: int = 50
    resume: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        optional = {field.name for field in dataclasses.fields(self) if field.default is None}

        def given(*names: str) -> list[str]:
            return [n for n in names if n not in optional or getattr(self, n) is not None]

        least = dict.fromkeys(["rank", "steps", "batch_size", "micro_batch_size"], 1)
        least |= {"eval_every": 1, "save_every": 1, "seed": 0, "warmup_steps": 0, "max_length": 2}
        for name in given(*least):
            bounds = (least[name], _MOST[name]) if name in _MOST else (least[name],)
            object.__setattr__(self, name, checked_integer(name, getattr(self, name), *bounds))
        ranges = {
            "alpha": (1e-6, 1e6, "twice the rank is usual"),
            "dropout": (0, 0.99, "0 is off"),
            "learning_rate": (1e-12, math.inf, "2e-4 is usual"),
            "weight_decay": (0, math.inf, "0 is off"),
            "max_grad_norm": (0, math.inf, "0 is off"),
        }
        for name in given(*ranges):
            check_number(name, getattr(self, name), *ranges[name])
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in given("checkpointing", "resume", "progress"):
            if not isinstance(value := getattr(self, name), bool):
                raise SettingError(f"{name} must be true or false, got {value!r}.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known:
            raise no_such_option(name, [*known, "held_out", "output"])
        return cls(**given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetuning:
    """Mean losses in nats for each token that is trained on."""

    losses: list[float]  # of each step's batch, before its update
    held_out_losses: list[float]  # empty if no example is held out
    held_out_steps: list[int]  # the updates that came before each of those: first 0, last all
