"""Rounding sizes up, so that they divide or take one of a few static shapes."""

from collections.abc import Sequence


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def bucket(size: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `size`. Past the last, they double."""
    return next((b for b in buckets if b >= size), None) or bucket(size, (2 * buckets[-1],))
