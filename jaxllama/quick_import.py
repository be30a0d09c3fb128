"""Imports large packages sooner."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """JAX and Flax make many objects and little garbage, which Python would keep searching."""
    if not gc.isenabled():  # by the user, or by another thread that is importing
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this moves them, unsearched, to the oldest generation
            gc.freeze()
            gc.unfreeze()
        gc.enable()
