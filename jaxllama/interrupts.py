"""Keeps Ctrl-C out of short work that must not stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C during the block takes effect when the block ends."""
    usual = signal.getsignal(signal.SIGINT)
    # Python raises KeyboardInterrupt only in the main thread, and only from a handler of its own.
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed:
            signal.raise_signal(signal.SIGINT)
