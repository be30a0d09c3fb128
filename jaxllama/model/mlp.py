"""The SwiGLU feed-forward layer."""

from jaxtyping import Array, Float

from jaxllama.distributed import sharding
from jaxllama.model.linear import Linear, column_parallel, row_parallel
from jaxllama.model.module import InStage, Scope, on_mesh, refuse_own_call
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
        for name in ("gate", "up", "down"):
            refuse_own_call(getattr(self, name), f"mlp.{name}")
        gate, up = column_parallel(x, self.gate, self.up)
        hidden = sharding.zero_padding(self.backend.gated(gate, up), self.config, "ffn")
        return row_parallel(tap.split(HIDDEN, hidden, self.config, "ffn"), self.down)
