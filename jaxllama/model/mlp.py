"""A block's MLP: one SwiGLU network, or a mixture of experts of which each token takes a few."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllama.distributed import sharding
from jaxllama.errors import SettingError
from jaxllama.hooks.sites import GATE, HIDDEN, ROUTER, HookPoints
from jaxllama.model.batched_lora import BatchedLoras
from jaxllama.model.context import ForwardContext
from jaxllama.model.layers import Linear, add_bias, column_parallel, row_parallel
from jaxllama.model.lora import Adaptable, add_grouped_low_rank
from jaxllama.model.module import Module, ParamScope, on_mesh
from jaxllama.model.own_modules import is_ours, refuse_own_call
from jaxllama.ops import Routing
from jaxllama.ops.experts import count

_MATRICES = "gate", "up", "down"
_INSTEAD_OF_EXPERTS = "Wrap the whole mlp or its router, or use an adapter."


class MLP(Module):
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
        return self.run(x, ForwardContext.current(x))

    def run(
        self, x: Float[Array, "*batch dim"], context: ForwardContext
    ) -> Float[Array, "*batch dim"]:
        # Zeros give zeros, so each stage passes them to the kind of layer that it does not have.
        terms = []
        if not all(self.sparse):
            dense = sharding.by_stage(self.sparse, 0, x)
            terms += [_swiglu(dense, self, "mlp", "ffn", context, context.hooks)]
        if any(self.sparse):
            terms += self._mixture(sharding.by_stage(self.sparse, x, 0), context)
        total = self.backend.sum_shards(sum(terms[1:], terms[0]), "ffn")
        return total if any(self.sparse) else add_bias(total, self.down)

    def _mixture(self, x: Float[Array, "*batch dim"], context: ForwardContext) -> list[Array]:
        """This device's part of the routed experts' output, and of the shared one's."""
        moe = self.config.moe
        assert moe is not None
        (logits,) = column_parallel(x, self, "mlp", context, router="all_experts")
        _check_count("mlp.router", logits.shape[-1], moe.n_experts)
        logits = context.hooks.apply(ROUTER, logits).reshape(-1, moe.n_experts)
        flat = x.reshape(-1, x.shape[-1])
        refuse_own_call(self.experts, "mlp.experts", _INSTEAD_OF_EXPERTS)
        routing = self.backend.route(flat, logits, moe)
        routed = self.experts.run(flat, routing, context.loras).reshape(x.shape)
        if not moe.shared_ffn_dim:
            return [routed]
        if is_ours(self.shared, SharedExpert):
            return [routed, self.shared.run(x, context)]
        return [routed, sharding.as_partial_sum(context.call("mlp.shared", self.shared, x), "ffn")]


class SharedExpert(Module):
    """The one that every token takes."""

    def __init__(self, scope: ParamScope) -> None:
        super().__init__(scope)
        self.gate, self.up, self.down = (Linear(scope / name) for name in _MATRICES)

    @on_mesh
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return self.backend.sum_shards(self.run(x, ForwardContext.current(x)), "shared_ffn")

    def run(self, x: Array, context: ForwardContext) -> Array:
        """This device's part of the output."""
        return _swiglu(x, self, "mlp.shared", "shared_ffn", context, HookPoints())


def _swiglu(
    x: Array, owner: Module, path: str, axis: str, context: ForwardContext, hooks: HookPoints
) -> Array:
    """This device's part of the output, without the bias of `down`."""
    config = owner.config
    gate, up = column_parallel(x, owner, path, context, gate=axis, up=axis)
    hidden = owner.backend.gated(hooks.apply_sharded(GATE, gate, config, axis), up)
    hidden = hooks.apply_sharded(HIDDEN, sharding.zero_padding(hidden, config, axis), config, axis)
    return row_parallel(hidden, owner, path, context, "down", axis)


class GroupedLinear(Adaptable):
    """A matrix for each expert: (experts, out, in)."""


class Experts(Module):
    """The routed experts. Each takes all the tokens that chose it, however many those are."""

    def __init__(self, scope: ParamScope) -> None:
        super().__init__(scope)
        self.gate, self.up, self.down = (GroupedLinear(scope / name) for name in _MATRICES)

    def run(
        self, x: Float[Array, "tokens dim"], routing: Routing, loras: BatchedLoras | None
    ) -> Float[Array, "tokens dim"]:
        """This device's part of the output: that of its own experts, or of its share of each."""
        stack_axis, _, width_axis = self.down.weight.axes
        held = sharding.splits(self.config, self.backend.mesh.shape["tensor"])[stack_axis].width
        for name in _MATRICES:
            refuse_own_call(
                layer := getattr(self, name), f"mlp.experts.{name}", _INSTEAD_OF_EXPERTS
            )
            _check_count(f"mlp.experts.{name}", count(layer.tensor("weight")), held)
        (experts, weights), inputs = routing, x[:, None]
        if sharding.RULES[stack_axis]:
            experts -= sharding.shard_index(stack_axis) * held
        if self.config.moe and self.config.moe.routing == "sigmoid":
            inputs, weights = inputs * weights[..., None], jnp.ones_like(weights)
        hidden = self.backend.gated(*self._matmuls(inputs, experts, loras, "gate", "up"))
        if sharding.RULES[width_axis]:
            hidden = sharding.zero_padding(hidden, self.config, width_axis)
        return self.backend.combine(self._matmuls(hidden, experts, loras, "down")[0], weights)

    def _matmuls(
        self, x: Array, experts: Int[Array, "tokens top_k"], loras: BatchedLoras | None, *names: str
    ) -> list[Array]:
        layers, own = [getattr(self, name) for name in names], x
        bases = self.backend.grouped_matmul(x, experts, [each.tensor("weight") for each in layers])
        if loras is not None:
            loras = loras._replace(slots=loras.slots.reshape(-1, 1))
            own = loras.unless_named(x)
        pairs = zip(layers, bases, strict=True)
        outputs = [add_grouped_low_rank(own, experts, *pair) for pair in pairs]
        if loras is None:
            return outputs
        paths = [f"mlp.experts.{name}" for name in names]
        return loras.add_to_experts(self.backend, x, experts, paths, outputs)


def _check_count(name: str, found: int, expected: int) -> None:
    """A token would get zeros from an expert that an edit has cut off."""
    if found != expected:
        raise SettingError(
            f"{name} has {found} experts on a device, where the config calls for {expected}. Give "
            "it the shape that it was loaded with. To keep tokens from an expert, set its logit "
            "to -inf with a hook on the router."
        )
