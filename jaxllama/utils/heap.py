"""Gives the C heap's free memory back to the system."""

import ctypes

_SMALL_MODEL = 2**26  # parameters, whose work frees too little to repay a walk through the heap


def trim_heap(n_params: int) -> None:
    """glibc would keep what parsing a tokenizer, quantising or compiling has freed."""
    if n_params > _SMALL_MODEL and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
