"""`jaxllama plan --finetune`: the memory of training on each mesh."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from jaxllama.cli import shared_flags
from jaxllama.errors import SettingError
from jaxllama.training.options import TrainingOptions

if TYPE_CHECKING:
    from jaxllama.planner.memory import Workload
    from jaxllama.planner.mesh_search import Hardware

OPTIONS = ["batch_size", "micro_batch_size", "max_length", "checkpointing", "rank", "targets"]


def read_options(flags: FlagValues) -> TrainingOptions | None:
    """None if the plan is for generation."""
    given = shared_flags.given_options(flags, TrainingOptions)
    if flags.finetune is None:
        for name in given:
            raise SettingError(f"--{name} describes training. Add --finetune=full or lora.")
        return None
    if flags.finetune not in ("full", "lora"):
        raise SettingError(f"--finetune must be full or lora, got {flags.finetune!r}.")
    if flags["max_batch_size"].present:
        if "batch_size" in given:
            raise SettingError("--max_batch_size is --batch_size in training. Give only one.")
        given["batch_size"] = flags.max_batch_size
    options = TrainingOptions(method=flags.finetune, **given)
    options.check_model(bool(flags.quantize), has_adapter=False)
    if options.max_length and flags.max_seq_len and options.max_length > flags.max_seq_len:
        raise SettingError("--max_length is more than --max_seq_len. Raise that, or leave it out.")
    return options


def plan(
    flags: FlagValues,
    options: TrainingOptions,
    workload: "Workload",
    hardware: "Hardware",
    sizes: dict[str, int] | None,
) -> dict[str, Any]:
    from jaxllama.planner import aot
    from jaxllama.planner.mesh_search import format_mesh
    from jaxllama.planner.training_memory import Training
    from jaxllama.training import fitting
    from jaxllama.training.aot import lower_pass
    from jaxllama.training.new_adapter import new_ranks
    from jaxllama.training.trainer import check_dtype

    options.check_model(bool(workload.formats), has_adapter=False)
    check_dtype(workload.dtype, options.method)
    rows = min(options.micro_batch_size or options.batch_size, options.batch_size)
    ranks = new_ranks(workload.config, options) if options.method == "lora" else None
    training = Training(model=dataclasses.replace(workload, rows=rows), ranks=ranks)
    checkpointing, devices = options.checkpointing, flags.devices
    if sizes:
        found = [fitting.estimate_on(training, sizes, hardware, checkpointing)]
    else:
        if not devices and (fewest := fitting.fewest_devices(training, 1, hardware, checkpointing)):
            devices = math.prod(fewest.sizes.values())
        found = fitting.ranked(training, devices or 1, hardware, checkpointing)
    if (best := found[0]).total_bytes > hardware.device_bytes:
        raise fitting.refusal(training, best, hardware)

    keys = ("rows", "checkpointing", *fitting.PARTS.values(), "step_bytes", "final_bytes")
    result = {
        "finetune": options.method,
        "batch_size": options.batch_size,
        "micro_batch_size": rows,
        "max_length": training.width,
        "devices": math.prod(best.sizes.values()),
        "meshes": [
            {"mesh": format_mesh(own.sizes), **{k: getattr(own, k) for k in (*keys, "total_bytes")}}
            for own in found
            if own.total_bytes <= hardware.device_bytes
        ],
    }
    if flags.compile:
        lowered, beside = lower_pass(training, best, aot.deviceless_backend(workload, best.sizes))
        step = aot.examine(lowered)
        step = dataclasses.replace(step, argument_bytes=step.argument_bytes + beside)
        result["compiled"] = {"step": step.summary()}
    return result


def describe(plan: dict[str, Any]) -> str:
    method = "training every weight" if plan["finetune"] == "full" else "training a LoRA adapter"
    return f"{method} on {plan['micro_batch_size']:,} x {plan['max_length']:,} tokens at a time"


def table_and_notes(plan: dict[str, Any]) -> tuple[list[tuple[str, ...]], list[str]]:
    from jaxllama.planner.mesh_search import format_bytes
    from jaxllama.training.fitting import PARTS

    parts = {name.removesuffix(" weights"): key for name, key in PARTS.items()}
    parts |= {"step": "step_bytes", "end": "final_bytes"}
    table = [("mesh", *parts, "checkpointing")]
    for mesh in plan["meshes"]:
        sizes = (format_bytes(mesh[key]) for key in parts.values())
        table.append((mesh["mesh"], *sizes, "on" if mesh["checkpointing"] else "off"))
    best, devices = plan["meshes"][0], plan["devices"]
    return table, [
        "Bytes are per device. At the end, a trained copy takes the place of the gradients.",
        f"Recommended: --mesh={plan['recommended']}",
        f"It fits {devices} x {plan['device']['name']}, with at most "
        f"{format_bytes(best['total_bytes'])} on each.",
    ]
