"""Imports large packages sooner."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """JAX and Flax make many objects and little garbage, which Python would keep searching."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this moves them, unsearched, to the oldest generation
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()
