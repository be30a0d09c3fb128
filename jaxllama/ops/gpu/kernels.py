"""The operations that have a GPU kernel, and the tile sizes that are tried for each."""

import enum
import math
from typing import NamedTuple

import numpy as np

SMALLEST_TILE = 16  # rows, and terms of a sum, in a matmul on tensor cores
HOPPER = 90  # an H100's compute capability


class Tiles(NamedTuple):
    """How a kernel's work is cut up. Its result does not depend on this, but for rounding.

    A size of 0 is one that the kernel does not have.
    """

    rows: int = 0  # of queries or of a matrix, in one program
    tokens: int = 0  # of a matmul, in one program
    splits: int = 0  # of each sum of a matmul, in one program
    depth: int = 0  # terms of a sum, or elements, that a program takes at a time
    programs: int = 0  # attention splits long rows' keys to make about this many more
    warps: int = 4
    stages: int = 1  # iterations of a loop whose loads are under way at once
    capability: int = 0  # of the card, such as 90. The back end fills it in

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._replace(capability=0)._asdict().items() if size}


class Kernel(enum.StrEnum):
    ROW_ATTENTION = "attention of one token"
    BATCH_ATTENTION = "attention of a batch"
    PREFILL_ATTENTION = "attention of a prompt"
    CUDNN = "cuDNN's attention over whole rows"
    CACHE_WRITE = "RoPE and the cache's write"
    NORM = "residual and norm"
    GATED = "gated activation"
    KEEP_BEST = "top-k and top-p"
    MATMUL_1 = "matmul of one token"
    MATMUL_32 = "matmul of up to 32 tokens"
    MATMUL_128 = "matmul of up to 128 tokens"
    MATMUL_256 = "matmul of up to 256 tokens"
    INT8_1 = "int8 matmul of one token"
    INT8_32 = "int8 matmul of up to 32 tokens"
    INT8_128 = "int8 matmul of up to 128 tokens"
    INT8_256 = "int8 matmul of up to 256 tokens"
    INT4_1 = "int4 matmul of one token"
    INT4_32 = "int4 matmul of up to 32 tokens"
    INT4_128 = "int4 matmul of up to 128 tokens"
    INT4_256 = "int4 matmul of up to 256 tokens"
    INT4_PREFILL = "int4 matmul of a prompt"
    ROUTE = "choice of experts"
    EXPERTS_1 = "grouped matmul of one token"
    EXPERTS_32 = "grouped matmul of up to 32 tokens"
    EXPERTS_256 = "grouped matmul of up to 256 tokens"
    EXPERTS_PREFILL = "grouped matmul of a prompt"
    EXPERTS_INT8_1 = "grouped int8 matmul of one token"
    EXPERTS_INT8_32 = "grouped int8 matmul of up to 32 tokens"
    EXPERTS_INT8_256 = "grouped int8 matmul of up to 256 tokens"
    EXPERTS_INT8_PREFILL = "grouped int8 matmul of a prompt"
    EXPERTS_INT4_1 = "grouped int4 matmul of one token"
    EXPERTS_INT4_32 = "grouped int4 matmul of up to 32 tokens"
    EXPERTS_INT4_256 = "grouped int4 matmul of up to 256 tokens"
    EXPERTS_INT4_PREFILL = "grouped int4 matmul of a prompt"
    EXPERTS_LORA = "grouped matmul of LoRA's factors"


# By the weights' format, the most tokens that each kernel serves. XLA takes those beyond.
ByFormat = dict[str | None, dict[Kernel, float]]
MATMULS: ByFormat = {
    None: {
        Kernel.MATMUL_1: 1,
        Kernel.MATMUL_32: 32,
        Kernel.MATMUL_128: 128,
        Kernel.MATMUL_256: 256,
    },
    "int8": {Kernel.INT8_1: 1, Kernel.INT8_32: 32, Kernel.INT8_128: 128, Kernel.INT8_256: 256},
    "int4": {
        Kernel.INT4_1: 1,
        Kernel.INT4_32: 32,
        Kernel.INT4_128: 128,
        Kernel.INT4_256: 256,
        Kernel.INT4_PREFILL: math.inf,
    },
}
# The same for stacks of experts, where XLA would need a loop.
GROUPED_MATMULS: ByFormat = {
    None: {
        Kernel.EXPERTS_1: 1,
        Kernel.EXPERTS_32: 32,
        Kernel.EXPERTS_256: 256,
        Kernel.EXPERTS_PREFILL: math.inf,
    },
    "int8": {
        Kernel.EXPERTS_INT8_1: 1,
        Kernel.EXPERTS_INT8_32: 32,
        Kernel.EXPERTS_INT8_256: 256,
        Kernel.EXPERTS_INT8_PREFILL: math.inf,
    },
    "int4": {
        Kernel.EXPERTS_INT4_1: 1,
        Kernel.EXPERTS_INT4_32: 32,
        Kernel.EXPERTS_INT4_256: 256,
        Kernel.EXPERTS_INT4_PREFILL: math.inf,
    },
}
EXPERT_KERNELS = (
    Kernel.ROUTE,
    *(kernel for kernels in GROUPED_MATMULS.values() for kernel in kernels),
    Kernel.EXPERTS_LORA,
)

