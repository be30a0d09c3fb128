"""The operations that have a GPU kernel, and the tile sizes that are tried for each."""

import enum

import numpy as np

from jaxllama.ops.gpu.pallas import SMALLEST_TILE, Tiles


class Kernel(enum.StrEnum):
    ROW_ATTENTION = "attention of one token"
    BATCH_ATTENTION = "attention of a batch"
    PREFILL_ATTENTION = "attention of a prompt"
    CUDNN = "cuDNN's attention over whole rows"
    CACHE_WRITE = "RoPE and the cache's write"
    NORM = "residual and norm"
    FEW_INT4 = "int4 matmul of up to 16 tokens"
    MORE_INT4 = "int4 matmul of up to 64 tokens"


INT4_KERNELS = (Kernel.FEW_INT4, Kernel.MORE_INT4)

Choices = tuple[tuple[Kernel, Tiles], ...]  # the others are left to the reference

_DECODE = (
    Tiles(depth=64, programs=512),
    Tiles(depth=128, programs=256, stages=2),
    Tiles(depth=32, programs=1024, warps=2),
)
_CANDIDATES = {
    Kernel.ROW_ATTENTION: _DECODE,
    Kernel.BATCH_ATTENTION: _DECODE,
    # Blocks of 64 keys would spill registers on an A100.
    Kernel.PREFILL_ATTENTION: (
        Tiles(rows=128, depth=32, warps=8),
        Tiles(rows=128, depth=32, warps=8, stages=5),
        Tiles(rows=64, depth=32, stages=2),
    ),
    Kernel.CUDNN: (Tiles(),),  # which it ignores
    Kernel.CACHE_WRITE: (Tiles(),),
    Kernel.NORM: (Tiles(warps=8),),
    Kernel.FEW_INT4: (
        Tiles(rows=32, depth=256, stages=4),
        Tiles(rows=64, depth=256, programs=512),
        Tiles(rows=16, depth=256, stages=4),
    ),
    Kernel.MORE_INT4: (
        Tiles(rows=64, depth=256, programs=128),
        Tiles(rows=128, depth=128, programs=256, warps=8),
        Tiles(rows=32, depth=256),
    ),
}


def candidates(kernel: Kernel, dtype: np.dtype) -> tuple[Tiles, ...]:
    """The first serves where none can be tried."""
    if dtype.itemsize == 2:
        return _CANDIDATES[kernel]
    # float32 takes twice the room, and without tensor cores many more registers.
    return tuple(
        tiles._replace(rows=max(tiles.rows // 4, SMALLEST_TILE), depth=max(tiles.depth // 4, 32))
        for tiles in _CANDIDATES[kernel]
    )


def untried(kernels: list[Kernel], dtype: np.dtype) -> Choices:
    return tuple((kernel, candidates(kernel, dtype)[0]) for kernel in kernels)
