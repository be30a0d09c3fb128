"""Launches the programs of a training pass.

XLA compiles each call of a block again. So a deep model's LoRA is trained in segments: the
embedding, each block, and the head. Blocks that are alike then share their two programs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxllama.engine import backward
from jaxllama.model import Transformer
from jaxllama.model.own_modules import own_calls
from jaxllama.training import shards, step
from jaxllama.training.shards import Trained

# The launches cost a few milliseconds a layer at every step, which slows a small model by a tenth.
# Models this deep are also wide enough to hide that.
FEWEST_LAYERS = 40


class _Segment(NamedTuple):
    model: Transformer  # whose trained weights are numbered from 0
    places: list[int]  # of those among the whole model's
    first_lora: np.int32


class Pass:
    """For a model with a `Trained` in place of each trained weight."""

    def __init__(self, model: Transformer, method: str) -> None:
        self._segments = _segments(model, method)
        self._forward, self._add_gradient, self._backward = step.programs(model.backend.mesh)

    @property
    def is_one_program(self) -> bool:
        return len(self._segments) == 1

    def compile(self, whole: step.Inputs, checkpointing: bool) -> list[jax.stages.Compiled]:
        """The program of each launch. Shapes may stand in for the arrays."""
        compiled = []

        def launch(program: Any, *arguments: Any) -> Any:
            compiled.append(program.lower(*arguments).compile())
            return compiled[-1].out_info

        self.add_gradient(whole, list(whole.weights), checkpointing, launch)
        return compiled

    def add_gradient(
        self,
        whole: step.Inputs,
        gradient: list[jax.Array],
        checkpointing: bool,
        launch: Callable[..., Any] = backward.launch,
    ) -> jax.Array:
        """The summed loss. The sums take the place of the arrays in the list `gradient`."""

        def inputs(segment: _Segment) -> step.Inputs:
            weights = [whole.weights[i] for i in segment.places]
            return whole._replace(
                model=segment.model, weights=weights, first_lora=segment.first_lora
            )

        def back_through(segment: _Segment, program: Any, x: Any, other: Any) -> Any:
            own = [gradient[i] for i in segment.places]
            *results, own = launch(program, x, inputs(segment), own, other)
            for i, total in zip(segment.places, own, strict=True):
                gradient[i] = total
            return results

        (*earlier, last), x, residuals = self._segments, None, []
        for segment in earlier:
            x, kept = launch(self._forward, x, inputs(segment), checkpointing)
            residuals.append(kept)
        loss, x = back_through(last, self._add_gradient, x, checkpointing)
        while any(segment.places for segment in earlier):
            (x,) = back_through(earlier.pop(), self._backward, x, residuals.pop())
        return loss


def _segments(model: Transformer, method: str) -> list[_Segment]:
    is_whole = (
        method == "full"  # whose head alone would hold the output matrix beside its gradient
        or model.backend.mesh.shape["stage"] > 1  # whose blocks are inside the pipeline's loop
        or any(own_calls(model))  # whose errors must name the layer
    )
    if is_whole or len(model.blocks) < FEWEST_LAYERS:
        return [_Segment(model, list(shards.layouts_in(model)), np.int32(0))]
    head, segments, first_lora = model.head(), [], 0
    parts = [([], head.embed), *(([block], block) for block in model.blocks)]
    for blocks, used in [*parts, ([], (head.norm, head.unembed))]:
        own, layouts = head.copy(), shards.layouts_in(used)
        vars(own)["blocks"] = nnx.List(blocks)
        numbered = {i: Trained(n, layouts[i]) for n, i in enumerate(layouts)}
        segments.append(_Segment(shards.filled(own, numbered), list(layouts), np.int32(first_lora)))
        first_lora += sum(path.startswith("blocks.") for path in own.lora_weights())
    return segments
