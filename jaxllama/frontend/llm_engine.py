"""The engine: one for a model's life, shared by every call, thread and task."""

import weakref
from collections.abc import Hashable
from typing import Any

from jaxllama.engine.core import EngineCore
from jaxllama.engine.loop import Loop
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.engine.programs import Programs
from jaxllama.engine.shapes import Limits, Shapes
from jaxllama.engine.speculation import Guesser, Lookup, SmallerModel
from jaxllama.engine.turns import Turns
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.model import Transformer


class LLMEngine:
    def __init__(
        self,
        model: Transformer,
        reader: InputProcessor,
        limits: Limits,
        guesser: Transformer | Lookup | None,
        base_sampling: dict[str, Any],
    ) -> None:
        self.input_processor = reader
        self.stated_sampling = reader.defaults.stated
        self.base_sampling = base_sampling  # what is stated without any adapter
        self.programs = Programs(model)
        self.shapes = Shapes.of(model, limits, reader.max_seq_len, guessing=guesser is not None)
        self.runner = ModelRunner(model, self.shapes)
        self.guesser: Guesser | None = (
            SmallerModel(guesser, model, self.shapes)
            if isinstance(guesser, Transformer)
            else guesser
        )
        self.open_rows: dict[int, tuple[Hashable, int]] = {}  # each open call's key and rows
        self.loop = Loop(EngineCore(self.runner, self.guesser, model.backend.extra_token_cost))
        # The loop does not refer to the engine, so dropping a model ends its thread. So does exit.
        self._stop_loop = weakref.finalize(self, self.loop.stop)

    def __str__(self) -> str:
        config, backend = self.input_processor.config, self.programs.model.backend
        mesh = ",".join(f"{axis}={size}" for axis, size in backend.mesh.shape.items())
        device = backend.mesh.local_devices[0].device_kind
        return f"{config.n_params:,} parameters in {backend.dtype} on the mesh {mesh} ({device})"

    def turns(self) -> Turns:
        return Turns(self.programs, self.loop)

    def close(self) -> None:
        self._stop_loop()
        self.programs.close()
        if self.guesser:
            self.guesser.close()
