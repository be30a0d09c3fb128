"""`Trainer`: the trained weights and AdamW's moments on the mesh, and the steps that change them."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import jax
import numpy as np

from jaxllama.model import Transformer
from jaxllama.training import step
from jaxllama.training.examples import Batch
from jaxllama.training.options import TrainingOptions

Kind = Literal["weights", "means", "variances"]


class Trainer:
    def __init__(self, model: Transformer, options: TrainingOptions, rows: int, width: int) -> None:
        """One replica takes at most `rows` rows of `width` tokens at a time."""
        self._model, self._options, self.step = model, options, 0
        self.checkpointing = (
            step.needs_checkpointing(model, rows, width)
            if options.checkpointing is None
            else options.checkpointing
        )
        start = step.State.start(model)
        self._state = {"weights": start.factors, "means": start.means, "variances": start.variances}
        self._places = {f"{p}.{n}": (p, n) for p, own in start.factors.items() for n in own}
        self.paths = list(self._places)

    def accumulate(
        self, batches: Iterable[Batch], key: jax.Array | None, count: int
    ) -> tuple[float, float]:
        """The summed loss over `count`, and the norm of its gradient, which is kept."""
        total, self._gradient = step.accumulate(
            self._model, self._state["weights"], batches, key, self.checkpointing
        )
        self._count = count
        return total / count, step.norm(self._gradient) / count

    def update(self, gain: float, rate: float) -> None:
        """A step of AdamW with `gain` times that gradient."""
        state = step.State(self.step, *self._state.values())
        new = step.update(state, self._gradient, gain / self._count, rate, self._options)
        self.step, *arrays = (getattr(new, field.name) for field in dataclasses.fields(new))
        self._state = dict(zip(self._state, arrays, strict=True))

    def total_loss(self, batch: Batch) -> float:
        return float(step.total_loss(self._model, self._state["weights"], batch))

    def get(self, kind: Kind, path: str) -> jax.Array:
        part, name = self._places[path]
        return self._state[kind][part][name]

    def set(self, kind: Kind, path: str, array: jax.Array | np.ndarray) -> None:
        (part, name), held = self._places[path], self._state[kind]
        placed = jax.device_put(array, held[part][name].sharding)
        self._state[kind] = held | {part: held[part] | {name: placed}}

    def trained_model(self) -> Transformer:
        return step.with_factors(self._model, self._state["weights"])
