"""The options of a fine-tuning run, and the record that it leaves."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.utils.checks import brief, check_options, integer, number, option
from jaxllama.utils.files import PathLike

RANK, TARGETS = 16, ("attention", "mlp")
BETA = 0.1
# By method, and by whether the examples are pairs. These are what TRL uses or advises.
LEARNING_RATES = {
    ("lora", False): 2e-4,
    ("lora", True): 1e-5,
    ("full", False): 2e-5,
    ("full", True): 1e-6,
}

_ZERO_IS_OFF = number(0, math.inf, "0 is off")


def _checked_method(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("lora", "full"):
        raise SettingError(f"{name} must be lora or full, got {brief(value)}.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """`finetune`'s keywords. `make_plan` checks those whose limits depend on the model or data."""

    method: str = option("lora", "lora trains an adapter, and full every weight.", _checked_method)
    beta: float | None = option(
        None,
        f"DPO's: the larger, the closer the model stays to where it began. By default {BETA}.",
        number(1e-6, math.inf, f"{BETA} is usual"),
    )
    rank: int | None = option(None, f"Of a new adapter. By default {RANK}.", integer(1))
    alpha: float | None = option(
        None,
        "The adapter is scaled by alpha / rank. By default twice the rank.",
        number(1e-6, 1e6, "twice the rank is usual"),
    )
    targets: str | Sequence[str] | None = option(
        None,
        "From attention (or q,k,v,out), mlp (or gate,up,down), embed and unembed. In a mixture, "
        "mlp includes experts and shared, but not router. "
        f"By default {','.join(TARGETS)}.",
    )
    dropout: float | None = option(
        None,
        "The share of the adapter's inputs to drop. By default 0.",
        number(0, 0.99, "0 is off"),
    )
    seed: int = option(0, "For the adapter's start, the data's order and dropout.", integer(0))
    steps: int | None = option(None, "Updates. By default, one pass.", integer(1, 10**7))
    batch_size: int = option(4, "Examples in each update.", integer(1, 2**16))
    learning_rate: float | None = option(
        None,
        "AdamW's peak. By default 2e-4 for lora and 2e-5 for full, or in DPO 1e-5 and 1e-6.",
        number(1e-12, math.inf, "2e-4 is usual for LoRA"),
    )
    warmup_steps: int | None = option(
        None, "Before the cosine decay. By default a tenth of the steps.", integer(0)
    )
    weight_decay: float = option(0.0, "AdamW's.", _ZERO_IS_OFF)
    max_grad_norm: float = option(1.0, "Clips the gradient. 0 is off.", _ZERO_IS_OFF)
    max_length: int | None = option(
        None, "Truncates longer examples. Without it, one over max_seq_len is refused.", integer(2)
    )
    held_out: Iterable[Mapping[str, Any]] | float | None = option(
        None, "Examples, or the share of the data to set aside. By default a tenth, at most 256."
    )
    # The rest do not affect the result, so a resumed run may change them. The exception is
    # micro_batch_size when there is dropout.
    micro_batch_size: int | None = option(
        None, "Examples at a time, if a whole batch does not fit.", integer(1)
    )
    checkpointing: bool | None = option(
        None, "Recomputes activations. By default, if memory is short."
    )
    eval_every: int = option(50, "Steps between held-out losses.", integer(1))
    save_every: int = option(50, "Steps between checkpoints.", integer(1))
    resume: bool = option(False, "Continues the run in the output folder from its last checkpoint.")
    progress: bool = option(True, "Shows a progress bar.")
    output: PathLike | None = option(None, "A new folder for the result, log and checkpoints.")

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("rank", "alpha", "targets", "dropout") if self.method == "full" else ():
            if getattr(self, name) is not None:
                raise SettingError(
                    f"{name} is an adapter's, and method=full trains none. Leave one of them out.",
                    field=name,
                )

    def check_model(self, is_quantized: bool, has_adapter: bool) -> None:
        if self.method == "full" and is_quantized:
            raise SettingError(
                "method=full cannot train a quantised model, whose packed weights have no "
                "gradient. Load one that is stored as floats, without quantize, or use method=lora."
            )
        if self.method == "full" and has_adapter:
            raise SettingError(
                "method=full cannot train a model that carries an adapter. Merge it with "
                "llm.save(folder) or `jaxllama convert --adapter`, and load that folder. Or start "
                "without it, as after set_adapter(None)."
            )

    @property
    def dpo_beta(self) -> float:
        return BETA if self.beta is None else self.beta


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetuning:
    """Mean losses in nats: for each token that is trained on, or in DPO for each pair."""

    losses: list[float]  # of each step's batch, before its update
    held_out_losses: list[float]  # empty if no example is held out
    held_out_steps: list[int]  # the updates that came before each of those: first 0, last all
