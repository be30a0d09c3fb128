"""The CPU's back end with one order of arithmetic for each token, whatever else is in its batch.

XLA picks the order of a sum, and what it fuses, by an array's shape. So it is left only the steps
that can round in just one way, such as adding two arrays, and kernels do all the rest.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.distributed import sharding
from jaxllama.ops.backend import Backend, Factors, Rotation
from jaxllama.ops.common import with_reference
from jaxllama.ops.cpu import kernel, like
from jaxllama.ops.cpu.backend import CpuBackend
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReproducibleBackend(CpuBackend):
    reproducible = True  # which makes the matmuls of many tokens round as those of a few do

    def attend_paged(
        self,
        qkv: Sequence[Array],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Array, LayerCache]:
        # Decoding's kernel takes each query by itself.
        rows = rows._replace(decoding=jnp.ones_like(rows.decoding))
        return super().attend_paged(qkv, cache, rows, window, angles)

    def attend(self, q: Array, k: Array, v: Array, window: Window | None = None) -> Array:
        rounded = super().as_cached

        def plain(q: Array, k: Array, v: Array, window: Window | None) -> Array:
            k, v = rounded(k, v)
            return self._attend_in_blocks(q, k, v, window)

        return with_reference(self._attend_forward, plain)(q, k, v, window)

    def as_cached(self, k: Array, v: Array) -> Sequence[Array]:
        """Leaves them to `attend`, whose temporary cache rounds them just as the real one does."""
        return k, v

    def _temporary_cache(self, k: Array) -> tuple[LayerCache, Ragged]:
        cache, rows = super()._temporary_cache(k)
        return jax.tree.map(jnp.zeros_like, self._layer_cache(cache.keys.shape)), rows

    def sum_shards(self, x: Array, axis: str) -> Array:
        # Between processes, the order of an all-reduce follows an element's place in the array.
        # Nor are the terms rounded to `dtype`, since XLA is free to leave that out.
        parts = sharding.join_shards(x, axis).reshape(*x.shape[:-1], -1, x.shape[-1])
        return functools.reduce(operator.add, jnp.unstack(parts, axis=-2))

    def center(self, x: Array) -> Array:
        plain = super().center
        fast = with_reference(lambda x: kernel("center", like(x))(x), plain)
        # Outside `shard_map`, x may lie on any devices.
        return (fast if sharding.in_shard_map() else plain)(x)

    def normalize_shards(self, x: Array, axis: str, split: sharding.Split, eps: float) -> Array:
        whole = sharding.join_unpadded(x, axis, split)
        return sharding.own_share(self.rms_norm(whole, jnp.ones(whole.shape[-1]), eps), axis, split)

    def scaled(self, x: Array, factor: float) -> Array:
        # XLA may fuse a multiplication with the sum that follows, and so round once or twice.
        def fast(x: Array) -> Array:
            return kernel("scale", like(x))(x, factor=np.float32(factor))

        plain = functools.partial(super().scaled, factor=factor)
        return x if factor == 1 else with_reference(fast, plain)(x)

    def rotation(self, angles: Array, gain: float) -> Rotation:
        call = kernel("cos_and_sin", [like(angles)] * 2)
        return Rotation(*call(angles, gain=np.float32(gain)))

    def add_low_rank_rows(self, rows: Array, ids: Array, factors: Factors) -> Array:
        a, b, scale = factors
        narrow = jnp.take(a.T, ids, axis=0, mode="clip")
        return self.add_low_rank(narrow, [rows], [(jnp.eye(len(a)), b, scale)])[0]

    def logprobs_of(self, logits: Array, ids: Array) -> Array:
        return jnp.take_along_axis(self.log_softmax(logits), ids[..., None], -1)[..., 0]

    def with_reverse_mode(self) -> Backend:
        """Gradients are promised nothing, so training keeps the faster kernels."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return CpuBackend(**fields).with_reverse_mode()
