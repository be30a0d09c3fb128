"""Ends work in other threads once nobody waits for it. A thread cannot be stopped, so it asks."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

_scope: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancellation")


class Cancelled(Exception):
    """Nobody sees it, since whoever began the work has left."""


@contextlib.contextmanager
def cancel_scope() -> Iterator[None]:
    """Leaving it cancels what `asyncio.to_thread`, which passes the context on, began inside."""
    token = _scope.set(left := threading.Event())
    try:
        yield
    finally:
        left.set()
        _scope.reset(token)


def check_cancelled() -> None:
    """For long work to call between its parts. Outside a scope it does nothing."""
    if (left := _scope.get(None)) and left.is_set():
        raise Cancelled
