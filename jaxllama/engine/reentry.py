"""Refuses a call to a model from inside its own step, which would wait for itself."""

import contextlib
import threading
import traceback
from collections.abc import Iterator

from jaxllama.errors import SettingError

ENGINE_THREAD = "jaxllama-engine"


class ReentryGuard(threading.local):
    _is_tracing = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around anything that runs a user's hook or processor on this thread."""
        before, self._is_tracing = self._is_tracing, True
        try:
            yield
        finally:
            self._is_tracing = before

    def check(self, has_callbacks: bool) -> None:
        if self._is_tracing or (has_callbacks and _is_in_callback()):
            raise SettingError(
                "A hook or logits_processor has called the model, whose step is waiting for it. "
                "Make that call beforehand, and give the hook its result."
            )


def _is_in_callback() -> bool:
    """XLA runs a callback on the engine's thread, or on one of its own, where JAX calls first."""
    *_, (outermost, _) = traceback.walk_stack(None)
    began_in_jax = outermost.f_globals.get("__name__", "").startswith("jax.")
    return began_in_jax or threading.current_thread().name == ENGINE_THREAD
