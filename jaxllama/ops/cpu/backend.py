"""The CPU's back end. It calls the C++ kernels, and takes their gradients from the reference."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllama.config import MoE
from jaxllama.distributed import sharding
from jaxllama.ops import experts as routed
from jaxllama.ops import paged_attention
from jaxllama.ops.backend import Backend, Factors, Rotation, Weight
from jaxllama.ops.common import einsum, with_backward, with_reference, with_transpose
from jaxllama.ops.cpu import kernel, like, thread_count
from jaxllama.ops.experts import Routing, Stack
from jaxllama.ops.paged_attention import LayerCache, Ragged, Window
from jaxllama.ops.quantized import Grouped, Int4Weight, Int8Weight, Quantized, arranges_input

FLOATS = "bfloat16", "float16", "float32"  # that the kernels read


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

    def attend_paged(
        self,
        qkv: Sequence[Array],
        cache: LayerCache,
        rows: Ragged,
        window: Window | None = None,
        angles: Rotation | None = None,
    ) -> tuple[Array, LayerCache]:
        qkv = self._rotated(qkv, angles)
        pools = jax.tree.leaves(cache)
        results = [like(x) for x in (qkv[0], *pools)]
        integers = (x.astype(jnp.int32) for x in (rows.table, rows.offset, rows.size, rows.start))
        inputs = [*qkv, *integers, rows.decoding, jnp.int32(window.size if window else 0)]
        in_place = {len(inputs) + i: 1 + i for i in range(len(pools))}
        call, chunked = kernel("attention", results, in_place), bool(window and window.chunked)
        out, *pools = call(*inputs, *pools, chunked=chunked, **self._choice)
        return out, LayerCache(*pools)

    def attend(self, q: Array, k: Array, v: Array, window: Window | None = None) -> Array:
        if window or not self.reverse_mode:  # the faster backward pass reads every key
            return super().attend(q, k, v, window)

        def forward(q: Array, k: Array, v: Array) -> Array:
            return self._attend_forward(q, k, v, None)

        function = jax.custom_vjp(forward)
        function.defvjp(lambda *qkv: (out := forward(*qkv), (*qkv, out)), _attention_backward)
        return function(q, k, v)

    def _attend_forward(self, q: Array, k: Array, v: Array, window: Window | None) -> Array:
        flat = [jax.lax.collapse(x, 0, 2) for x in (q, k, v)]
        return self.attend_paged(flat, *self._temporary_cache(k), window)[0].reshape(q.shape)

    def new_cache(self, shape: tuple[int, ...], layers: int) -> list[LayerCache]:
        """Its memory is taken from the system only as it is written."""
        shapes, tree = jax.tree.flatten([self._layer_cache(shape)] * layers)
        return jax.tree.unflatten(tree, kernel("allocate", shapes)())

    def matmul(self, x: Array, weights: Sequence[Weight]) -> list[Array]:
        """The kernels skip rows of x that are all zero, which makes padding nearly free."""
        x, outputs = x.astype(jnp.float32), []
        # Neighbours that take the same input share a call.
        for _, alike in itertools.groupby(weights, _input_kind):
            group: list[Any] = list(alike)
            if _is_tiled(group[0]):
                outputs += self._multiply_codes(x, group)
            elif not isinstance(group[0], Quantized) and self._has_kernel_for(group[0]):
                outputs += self._multiply_floats(x, group)
            else:
                outputs += super().matmul(x, group)
        return outputs

    def _has_kernel_for(self, weight: Array) -> bool:
        return weight.dtype == self.dtype

    def _multiply_floats(self, x: Array, weights: list[Array]) -> list[Array]:
        def fast(x: Array, weights: list[Array]) -> list[Array]:
            return self._float_kernel(x, None, weights)

        def backward(changes: list[Array], x: Array, weights: list[Array]) -> Any:
            call, rounded = kernel("matmul_transposed", like(x)), x.astype(weights[0].dtype)
            d_x = sum(call(y, w, **self._choice) for y, w in zip(changes, weights, strict=True))
            sums = (einsum("...o,...i->oi", y, rounded.astype(jnp.float32)) for y in changes)
            return d_x, [d_w.astype(rounded.dtype) for d_w in sums]

        if self.reverse_mode:
            return with_backward(fast, backward)(x, weights)
        return with_reference(fast, super().matmul)(x, weights)

    def _multiply_codes(self, x: Array, weights: list[Grouped]) -> list[Array]:
        def fast(x: Array, weights: list[Grouped]) -> list[Array]:
            return self._quantized_kernel(x, None, weights)

        def plain(x: Array, weights: list[Grouped]) -> list[Array]:
            return [w.matmul_arranged(x, self.dtype) for w in weights]

        return with_reference(fast, plain)(weights[0].arrange_input(x), weights)

    def _float_kernel(self, x: Array, experts: Array | None, weights: list[Array]) -> list[Array]:
        form = {"dtype": weights[0].dtype.name, "reproducible": self.reproducible}
        rows = [w.shape[-2] for w in weights]
        return _multiply("matmul", x, weights, rows, experts, variant=self.variant, **form)

    def _quantized_kernel(
        self, x: Array, experts: Array | None, weights: list[Grouped]
    ) -> list[Array]:
        bits = np.int32(4 if isinstance(first := weights[0], Int4Weight) else 8)
        # Gains make a few inputs far larger than the rest, which int8 would then blur.
        form = {"bits": bits, "fine_inputs": getattr(first, "gains", None) is not None}
        arrays, rows = [a for w in weights for a in _kernel_arrays(w)], [w.rows for w in weights]
        return _multiply("quantized_matmul", x, arrays, rows, experts, **form, **self._choice)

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
                multiply = with_reference(self._grouped_codes, multiply)
            elif not isinstance(group[0], Quantized) and group[0].dtype.name in FLOATS:
                if self.reverse_mode:
                    multiply = with_backward(self._float_kernel, self._grouped_backward)
                else:
                    multiply = with_reference(self._float_kernel, multiply)
            outputs += multiply(x, experts, group)
        return outputs

    def _grouped_codes(self, x: Array, experts: Array, stacks: list[Grouped]) -> list[Array]:
        return self._quantized_kernel(routed.arrange_input(x, experts, stacks[0]), experts, stacks)

    def _grouped_backward(
        self, changes: list[Array], x: Array, experts: Array, stacks: list[Array]
    ) -> tuple[Array, None, list[Array]]:
        """An adapter's factors are stacks too. XLA drops the gradients of those that are frozen."""

        def gradient(change: Array, stack: Array, of_stack: bool) -> Array:
            result = jax.ShapeDtypeStruct((stack if of_stack else x).shape, jnp.float32)
            form = {"dtype": stack.dtype.name, "n_experts": np.int32(len(stack))}
            call = kernel("grouped_gradient", result)
            return call(x, change, stack, experts, variant=self.variant, of_stack=of_stack, **form)

        pairs = list(zip(changes, stacks, strict=True))
        d_x = functools.reduce(jnp.add, (gradient(y, w, of_stack=False) for y, w in pairs))
        return d_x, None, [gradient(y, w, of_stack=True).astype(w.dtype) for y, w in pairs]

    def combine(self, outputs: Array, weights: Array) -> Array:
        def fast(outputs: Array, weights: Array) -> Array:
            result = jax.ShapeDtypeStruct((len(outputs), outputs.shape[2]), jnp.float32)
            return kernel("combine", result)(outputs, weights)

        return with_reference(fast, super().combine)(outputs, weights)

    def take_rows(self, table: Weight, ids: Array, width: int) -> Array:
        # XLA's gather on the CPU converts a whole 16-bit table first.
        def fast(table: Array, ids: Array) -> Array:
            result = jax.ShapeDtypeStruct((*ids.shape, width), table.dtype)
            return kernel("take_rows", result)(table, ids).astype(jnp.float32)

        plain = functools.partial(super().take_rows, width=width)
        take = plain if isinstance(table, Quantized) else with_reference(fast, plain)
        return take(table, ids.astype(jnp.int32))

    def repack(self, weight: Quantized) -> Quantized:
        return weight.tile() if isinstance(weight, Int4Weight | Int8Weight) else weight

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        def fast(x: Array, gain: Array) -> Array:
            return kernel("rms_norm", like(x))(x, gain.astype(jnp.float32), eps=np.float32(eps))

        plain = functools.partial(super().rms_norm, eps=eps)
        # Outside `shard_map`, x may lie on any devices.
        return (with_reference(fast, plain) if sharding.in_shard_map() else plain)(x, gain)

    def add_and_norm(self, x: Array, branch: Array, gain: Array, eps: float) -> tuple[Array, Array]:
        def fast(x: Array, branch: Array, gain: Array) -> tuple[Array, Array]:
            call = kernel("add_and_norm", (like(x), like(x)))
            return call(x, branch, gain.astype(jnp.float32), eps=np.float32(eps))

        plain = functools.partial(super().add_and_norm, eps=eps)
        return with_reference(fast, plain)(x, branch, gain)

    def gated(self, gate: Array, up: Array) -> Array:
        def fast(gate: Array, up: Array) -> Array:
            return kernel("gating", like(up))(gate, up, variant=self.variant)

        return with_reference(fast, super().gated)(gate, up)

    def rotate(self, arrays: Sequence[Array], cos: Array, sin: Array) -> list[Array]:
        def fast(arrays: Sequence[Array], cos: Array, sin: Array) -> list[Array]:
            return list(kernel("rotate", [like(x) for x in arrays])(cos, sin, *arrays))

        if self.reverse_mode:
            return with_transpose(fast, lambda g, cos, sin: fast(g, cos, -sin))([*arrays], cos, sin)
        return with_reference(fast, super().rotate)(arrays, cos, sin)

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

    def keep_best(self, scores: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
        return kernel("keep_best", like(weights))(scores, weights, top_k, top_p)

    def widens_for_gradient(self, weight: Weight) -> bool:
        return isinstance(weight, Quantized)


def _multiply(
    name: str, x: Array, arrays: list[Array], rows: list[int], experts: Array | None, **form: Any
) -> list[Array]:
    """Calls a matmul's kernel. `arrays` hold the weights, which are stacks if there are experts."""
    batch, n_experts = x.shape[:-1], 0
    if experts is not None:
        batch, n_experts, arrays = experts.shape, len(arrays[0]), [*arrays, experts]
        if x.shape[:-1] not in (batch, (batch[0], 1)):
            raise ValueError(f"Inputs of shape {x.shape} do not match experts of shape {batch}.")
    results = [jax.ShapeDtypeStruct((*batch, count), jnp.float32) for count in rows]
    return list(kernel(name, results)(x, *arrays, n_experts=np.int32(n_experts), **form))


def _is_tiled(w: Weight) -> bool:
    return isinstance(w, Grouped) and w.tiled


def _input_kind(w: Weight) -> str:
    """Weights of one kind take the same input, and can share a kernel's call."""
    if not isinstance(w, Quantized):
        return w.dtype.name
    return f"own {id(w)}" if arranges_input(w) else w.format


def _kernel_arrays(w: Grouped) -> tuple[Array, ...]:
    if isinstance(w, Int4Weight):
        return w.codes, w.scales, w.zeros
    return w.codes, w.scales


def _attention_backward(kept: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, Array]:
    """Makes the scores again, and never transposes them as the reference's derivative would."""
    (q, k, v, out), d_out = jax.lax.optimization_barrier((kept, d_out))
    (batch, width, kv_heads, dim), shape = k.shape, q.shape
    q, k, v, out, d_out = (
        x.swapaxes(1, 2).reshape(batch, kv_heads, -1, dim) for x in (q, k, v, out, d_out)
    )
    visible = jnp.arange(width) <= jnp.arange(q.shape[2])[:, None] % width
    scores = einsum("bhqd,bhkd->bhqk", q * dim**-0.5, k)
    weights = jax.nn.softmax(jnp.where(visible, scores, paged_attention.HIDDEN))
    d_weights = einsum("bhqd,bhkd->bhqk", d_out, v) - (d_out * out).sum(-1, keepdims=True)
    d_scores = weights * d_weights * dim**-0.5
    d_q = einsum("bhqk,bhkd->bhqd", d_scores, k).reshape(batch, shape[2], width, dim)
    d_k, d_v = (
        jnp.moveaxis(einsum("bhdq,bhqk->bhdk", x.swapaxes(2, 3), y), 3, 1)
        for x, y in ((q, d_scores), (d_out, weights))
    )
    return d_q.swapaxes(1, 2), d_k, d_v
