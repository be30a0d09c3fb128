"""A quantised matrix as every reader, and the quantiser, gives it."""

import dataclasses

import numpy as np

from jaxllama.checkpoint.base import LazyTensor


@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """int8 is `codes * scales`, with int8 codes and a float32 scale for each row.

    int4 is `(codes - zeros[:, groups] / 8) * scales[:, groups]`, with codes from 0 to 15 in uint8,
    float16 scales and uint8 zero points. Groups may have any size and lie in any order.
    """

    codes: LazyTensor  # (out, in): one for each weight, however the file packs them
    scales: LazyTensor  # (out, 1) or (out, number of groups)
    zeros: LazyTensor | None = None  # None for int8
    groups: np.ndarray | None = None  # (in,): each column's group; None for int8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4
