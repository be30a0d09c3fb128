"""The SwiGLU feed-forward layer."""

from jaxtyping import Array, Float

from jaxllama.model.linear import Linear, column_parallel, row_parallel
from jaxllama.model.module import InStage, Scope, on_mesh
from jaxllama.model.sites import HIDDEN, Tap


class MLP(InStage):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.gate = Linear(scope / "gate")
        self.up = Linear(scope / "up")
        self.down = Linear(scope / "down")

    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return self.run(x, Tap.idle())

    def run(self, x: Float[Array, "*batch dim"], tap: Tap) -> Float[Array, "*batch dim"]:
        gate, up = column_parallel(x, self.gate, self.up)
        hidden = tap.split(HIDDEN, self.backend.gated(gate, up), self.config, "ffn")
        return row_parallel(hidden, self.down)
