"""Builds the quantised weights that the kernels' tests multiply."""

from jaxllama.ops.quantized import Int4Weight, Int8Weight


def pack(codes, scales, zeros=None, *, columns=None, gains=None, tiled=False):
    """int4 if there are zero points, and else int8."""
    if zeros is None:
        weight = Int8Weight.pack(codes, scales, gains)
    else:
        weight = Int4Weight.pack(codes, scales, zeros, columns)
    return weight.tile() if tiled else weight
