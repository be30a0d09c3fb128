"""Arithmetic on sizes: rounding them up to static shapes, and measuring a shared prefix."""

import os
from collections.abc import Sequence


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def leading_bits(size: int, bits: int) -> int:
    """Rounds down to a number with only this many significant bits."""
    dropped = max(0, size.bit_length() - bits)
    return size >> dropped << dropped


def bucket(size: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `size`. Past the last, they double."""
    return next((b for b in buckets if b >= size), None) or bucket(size, (2 * buckets[-1],))


def shared_length(a: Sequence[int] | str, b: Sequence[int] | str) -> int:
    """How many tokens two rows, or characters two texts, have in common at their start."""
    return len(os.path.commonprefix([a, b]))  # type: ignore[list-item]  # noqa: RUF071
