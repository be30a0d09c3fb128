import jax
import pytest

from jaxllama.engine.runner import Runner
from jaxllama.engine.stored_programs import LOADED_EVENT


@pytest.fixture
def plans(monkeypatch):
    """Every step that any model launches, as it comes."""
    seen, launch = [], Runner.launch

    def note(self, plan, *arguments):
        seen.append(plan)
        return launch(self, plan, *arguments)

    monkeypatch.setattr(Runner, "launch", note)
    return seen


@pytest.fixture
def compiles():
    """Gains an item whenever JAX compiles anything, or fetches it from disk."""
    events = []

    def note(event, *_, **__):
        if event in ("/jax/core/compile/backend_compile_duration", LOADED_EVENT):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)
