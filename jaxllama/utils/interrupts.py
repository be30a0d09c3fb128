"""Makes Ctrl-C take effect where it is safe, and not get lost."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

_RETRY_S = 0.05


@contextlib.contextmanager
def uninterrupted(by: signal.Signals = signal.SIGINT) -> Iterator[None]:
    """A Ctrl-C, or another signal, during the block takes effect when the block ends."""
    usual = signal.getsignal(by)
    # Python raises KeyboardInterrupt only in the main thread, and only from a handler of its own.
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    pressed = []
    signal.signal(by, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(by, usual)
        if pressed:
            signal.raise_signal(by)


@contextlib.contextmanager
def repeat_lost_interrupts() -> Iterator[None]:
    """Repeats a Ctrl-C that lands where Python can only print it and go on.

    That is common, because JAX has a callback that runs after every garbage collection.
    """
    usual = sys.unraisablehook

    def repeat(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            # Later, or it would be raised in this hook and be lost again.
            threading.Timer(_RETRY_S, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(unraisable)

    sys.unraisablehook = repeat
    try:
        yield
    finally:
        sys.unraisablehook = usual