Choices = tuple[tuple[Kernel, Tiles], ...]  # the others are left to the reference

# These fit the shared memory of every card.
_CANDIDATES = {
    # Attention's loads follow those of the page table, so they run ahead only from 5 stages on.
    Kernel.ROW_ATTENTION: (
        Tiles(rows=16, depth=64, programs=256, stages=5),
        Tiles(rows=16, depth=32, programs=512, warps=2, stages=3),
    ),
    Kernel.BATCH_ATTENTION: (
        Tiles(rows=16, depth=64, programs=512, stages=5),
        Tiles(rows=16, depth=32, programs=1024, warps=2, stages=3),
        Tiles(rows=16, depth=64, programs=1024, stages=3),
    ),
    Kernel.PREFILL_ATTENTION: (Tiles(rows=64, depth=32, stages=5),),
    Kernel.CUDNN: (Tiles(),),  # which it ignores
    Kernel.CACHE_WRITE: (Tiles(depth=2048),),
    Kernel.NORM: (Tiles(depth=4096, warps=8),),
    Kernel.GATED: (Tiles(depth=1024),),
    Kernel.KEEP_BEST: (Tiles(depth=4096, warps=8),),
    Kernel.MATMUL_1: (
        Tiles(rows=16, tokens=2, splits=4, depth=128, stages=4),
        Tiles(rows=8, tokens=1, splits=8, depth=64, stages=5),
    ),
    Kernel.MATMUL_32: (
        Tiles(rows=32, tokens=32, splits=2, depth=64, stages=6),
        Tiles(rows=64, tokens=16, depth=128, stages=5),
    ),
    Kernel.MATMUL_128: (
        Tiles(rows=64, tokens=64, depth=128, stages=3),
        Tiles(rows=32, tokens=32, splits=2, depth=64, stages=6),
    ),
    Kernel.MATMUL_256: (Tiles(rows=64, tokens=128, depth=64, stages=4),),
    Kernel.INT8_1: (
        Tiles(rows=16, tokens=1, splits=8, depth=128, warps=8, stages=4),
        Tiles(rows=8, tokens=1, splits=8, depth=128, stages=4),
    ),
    Kernel.INT8_32: (
        Tiles(rows=32, tokens=32, splits=2, depth=128, stages=4),
        Tiles(rows=64, tokens=16, depth=256, stages=4),
    ),
    Kernel.INT8_128: (
        Tiles(rows=64, tokens=64, depth=128, stages=4),
        Tiles(rows=32, tokens=32, splits=2, depth=128, stages=4),
    ),
    Kernel.INT8_256: (
        Tiles(rows=64, tokens=128, depth=64, stages=4),
        Tiles(rows=128, tokens=128, depth=64, warps=8, stages=4),
    ),
    Kernel.INT4_1: (
        Tiles(rows=8, tokens=1, depth=4096),
        Tiles(rows=4, tokens=1, depth=2048, warps=2),
        Tiles(rows=4, tokens=1, depth=1024, warps=1),
    ),
    Kernel.INT4_32: (
        Tiles(rows=32, tokens=32, splits=2, depth=128, stages=4),
        Tiles(rows=32, tokens=16, splits=4, depth=128, warps=8, stages=3),
    ),
    Kernel.INT4_128: (
        Tiles(rows=64, tokens=32, depth=128, stages=4),
        Tiles(rows=64, tokens=64, depth=128, stages=4),
    ),
    Kernel.INT4_256: (Tiles(rows=64, tokens=64, depth=128, stages=4),),
    Kernel.INT4_PREFILL: (
        Tiles(rows=128, tokens=128, depth=64, warps=8, stages=3),
        Tiles(rows=64, tokens=256, depth=64, warps=8, stages=3),
    ),
}
# An expert may get one token of a step or hundreds, by the model. These have rising room for them.
_FLOAT = (
    Tiles(rows=64, tokens=16, depth=128, stages=4),
    Tiles(rows=64, tokens=64, depth=128, stages=3),
    Tiles(rows=64, tokens=128, depth=64, stages=4),
)
_INT8 = (
    Tiles(rows=64, tokens=16, depth=256, stages=4),
    Tiles(rows=64, tokens=64, depth=128, stages=4),
    Tiles(rows=128, tokens=128, depth=64, warps=8, stages=4),
)
_INT4 = (
    Tiles(rows=64, tokens=16, depth=128, stages=4),
    Tiles(rows=64, tokens=64, depth=128, stages=4),
    Tiles(rows=128, tokens=128, depth=64, warps=8, stages=3),
)
_CANDIDATES |= {
    Kernel.ROUTE: (Tiles(tokens=1, depth=8192),),
    Kernel.EXPERTS_1: _CANDIDATES[Kernel.MATMUL_1],
    Kernel.EXPERTS_32: (_FLOAT[0], Tiles(rows=32, tokens=8, splits=2, depth=128, stages=4)),
    Kernel.EXPERTS_256: _FLOAT[:2],
    Kernel.EXPERTS_PREFILL: _FLOAT[1:],
    Kernel.EXPERTS_INT8_1: _CANDIDATES[Kernel.INT8_1],
    Kernel.EXPERTS_INT8_32: (_INT8[0], Tiles(rows=32, tokens=8, splits=2, depth=256, stages=4)),
    Kernel.EXPERTS_INT8_256: _INT8[:2],
    Kernel.EXPERTS_INT8_PREFILL: _INT8[1:],
    Kernel.EXPERTS_INT4_1: _CANDIDATES[Kernel.INT4_1],
    Kernel.EXPERTS_INT4_32: (_INT4[0], Tiles(rows=32, tokens=8, splits=2, depth=128, stages=4)),
    Kernel.EXPERTS_INT4_256: _INT4[:2],
    Kernel.EXPERTS_INT4_PREFILL: _INT4[1:],
    Kernel.EXPERTS_LORA: (
        Tiles(rows=16, tokens=16, depth=64, stages=3),
        Tiles(rows=32, tokens=32, depth=32, stages=3),
    ),
}
# Hopper's tensor cores read these from shared memory. In other cards' registers they would spill.
_ALSO_FOR_HOPPER = {
    Kernel.PREFILL_ATTENTION: (
        Tiles(rows=128, depth=64, warps=8, stages=5),
        Tiles(rows=64, depth=64, stages=5),
    ),
    Kernel.MATMUL_128: (Tiles(rows=64, tokens=64, depth=128, stages=5),),
    Kernel.MATMUL_256: (Tiles(rows=128, tokens=128, depth=64, warps=8, stages=4),),
    Kernel.INT4_256: (Tiles(rows=64, tokens=128, depth=128, stages=4),),
    Kernel.INT4_PREFILL: (
        Tiles(rows=128, tokens=256, depth=128, warps=8, stages=3),
        Tiles(rows=128, tokens=128, depth=128, warps=8, stages=4),
    ),
    Kernel.EXPERTS_PREFILL: (Tiles(rows=128, tokens=128, depth=64, warps=8, stages=4),),
    Kernel.EXPERTS_INT4_PREFILL: (Tiles(rows=128, tokens=128, depth=128, warps=8, stages=4),),
}


def candidates(kernel: Kernel, dtype: np.dtype, capability: int = HOPPER) -> tuple[Tiles, ...]:
    """The first serves where none can be tried."""
    found = _CANDIDATES[kernel] + (_ALSO_FOR_HOPPER.get(kernel, ()) if capability == HOPPER else ())
    if dtype.itemsize == 2 or found[0].stages == 1:
        return found
    # float32 takes twice the room, and without tensor cores many more registers.
    return tuple(
        tiles._replace(
            rows=min(tiles.rows, max(tiles.rows // 4, SMALLEST_TILE)),
            tokens=min(tiles.tokens, 64),
            depth=32,
        )
        for tiles in found
    )


def untried(kernels: list[Kernel], dtype: np.dtype) -> Choices:
    return tuple((kernel, candidates(kernel, dtype)[0]) for kernel in kernels)
