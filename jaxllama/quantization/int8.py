"""int8: a weight is `code * scale`, with a float32 scale for each row.

The embedding and the output matrix are also multiplied by a gain for each column.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.config import ParamSpec
from jaxllama.distributed.sharding import Parameter
from jaxllama.ops.quantized import GROUP, Int8Weight
from jaxllama.quantization import rounding
from jaxllama.quantization.base import Arrays, ArraySpec, QuantFormat
from jaxllama.utils.arithmetic import round_up

_SAMPLE_ROWS = 64


class Int8(QuantFormat):
    name = "int8"
    bits = 8
    arrays: ClassVar = {
        "codes": ArraySpec(("out", "in"), "int8"),
        "scales": ArraySpec(("out", 1), "float32"),
        "gains": ArraySpec((1, "in"), "float32", vocabulary_only=True),
    }

    def column_arrays(self, spec: ParamSpec, matrix: Any) -> dict[str, np.ndarray]:
        """A gain is its column's size in a sample of rows. An embedding has a few columns that are
        ten times the rest, and they would otherwise set every row's scale."""
        if "vocab" not in spec.axes:
            return {}
        starts = range(0, matrix.shape[0], max(_SAMPLE_ROWS, matrix.shape[0] // 16))
        sample = np.concatenate([matrix[i : i + _SAMPLE_ROWS, :] for i in starts])
        with np.errstate(all="ignore"):  # rounding finds and names weights that are not finite
            sizes = np.sqrt(np.square(sample, dtype=np.float64).mean(0, keepdims=True))
            gains = np.nan_to_num(sizes / np.median(sizes), nan=1, posinf=1)
        return {"gains": gains.clip(0.5, 64).astype(np.float32)}

    def quantize(
        self, rows: np.ndarray, shared: Arrays, importance: Callable[[], np.ndarray]
    ) -> dict[str, np.ndarray]:
        if "gains" in shared:
            rows = rows.astype(np.float32) / shared["gains"]
        codes, scales = rounding.to_int8(rows)
        return {"codes": codes, "scales": scales}

    def dequantize(self, arrays: Arrays, rows: slice, columns: slice) -> np.ndarray:
        values = arrays["codes"][rows, columns].astype(np.float32) * arrays["scales"][rows, :]
        return values * arrays["gains"][:, columns] if "gains" in arrays else values

    def pack(self, arrays: Arrays) -> Int8Weight:
        return Int8Weight.pack(**arrays)

    def unpack(self, weight: Int8Weight) -> Arrays:
        return {**super().unpack(weight), "codes": weight.untile().codes.reshape(weight.rows, -1)}

    def shard_bytes(self, parameter: Parameter) -> int:
        rows, columns = parameter.local_shape
        return super().shard_bytes(parameter) + rows * (-columns % GROUP)

    def random(
        self, parameter: Parameter, shard: Any, draw: Callable[[Any], jax.Array], bound: float
    ) -> Int8Weight:
        rows, columns = parameter.local_shape
        codes = jnp.round(draw(jnp.arange(round_up(columns, GROUP))) / bound * 127)
        scales = jnp.full((rows, 1), bound / 127, jnp.float32)
        gains = jnp.ones((1, columns), jnp.float32) if "vocab" in parameter.axes else None
        return Int8Weight.pack(codes.astype(jnp.int8), scales, gains)
