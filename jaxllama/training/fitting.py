"""Which meshes training fits on, which of them is best, and what to do if there is none."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxllama.checkpoint.quantizer import planned_formats
from jaxllama.errors import SettingError
from jaxllama.planner import mesh_search
from jaxllama.planner.mesh_search import Hardware, format_bytes, format_mesh
from jaxllama.planner.training_memory import Loaded, Training, TrainingEstimate
from jaxllama.quantization import FORMATS
from jaxllama.training.new_adapter import new_ranks
from jaxllama.training.options import TrainingOptions
from jaxllama.utils.arithmetic import round_up

# The parts of a step's memory, by the names that users see.
PARTS = {
    "weights": "weight_bytes",
    "master weights": "master_bytes",
    "gradients": "gradient_bytes",
    "moments": "moment_bytes",
    "gathered weights": "gathered_bytes",
    "activations": "activation_bytes",
    "logits": "logit_bytes",
}
_SHORTEST_SUGGESTED = 128  # tokens


def estimate_on(
    training: Training, sizes: Mapping[str, int], hardware: Hardware, checkpointing: bool | None
) -> TrainingEstimate:
    """None leaves `checkpointing` to the rule by which `finetune` decides."""
    estimate = training.on(sizes, bool(checkpointing))
    if checkpointing is None and estimate.ample_bytes > hardware.device_bytes:
        return training.on(sizes, True)
    return estimate


def ranked(
    training: Training, n_devices: int, hardware: Hardware, checkpointing: bool | None
) -> list[TrainingEstimate]:
    """Every mesh over all the devices, best first. Those that do not fit come last."""
    in_host = min(n_devices, hardware.devices_per_host)

    def drawbacks(estimate: TrainingEstimate) -> tuple[int, ...]:
        sizes = estimate.sizes
        return (
            max(0, estimate.total_bytes - hardware.device_bytes),
            in_host % sizes["tensor"] > 0,
            sizes["stage"],
            round_up(training.model.rows, sizes["data"]),  # rows of padding are idle replicas
            # Replicas exchange weights, however many tokens they have. `tensor` sends each token.
            sizes["tensor"],
        )

    meshes = mesh_search.all_meshes(n_devices, training.model.most_stages)
    return sorted(
        (estimate_on(training, m, hardware, checkpointing) for m in meshes), key=drawbacks
    )


def fewest_devices(
    training: Training, at_least: int, hardware: Hardware, checkpointing: bool | None
) -> TrainingEstimate | None:
    """The best mesh over as few devices as hold it."""
    alone = training.on({"data": 1, "stage": 1, "tensor": 1}, True)
    for count in mesh_search.device_counts(at_least):
        if alone.resident_bytes <= count * hardware.device_bytes:
            best = ranked(training, count, hardware, checkpointing)[0]
            if best.total_bytes <= hardware.device_bytes:
                return best
    return None


def refusal(
    training: Training, estimate: TrainingEstimate, hardware: Hardware, loaded: Loaded | None = None
) -> SettingError:
    """Gives the figures, and names what would fit."""
    parts = ", ".join(f"{name} {format_bytes(getattr(estimate, n))}" for name, n in PARTS.items())
    if estimate.final_bytes > estimate.step_bytes:
        parts += f"; at the end, a trained copy of {format_bytes(estimate.trained_bytes)}"
    remedies = "; or ".join(_remedies(training, estimate, hardware, loaded))
    return SettingError(
        f"Training does not fit the mesh {format_mesh(estimate.sizes)}: for {estimate.rows} x "
        f"{training.width:,} tokens at a time, each device needs "
        f"{format_bytes(estimate.total_bytes)} ({parts}) and has "
        f"{format_bytes(hardware.device_bytes)}. "
        + (f"It would fit with {remedies}." if remedies else "Use devices with more memory.")
    )


def _remedies(
    training: Training, estimate: TrainingEstimate, hardware: Hardware, loaded: Loaded | None
) -> Iterator[str]:
    """Changes of which each is enough alone."""
    sizes, config, checkpointing = estimate.sizes, training.model.config, estimate.checkpointing

    def fits(base: Training = training, loaded: Loaded | None = loaded, **changes: Any) -> bool:
        changed = _changed(base, **changes).on(sizes, checkpointing, loaded)
        return changed.total_bytes <= hardware.device_bytes

    if not checkpointing and training.on(sizes, True, loaded).total_bytes <= hardware.device_bytes:
        yield "checkpointing=True"

    replicas, rows = sizes["data"], training.model.rows
    fewer = [replicas * n for n in _powers_below(rows / replicas, 1)]
    lengths = _powers_below(training.width, _SHORTEST_SUGGESTED)
    if micro := next((n for n in fewer if fits(rows=n)), None):
        yield f"micro_batch_size={micro}"
    if length := next((n for n in lengths if fits(max_seq_len=n)), None):
        yield f"max_length={length}"
    both = (n for n in lengths if not (micro or length) and fits(rows=replicas, max_seq_len=n))
    if shorter := next(both, None):
        yield f"micro_batch_size={replicas} and max_length={shorter}"

    if training.model.dtype.itemsize > 2 and fits(loaded=None, dtype=jnp.dtype("bfloat16")):
        yield "dtype=bfloat16"
    lora = dataclasses.replace(
        training, ranks=training.ranks or new_ranks(config, TrainingOptions())
    )
    quantized = (
        name for name in FORMATS if fits(lora, None, formats=planned_formats(config, name))
    )
    if not training.ranks and fits(lora, None):
        yield "method=lora"
    elif name := next(quantized, None):
        yield f"quantize={name}" if training.ranks else f"method=lora and quantize={name}"

    n_devices = math.prod(sizes.values())
    # Each device of a replica keeps all its rows' activations, so more devices may not be enough.
    least = (_changed(training, rows=1, max_seq_len=n) for n in (training.width, *lengths))
    for changed in (training, *least):
        if best := fewest_devices(changed, n_devices, hardware, checkpointing):
            if best.sizes != sizes:
                yield _describe(best, n_devices, hardware) + _limits(changed, training, best)
            return


def _describe(best: TrainingEstimate, n_devices: int, hardware: Hardware) -> str:
    # More CPU devices on one host would only divide its memory.
    kind = "devices" if hardware.is_gpu else "devices with that much memory each"
    count, mesh = math.prod(best.sizes.values()), f"mesh={format_mesh(best.sizes)}"
    return f"{count} {kind} and {mesh}" if count > n_devices else mesh


def _limits(changed: Training, training: Training, best: TrainingEstimate) -> str:
    fewer = changed is not training and best.sizes["data"] < training.model.rows
    text = f" and micro_batch_size={best.sizes['data']}" if fewer else ""
    return text + (f" and max_length={changed.width}" if changed.width < training.width else "")


def _changed(training: Training, **changes: Any) -> Training:
    return dataclasses.replace(training, model=dataclasses.replace(training.model, **changes))


def _powers_below(limit: float, smallest: int) -> list[int]:
    """Of two, the largest first."""
    return [2**n for n in reversed(range(int(limit).bit_length())) if smallest <= 2**n < limit]
