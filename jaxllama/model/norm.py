"""RMSNorm and LayerNorm over the stream, and the RMS norm of queries and keys."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllama.distributed import sharding
from jaxllama.model.lora import Adaptable


class Norm(Adaptable):
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        x = jnp.asarray(x, jnp.float32)
        if self.config.norm == "layer":
            x = self.backend.center(x)
        x, bias = self.backend.rms_norm(x, self._gain, self.config.norm_eps), self.tensor("bias")
        return x if bias is None else x + bias

    def after_adding(self, x: Array, branch: Array) -> tuple[Array, Array]:
        """`x + branch`, and its norm."""
        if self.config.norm == "layer" or self.tensor("bias") is not None:
            total = x + branch
            return total, self(total)
        return self.backend.add_and_norm(x, branch, self._gain, self.config.norm_eps)

    @property
    def _gain(self) -> Array:
        weight = self.tensor("weight")
        return jnp.ones(self.config.dim) if weight is None else weight


class QKNorm(Adaptable):
    """Over each head, or over all heads at once, as its weight's axis says."""

    def run(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        """On this device's heads."""
        gain, (axis,), eps = self.tensor("weight"), self.weight.axes, self.config.norm_eps
        if sharding.RULES[axis] and self.backend.mesh.shape["tensor"] > 1:
            split = sharding.local_split(self.config, axis)
            return self.backend.normalize_shards(x, axis, split, eps) * gain
        groups = x.reshape(*x.shape[:-1], -1, len(gain))
        return self.backend.rms_norm(groups, gain, eps).reshape(x.shape)
