"""Where an adapter's tensors lie on the mesh: padded and split as the base's are."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllama.checkpoint import placement
from jaxllama.checkpoint.unsharding import unshard
from jaxllama.config import ModelConfig
from jaxllama.distributed import sharding

RANK = "rank"


@dataclasses.dataclass(frozen=True)
class Layout:
    config: ModelConfig
    mesh: Mesh
    axes: tuple[str, ...]
    staged: bool

    def spread(self, tensors: Sequence[np.ndarray], dtype: np.dtype) -> jax.Array:
        """From one tensor for each stage, all of one shape."""
        return placement.place_arrays(self._parameter(tensors[0].shape), tensors, dtype, self.mesh)

    def collect(self, array: jax.Array) -> list[np.ndarray]:
        """The inverse of `spread`."""
        return placement.collect_arrays(self._parameter_of(array), array)

    def check_even(self, name: str, array: jax.Array) -> None:
        """Refuses an array that `collect` would not tell all of."""
        unshard(name, self._parameter_of(array), placement.to_host(array))

    def _parameter_of(self, array: jax.Array) -> sharding.Parameter:
        return self._parameter((len(array) // self._stages, *array.shape[1:]))

    @property
    def _stages(self) -> int:
        return self.mesh.shape["stage"] if self.staged else 1

    def _parameter(self, shape: tuple[int, ...]) -> sharding.Parameter:
        """Only the rank is taken from `shape`, so it may be padded or not."""
        shards, sizes = self.mesh.shape["tensor"], self.config.axis_sizes()
        splits = sharding.parameter_splits(self.config, shards)
        if RANK in self.axes:
            sizes[RANK] = rank = shape[self.axes.index(RANK)]
            splits[RANK] = sharding.Split(rank, (slice(0, rank),) * shards)
        return sharding.Parameter(
            axes=self.axes,
            sizes=tuple(sizes[axis] for axis in self.axes),
            splits=tuple(splits[axis] for axis in self.axes),
            stored=(None,) * self._stages,
        )
