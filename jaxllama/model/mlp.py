"""A block's MLP: one SwiGLU network, or a mixture of experts of which each token takes a few."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.model.layers import Linear, column_parallel, local_matmuls
from jaxllama.model.lora import Adaptable, add_grouped_low_rank
from jaxllama.model.module import BlockPart, Module, ParamScope, on_mesh, refuse_own_call
from jaxllama.model.sites import HIDDEN, ROUTER, HookPoints
from jaxllama.ops import Routing
from jaxllama.ops.experts import count

_MATRICES = "gate", "up", "down"


class MLP(BlockPart):
    """A dense layer has `gate`, `up` and `down`. A sparse one has `router`, `experts` and perhaps
    `shared`. Stages share a program, so where their layers differ it has both."""

    def __init__(self, scope: ParamScope, sparse: tuple[bool, ...]) -> None:
        super().__init__(scope)
        self.sparse = sparse  # for each stage
        if not all(sparse):
            self.gate, self.up, self.down = (Linear(scope / name) for name in _MATRICES)
        if (moe := self.config.moe) and any(sparse):
            self.router = Linear(scope / "router")
            self.experts = Experts(scope / "experts")
            if moe.shared_ffn_dim:
                self.shared = SharedExpert(scope / "shared")

    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return self.run(x, HookPoints())

    def run(self, x: Float[Array, "*batch dim"], hooks: HookPoints) -> Float[Array, "*batch dim"]:
        for part, is_sparse in ((HIDDEN, False), (ROUTER, True)):
            if hooks.uses(part) and is_sparse not in self.sparse:
                raise SettingError(
                    "An edit has put a layer of the other kind here, which has no site "
                    f"{part[1:]}. Use the site mlp."
                )
        # Zeros give zeros, so each stage passes them to the kind of layer that it does not have.
        terms = []
        if not all(self.sparse):
            terms += [_swiglu(self, "mlp", sharding.by_stage(self.sparse, 0, x), hooks)]
        if any(self.sparse):
            terms += self._mixture(sharding.by_stage(self.sparse, x, 0), hooks)
        total = self.backend.sum_shards(sum(terms[1:], terms[0]), "ffn")
        return total if any(self.sparse) else self.down.add_bias(total)

    def _mixture(self, x: Float[Array, "*batch dim"], hooks: HookPoints) -> list[Array]:
        """This device's part of the routed experts' output, and of the shared one's."""
        moe = self.config.moe
        assert moe is not None
        for name in ("router", "experts", "shared"):
            refuse_own_call(getattr(self, name, None), f"mlp.{name}")
        (logits,) = local_matmuls(x, self.router)
        _check_count("mlp.router", logits.shape[-1], moe.n_experts)
        logits = hooks.apply(ROUTER, logits).reshape(-1, moe.n_experts)
        flat = x.reshape(-1, x.shape[-1])
        routed = self.experts.run(flat, self.backend.route(flat, logits, moe)).reshape(x.shape)
        if not moe.shared_ffn_dim:
            return [routed]
        return [routed, _swiglu(self.shared, "mlp.shared", x, HookPoints())]


class SharedExpert(Module):
    """The one that every token takes."""

    def __init__(self, scope: ParamScope) -> None:
        super().__init__(scope)
        self.gate, self.up, self.down = (Linear(scope / name) for name in _MATRICES)


def _swiglu(owner: MLP | SharedExpert, path: str, x: Array, hooks: HookPoints) -> Array:
    """This device's part of the output, without the bias of `down`."""
    for name in _MATRICES:
        refuse_own_call(getattr(owner, name), f"{path}.{name}")
    config, axis = owner.config, owner.down.weight.axes[-1]
    hidden = owner.backend.gated(*column_parallel(x, owner.gate, owner.up))
    hidden = hooks.apply_sharded(HIDDEN, sharding.zero_padding(hidden, config, axis), config, axis)
    return local_matmuls(hidden, owner.down)[0]


class GroupedLinear(Adaptable):
    """A matrix for each expert: (experts, out, in)."""


class Experts(Module):
    """The routed experts. Each takes all the tokens that chose it, however many those are."""

    def __init__(self, scope: ParamScope) -> None:
        super().__init__(scope)
        self.gate, self.up, self.down = (GroupedLinear(scope / name) for name in _MATRICES)

    def run(self, x: Float[Array, "tokens dim"], routing: Routing) -> Float[Array, "tokens dim"]:
        """This device's part of the output: that of its own experts, or of its share of each."""
        stack_axis, _, width_axis = self.down.weight.axes
        held = sharding.splits(self.config, self.backend.mesh.shape["tensor"])[stack_axis].width
        for name in _MATRICES:
            refuse_own_call(layer := getattr(self, name), f"mlp.experts.{name}")
            _check_count(f"mlp.experts.{name}", count(layer.tensor("weight")), held)
        (experts, weights), inputs = routing, x[:, None]
        if sharding.RULES[stack_axis]:
            experts -= sharding.shard_index(stack_axis) * held
        if self.config.moe and self.config.moe.routing == "sigmoid":
            inputs, weights = inputs * weights[..., None], jnp.ones_like(weights)
        hidden = self.backend.gated(*_grouped_matmuls(inputs, experts, self.gate, self.up))
        if sharding.RULES[width_axis]:
            hidden = sharding.zero_padding(hidden, self.config, width_axis)
        return self.backend.combine(_grouped_matmuls(hidden, experts, self.down)[0], weights)


def _check_count(name: str, found: int, expected: int) -> None:
    """A token would get zeros from an expert that an edit has cut off."""
    if found != expected:
        raise SettingError(
            f"{name} has {found} experts on a device, where the config calls for {expected}. Give "
            "it the shape that it was loaded with. To keep tokens from an expert, set its logit "
            "to -inf with a hook on the router."
        )


def _grouped_matmuls(
    x: Array, experts: Int[Array, "tokens top_k"], *layers: GroupedLinear
) -> list[Array]:
    stacks = [layer.tensor("weight") for layer in layers]
    bases = layers[0].backend.grouped_matmul(x, experts, stacks)
    return [add_grouped_low_rank(x, experts, *pair) for pair in zip(layers, bases, strict=True)]
