"""Arranges each shard's int4 columns in whole groups of `GROUP`, which is all that kernels take.

A shard's edge may cut a stored group, and GPTQ's act-order scatters groups over the columns. Each
shard sorts its columns by group and pads each group, and the input is gathered to match. So the
weights are the same on every mesh.
"""

import dataclasses

import numpy as np

from jaxllama.distributed.sharding import Parameter
from jaxllama.ops.quantized import GROUP
from jaxllama.utils.arithmetic import round_up


@dataclasses.dataclass(frozen=True)
class Regrouping:
    orders: np.ndarray  # (stages, shards, columns): the shard's own column, or -1 for padding
    groups: np.ndarray  # (stages, shards, columns / GROUP): the stored group, or -1
    gathers: bool  # whether the input must be gathered, and not just padded

    @classmethod
    def of(
        cls, parameter: Parameter, stored_groups: list[np.ndarray | None]
    ) -> "Regrouping | None":
        """From each stage's group of each column. None for int8, which has no groups."""
        if all(groups is None for groups in stored_groups):
            return None
        width = parameter.local_shape[1]
        spans = [parameter.part(shard)[1] for shard in range(parameter.shards)]
        owned = [np.zeros(0, int) if g is None else g[s] for g in stored_groups for s in spans]
        plans = [_sort_and_pad(groups) for groups in owned]
        size = max(round_up(width, GROUP), *map(len, plans))
        orders, groups = np.full((2, len(plans), size), -1, np.int32)
        gathers = False
        for i, (plan, own) in enumerate(zip(plans, owned, strict=True)):
            orders[i, : len(plan)], groups[i, : len(plan)] = plan, own[plan]
            # A padded head's input is not zero, so it cannot share a group with real columns.
            in_place = np.array_equal(plan[: len(own)], np.arange(len(own)))
            gathers |= not in_place or (len(own) < width and len(own) % GROUP > 0)
        shape = (len(stored_groups), parameter.shards, -1)
        return cls(orders.reshape(shape), groups[:, ::GROUP].reshape(shape), gathers)

    def at(self, stage: int, shard: int) -> tuple[np.ndarray, np.ndarray]:
        return self.orders[stage, shard], self.groups[stage, shard]


def _sort_and_pad(groups: np.ndarray) -> np.ndarray:
    _, counts = np.unique(groups, return_counts=True)
    padding = -counts % GROUP
    plan = np.full(len(groups) + padding.sum(), -1)
    shifts = np.repeat(np.cumsum(padding) - padding, counts)
    plan[np.arange(len(groups)) + shifts] = np.argsort(groups, kind="stable")
    return plan
