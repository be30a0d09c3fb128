"""A bitmask is a row of 32-bit words, in which bit `t % 32` of word `t // 32` allows token `t`."""

from collections.abc import Iterable

import numpy as np

from jaxllama.utils.arithmetic import ceil_div


def bitmask_words(vocab_size: int) -> int:
    return ceil_div(vocab_size, 32)


def is_allowed(bitmask: np.ndarray, token: int) -> bool:
    return bool(bitmask[token // 32] >> token % 32 & 1)


def allow(bitmasks: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        bitmasks.view(np.uint32)[..., token // 32] |= np.uint32(1 << token % 32)


def ban(bitmasks: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        bitmasks.view(np.uint32)[..., token // 32] &= ~np.uint32(1 << token % 32)
