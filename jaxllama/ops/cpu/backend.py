"""The CPU's back end. It calls the C++ kernels, and in reverse mode those for their gradients."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.config import MoE
from jaxllama.distributed import sharding
from jaxllama.ops import experts as routed
from jaxllama.ops.backend import Backend, Factors, Rotation, Weight
from jaxllama.ops.batched_lora import LoraStack
from jaxllama.ops.common import with_backward, with_reference
from jaxllama.ops.cpu import kernel, like, thread_count
from jaxllama.ops.experts import Routing, Stack
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window
from jaxllama.ops.quantized import Packed, Quantized, arranges_input
from jaxllama.ops.sampling import Sampling

FLOATS = "bfloat16", "float16", "float32"  # that the kernels read
_LARGE_PASS = 2**17  # values in the residual stream


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuBackend(Backend):
    variant: str  # the instruction set

    @property
    def _choice(self) -> dict[str, str]:
        return {"variant": self.variant, "dtype": self.dtype.name}

    def describe(self) -> dict[str, Any]:
        return {
            "kernels": f"C++ ({self.variant}) on {thread_count()} threads",
            "cpu_kernels": self.variant,
            "cpu_threads": thread_count(),
        }

    def _differentiable(
        self, fast: Callable[..., Any], reference: Callable[..., Any]
    ) -> Callable[..., Any]:
        """For a `fast` that has its own backward pass, which serves only in reverse mode."""
        return fast if self.reverse_mode else with_reference(fast, reference)

    def attend_paged(
        self,
        qkv: Sequence[Array],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Array, LayerCache]:
        pools = jax.tree.leaves(cache)
        results = [like(x) for x in (qkv[0], *pools)]
        integers = (x.astype(jnp.int32) for x in (rows.table, rows.offset, rows.size, rows.start))
        inputs = [*qkv, *integers, rows.decoding, jnp.int32(window.size if window else 0)]
        in_place = {len(inputs) + i: 1 + i for i in range(len(pools))}
        call, chunked = kernel("attention", results, in_place), bool(window and window.chunked)
        out, *pools = call(*inputs, *pools, *(angles or ()), chunked=chunked, **self._choice)
        return out, LayerCache(*pools)

    def attend(self, q: Array, k: Array, v: Array, window: Window | None = None) -> Array:
        def backward(change: Array, q: Array, k: Array, v: Array, window: Window | None) -> Any:
            call = kernel("attention_gradient", [like(x) for x in (q, k, v)])
            size, chunked = (window.size, window.chunked) if window else (0, False)
            return *call(q, k, v, change, jnp.int32(size), chunked=chunked, **self._choice), None

        fast = with_backward(self._attend_forward, backward)
        return self._differentiable(fast, self._attend_in_blocks)(q, k, v, window)

    def _attend_forward(self, q: Array, k: Array, v: Array, window: Window | None) -> Array:
        flat = [jax.lax.collapse(x, 0, 2) for x in (q, k, v)]
        return self.attend_paged(flat, *self._temporary_cache(k), window)[0].reshape(q.shape)

    def new_cache(self, shape: tuple[int, ...], layers: int) -> list[LayerCache]:
        """Its memory is taken from the system only as it is written."""
        shapes, tree = jax.tree.flatten([self._layer_cache(shape)] * layers)
        return jax.tree.unflatten(tree, kernel("allocate", shapes)())

    def matmul(self, x: Array, weights: Sequence[Weight]) -> list[Array]:
        """The kernels skip rows of x that are all zero, which makes padding nearly free."""

        def fast(x: Array, weights: list[Any]) -> list[Array]:
            arranged = weights[0].arrange_input(x) if _is_tiled(weights[0]) else x
            return self._multiply(arranged, None, weights)

        x, outputs = x.astype(jnp.float32), []
        # Neighbours that take the same input share a call.
        for _, alike in itertools.groupby(weights, _input_kind):
            group: list[Any] = list(alike)
            multiply = super().matmul
            if self._has_kernel_for(group[0]):
                multiply = self._differentiable(fast, multiply)
            outputs += multiply(x, group)
        return outputs

    def _has_kernel_for(self, weight: Weight) -> bool:
        if isinstance(weight, Quantized):
            return _is_tiled(weight)
        any_float = self.reproducible or self.reverse_mode
        return weight.dtype.name in (FLOATS if any_float else [self.dtype.name])

    def _multiply(self, x: Array, experts: Array | None, weights: list[Any]) -> list[Array]:
        """The kernels, for weights of one kind, which are stacks if there are experts."""
        first, batch = weights[0], x.shape[:-1] if experts is None else experts.shape
        if experts is not None and x.shape[:-1] not in (batch, (batch[0], 1)):
            raise ValueError(f"Inputs of shape {x.shape} do not match experts of shape {batch}.")
        is_float = not isinstance(first, Packed)
        form = {
            "variant": self.variant,
            "dtype": (first.dtype if is_float else self.dtype).name,
            "n_experts": np.int32(0 if experts is None else routed.count(first)),
        }
        packing = {
            "code": "" if is_float else first.code,
            "n_arrays": np.int32(len(_kernel_arrays(first))),
            "group_size": np.int32(getattr(first, "group_size", 0)),
        }
        # Gains make a few inputs far larger than the rest, which int8 would then blur.
        fine_inputs = getattr(first, "gains", None) is not None

        def forward(x: Array, chosen: list[Array], weights: list[Any]) -> list[Array]:
            results = [_floats(*batch, w.shape[-2] if is_float else w.rows) for w in weights]
            arrays = [a for w in weights for a in _kernel_arrays(w)]
            rounding = {"fine_inputs": fine_inputs, "reproducible": self.reproducible}
            call = kernel("matmul", results)
            return list(call(x, *arrays, *chosen, **packing, **rounding, **form))

        def backward(changes: list[Array], x: Array, chosen: list[Array], weights: Any) -> Any:
            """Each gradient has a call of its own, so XLA drops those that nothing uses."""
            pairs = list(zip(changes, weights, strict=True))
            arrays = [a for y, w in pairs for a in (y, *_kernel_arrays(w))]
            call = kernel("input_gradient", _floats(*batch, x.shape[-1]))
            d_x = call(*arrays, *chosen, **packing, **form)
            if d_x.shape != x.shape:  # a token's experts share its input
                d_x = d_x.sum(1, keepdims=True)
            if not is_float:
                return d_x, None, None
            d_weights = [
                kernel("weight_gradient", like(w))(x, y, *chosen, **form) for y, w in pairs
            ]
            return d_x, None, d_weights

        return with_backward(forward, backward)(x, jax.tree.leaves(experts), weights)

    def route(self, x: Array, logits: Array, moe: MoE) -> Routing:
        def fast(x: Array, logits: Array) -> Routing:
            results = [jax.ShapeDtypeStruct((len(x), moe.top_k), t) for t in ("int32", "float32")]
            return Routing(*kernel("route", results)(x, logits, routing=moe.routing))

        plain = functools.partial(super().route, moe=moe)
        return with_reference(fast, plain)(x.astype(jnp.float32), logits.astype(jnp.float32))

    def grouped_matmul(self, x: Array, experts: Array, stacks: Sequence[Stack]) -> list[Array]:
        """A token's result has the same bits whichever other tokens chose its expert."""
        x, experts, outputs = x.astype(jnp.float32), experts.astype(jnp.int32), []
        for _, alike in itertools.groupby(stacks, _input_kind):
            group: list[Any] = list(alike)
            multiply = super().grouped_matmul
            if _is_tiled(group[0]):
                multiply = self._differentiable(self._grouped_codes, multiply)
            elif not isinstance(group[0], Quantized) and group[0].dtype.name in FLOATS:
                multiply = self._differentiable(self._multiply, multiply)
            outputs += multiply(x, experts, group)
        return outputs

    def _grouped_codes(self, x: Array, experts: Array, stacks: list[Packed]) -> list[Array]:
        return self._multiply(routed.arrange_input(x, experts, stacks[0]), experts, stacks)

    def combine(self, outputs: Array, weights: Array) -> Array:
        def fast(outputs: Array, weights: Array) -> Array:
            return kernel("combine", _floats(len(outputs), outputs.shape[2]))(outputs, weights)

        return with_reference(fast, super().combine)(outputs, weights)

    def take_rows(self, table: Weight, ids: Array, width: int) -> Array:
        if self.reverse_mode and ids.size * width >= _LARGE_PASS:  # which begins here
            ids = _after_huge_pages(ids)
        return super().take_rows(table, ids, width)

    def _take_float_rows(self, table: Array, ids: Array) -> Array:
        # XLA's gather on the CPU converts a whole 16-bit table first.
        result = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.dtype)
        return kernel("take_rows", result)(table, ids.astype(jnp.int32)).astype(jnp.float32)

    def repack(self, weight: Quantized) -> Quantized:
        return weight.tile() if isinstance(weight, Packed) else weight

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        def forward(x: Array, gain: Array) -> Array:
            return kernel("rms_norm", like(x))(x, gain, eps=np.float32(eps))

        def backward(change: Array, x: Array, gain: Array) -> tuple[Array, ...]:
            call = kernel("norm_gradient", (like(x), like(gain)))
            return tuple(call(x, gain, change, variant=self.variant, eps=np.float32(eps)))

        plain = functools.partial(super().rms_norm, eps=eps)
        if not sharding.in_shard_map():  # x may lie on any devices
            return plain(x, gain)
        fast = with_backward(forward, backward)
        return self._differentiable(fast, plain)(x, gain.astype(jnp.float32))

    def add_and_norm(self, x: Array, branch: Array, gain: Array, eps: float) -> tuple[Array, Array]:
        def fast(x: Array, branch: Array, gain: Array) -> tuple[Array, Array]:
            call = kernel("add_and_norm", (like(x), like(x)))
            return call(x, branch, gain.astype(jnp.float32), eps=np.float32(eps))

        plain = functools.partial(super().add_and_norm, eps=eps)  # which calls our `rms_norm`
        return with_reference(fast, plain)(x, branch, gain)

    def gated(self, gate: Array, up: Array) -> Array:
        def forward(gate: Array, up: Array) -> Array:
            return kernel("gating", like(up))(gate, up, variant=self.variant)

        def backward(change: Array, gate: Array, up: Array) -> tuple[Array, ...]:
            call = kernel("gating_gradient", (like(gate), like(up)))
            return tuple(call(gate, up, change, variant=self.variant))

        return self._differentiable(with_backward(forward, backward), super().gated)(gate, up)

    def rotate(self, arrays: Sequence[Array], cos: Array, sin: Array) -> list[Array]:
        plain = super().rotate

        def forward(arrays: list[Array], cos: Array, sin: Array) -> list[Array]:
            return list(kernel("rotate", [like(x) for x in arrays])(cos, sin, *arrays))

        def backward(changes: list[Array], arrays: list[Array], cos: Array, sin: Array) -> Any:
            d_angles = jax.vjp(functools.partial(plain, arrays), cos, sin)[1](changes)
            return forward(changes, cos, -sin), *d_angles

        return self._differentiable(with_backward(forward, backward), plain)([*arrays], cos, sin)

    def add_low_rank(
        self, x: Array, outputs: Sequence[Array], factors: Sequence[Factors]
    ) -> list[Array]:
        def fast(x: Array, outputs: Sequence[Array], factors: Sequence[Factors]) -> list[Array]:
            in_place = {1 + i: i for i in range(len(outputs))}
            call = kernel("add_low_rank", [like(y) for y in outputs], in_place)
            form = {"variant": self.variant, "reproducible": self.reproducible}
            return list(call(x, *outputs, *jax.tree.leaves(factors), **form))

        arrays = jax.tree.map(lambda a: a.astype(jnp.float32), (x, outputs, factors))
        return with_reference(fast, super().add_low_rank)(*arrays)

    def add_batched_lora(
        self,
        x: Array,
        slots: Array,
        layer: Any,
        outputs: Sequence[Array],
        stacks: Sequence[LoraStack],
    ) -> list[Array]:
        in_place = {3 + i: i for i in range(len(outputs))}
        call = kernel("batched_lora", [like(y) for y in outputs], in_place)
        inputs = x.astype(jnp.float32), slots.astype(jnp.int32), jnp.int32(layer)
        return list(call(*inputs, *outputs, *jax.tree.leaves(stacks), variant=self.variant))

    def log_softmax(self, logits: Array) -> Array:
        def fast(logits: Array) -> Array:
            return kernel("log_softmax", like(logits))(logits, variant=self.variant)

        return with_reference(fast, super().log_softmax)(logits)

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        return kernel("top_k", (_floats(len(x), k), jax.ShapeDtypeStruct((len(x), k), "int32")))(x)

    def sample(self, logits: Array, raw: Array, sampling: Sampling) -> tuple[Array, Array]:
        """Each row pays only for what it asks for."""
        results = jax.ShapeDtypeStruct((len(logits),), "int32"), _floats(len(logits))
        return kernel("sample", results)(logits, raw, *sampling, variant=self.variant)

    def widens_for_gradient(self, weight: Weight) -> bool:
        return False


def _after_huge_pages(x: Array) -> Array:
    """x, once the program's temporaries will get huge pages, where Linux gives those on request.

    XLA maps one block for them, anew for each run, and its faults by small pages would take a sixth
    of a training step. The marker finds that block, since a small array may be put in an output.
    """
    marker = jax.ShapeDtypeStruct((64 << 20,), jnp.uint8)
    return kernel("huge_pages", (like(x), marker), {0: 0})(x)[0]


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _is_tiled(w: Weight) -> bool:
    return isinstance(w, Packed) and w.tiled


def _input_kind(w: Weight) -> str:
    """Weights of one kind take the same input, and can share a kernel's call."""
    if not isinstance(w, Quantized):
        return w.dtype.name
    return f"own {id(w)}" if arranges_input(w) else w.format


def _kernel_arrays(w: Array | Packed) -> tuple[Array, ...]:
    if not isinstance(w, Packed):
        return (w,)
    return w.codes, *(w.group_arrays() or {"scales": w.scales}).values()
