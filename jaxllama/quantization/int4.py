"""int4: a weight is `(code - zero / 8) * scale`, with a scale and a zero point for each group of a
row's columns. GPTQ's and AWQ's matrices are read into this format too.

Stored groups may have any size and order, but kernels take only runs of `GROUP` columns. A shard's
edge may cut a group, and GPTQ's act-order scatters groups over the columns. So each shard sorts its
columns by group and pads each group, and the input is gathered to match. The weights are then the
same on every mesh.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxllama.config import ParamSpec
from jaxllama.distributed.sharding import RULES, Parameter, copy_block, join_blocks
from jaxllama.ops.quantized import GROUP, ZERO_STEPS, Int4Weight
from jaxllama.quantization import rounding
from jaxllama.quantization.base import Arrays, ArraySpec, QuantFormat
from jaxllama.quantization.int8 import Int8
from jaxllama.utils.arithmetic import round_up

_ALL = (slice(None),)  # of an array with one axis


class Int4(QuantFormat):
    name = "int4"
    bits = 4
    arrays: ClassVar = {
        "codes": ArraySpec(("out", "in"), "uint8", nibbles=True),
        "scales": ArraySpec(("out", "groups"), "float16"),
        "zeros": ArraySpec(("out", "groups"), "uint8"),
        "groups": ArraySpec(("in",), "int32", is_group_index=True),
    }
    group_size = GROUP

    def for_vocabulary(self) -> QuantFormat:
        # The logits read the output matrix directly, so its errors do not average out.
        return Int8()

    def column_arrays(self, spec: ParamSpec, matrix: Any) -> dict[str, np.ndarray]:
        return {"groups": _even_groups(matrix.shape[1])}

    def quantize(
        self, rows: np.ndarray, shared: Arrays, importance: Callable[[], np.ndarray]
    ) -> dict[str, np.ndarray]:
        codes, scales, zeros = rounding.to_int4(rows, importance())
        return {"codes": codes, "scales": scales, "zeros": zeros}

    def dequantize(self, arrays: Arrays, rows: slice, columns: slice) -> np.ndarray:
        groups = arrays["groups"][_ALL][columns]
        scales, zeros = (arrays[key][rows, :][:, groups] for key in ("scales", "zeros"))
        codes = arrays["codes"][rows, columns].astype(np.float32)
        return (codes - zeros / np.float32(ZERO_STEPS)) * scales

    def fingerprinted(self, arrays: Arrays) -> Iterator[np.ndarray]:
        # A mesh cuts the groups and numbers them anew, so each column gets its group's digest.
        groups = _group_bytes(arrays["scales"][:, :], arrays["zeros"][:, :])
        digests = np.array([xxhash.xxh3_64_intdigest(group) for group in groups], "<u8")
        yield digests[arrays["groups"][_ALL]]

    def pack(self, arrays: Arrays) -> Int4Weight:
        return Int4Weight.pack(**arrays)

    def shard_reader(
        self, parameter: Parameter, stages: Sequence[Arrays | None]
    ) -> Callable[[int, int], Int4Weight]:
        layout = _regroup(parameter, [s["groups"][_ALL] if s else None for s in stages])
        height, width = parameter.local_shape

        def read(stage: int, shard: int) -> Int4Weight:
            order, groups = layout.orders[stage, shard], layout.groups[stage, shard]
            rows, columns = parameter.part(shard)
            local: dict[str, np.ndarray] = {
                "codes": np.zeros((height, max(width, len(order))), np.uint8),
                "scales": np.zeros((height, len(groups)), np.float16),
                "zeros": np.zeros((height, len(groups)), np.uint8),
            }
            if (stored := stages[stage]) and groups.max() >= 0 and rows.stop > rows.start:
                copy_block(local["codes"], stored["codes"], (rows, columns))
                real = np.flatnonzero(groups >= 0)
                span = slice(int(groups[real].min()), int(groups.max()) + 1)
                for key in ("scales", "zeros"):
                    own = stored[key][rows, span][:, groups[real] - span.start]
                    local[key][: len(own), real] = own
            if layout.gathers:
                local |= {"codes": local["codes"][:, order], "columns": order[None]}
            return self.pack(local)

        return read

    def unshard(
        self, name: str, parameter: Parameter, shards: Sequence[Int4Weight]
    ) -> dict[str, Any]:
        shards = [jax.tree.map(np.asarray, shard.untile()) for shard in shards]
        (height, width), each = parameter.sizes, shards[0].scales.shape[1]
        groups, codes, spans = np.zeros(width, np.int32), [], []
        for i, (shard, (rows, columns)) in enumerate(zip(shards, parameter.parts, strict=True)):
            places = np.arange(columns.stop - columns.start)  # of the shard's columns in its codes
            if shard.columns is not None:
                order = shard.columns[0]
                places[order[order >= 0]] = np.flatnonzero(order >= 0)
            first = i * each if RULES[parameter.axes[1]] else 0
            groups[columns] = first + places // GROUP
            nibbles = np.concatenate([shard.codes & 15, shard.codes >> 4], axis=-1)
            codes.append(nibbles.reshape(shard.rows, -1).take(places, axis=1))
            spans.append((rows, slice(first, first + each)))
        shape = height, spans[-1][1].stop
        scales = join_blocks(name, shape, spans, [shard.scales for shard in shards])
        zeros = join_blocks(name, shape, spans, [shard.zeros for shard in shards])
        kept, groups = _merged_groups(scales, zeros, groups)
        return {
            "codes": join_blocks(name, (height, width), parameter.parts, codes),
            "scales": scales[:, kept],
            "zeros": zeros[:, kept],
            "groups": groups,
        }

    def shard_bytes(self, parameter: Parameter) -> int:
        layout = _regroup(parameter, [_even_groups(parameter.sizes[1])])
        rows, columns = parameter.local_shape[0], layout.orders.shape[-1]
        # Each group has a two-byte scale and a one-byte zero point.
        return rows * (columns // 2 + columns // GROUP * 3) + layout.gathers * 4 * columns

    def random(
        self, parameter: Parameter, shard: Any, draw: Callable[[Any], jax.Array], bound: float
    ) -> Int4Weight:
        layout = _regroup(parameter, [_even_groups(parameter.sizes[1])])
        order = jnp.asarray(layout.orders[0])[shard]
        codes = (jnp.round(draw(order) / bound * 7) + 8).astype(jnp.uint8)
        scales = jnp.full((len(codes), len(order) // GROUP), bound / 7, jnp.float16)
        zeros = jnp.full(scales.shape, 8 * ZERO_STEPS, jnp.uint8)
        return Int4Weight.pack(codes, scales, zeros, order[None] if layout.gathers else None)


class _Layout(NamedTuple):
    orders: np.ndarray  # (stages, shards, columns): the shard's own column, or -1 for padding
    groups: np.ndarray  # (stages, shards, columns / GROUP): the stored group, or -1
    gathers: bool  # whether the input must be gathered, and not just padded


def _even_groups(width: int) -> np.ndarray:
    return np.arange(width, dtype=np.int32) // GROUP


def _regroup(parameter: Parameter, stored_groups: list[np.ndarray | None]) -> _Layout:
    """Arranges each shard's columns in whole groups, given each stage's group of each column."""
    width, spans = parameter.local_shape[1], [columns for _, columns in parameter.parts]
    owned = [np.zeros(0, int) if g is None else g[s] for g in stored_groups for s in spans]
    # A stack's hundreds of experts nearly always have the same groups.
    distinct = {groups.tobytes(): groups for groups in owned}
    planned = {key: _sort_and_pad(groups) for key, groups in distinct.items()}
    plans = [planned[groups.tobytes()] for groups in owned]
    size = max(round_up(width, GROUP), *map(len, plans))
    orders, groups = np.full((2, len(plans), size), -1, np.int32)
    gathers = False
    for i, (plan, own) in enumerate(zip(plans, owned, strict=True)):
        orders[i, : len(plan)], groups[i, : len(plan)] = plan, own[plan]
        # A padded head's input is not zero, so it cannot share a group with real columns.
        in_place = np.array_equal(plan[: len(own)], np.arange(len(own)))
        gathers |= not in_place or (len(own) < width and len(own) % GROUP > 0)
    shape = (len(stored_groups), parameter.shards, -1)
    return _Layout(orders.reshape(shape), groups[:, ::GROUP].reshape(shape), gathers)


def _sort_and_pad(groups: np.ndarray) -> np.ndarray:
    _, counts = np.unique(groups, return_counts=True)
    padding = -counts % GROUP
    plan = np.full(len(groups) + padding.sum(), -1)
    shifts = np.repeat(np.cumsum(padding) - padding, counts)
    plan[np.arange(len(groups)) + shifts] = np.argsort(groups, kind="stable")
    return plan


def _merged_groups(
    scales: np.ndarray, zeros: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The groups to keep, and each column's index among them.

    `_regroup` cut the stored groups at the shards' edges and into `GROUP` columns. The parts of
    one are recognised by their equal scales and zero points.
    """
    values, firsts = _group_bytes(scales, zeros), dict[bytes, int]()
    merged = np.zeros(len(values), np.int32)
    for group in np.unique(groups):
        merged[group] = firsts.setdefault(values[group], group)
    kept, groups = np.unique(merged[groups], return_inverse=True)
    return kept, groups.astype(np.int32)


def _group_bytes(scales: np.ndarray, zeros: np.ndarray) -> list[bytes]:
    columns = zip(np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T), strict=True)
    return [scale.tobytes() + zero.tobytes() for scale, zero in columns]
