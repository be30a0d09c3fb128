import pytest

from jaxllama.engine.runner import Runner


@pytest.fixture
def plans(monkeypatch):
    """Every step that any model launches, as it comes."""
    seen, launch = [], Runner.launch

    def note(self, plan, *arguments):
        seen.append(plan)
        return launch(self, plan, *arguments)

    monkeypatch.setattr(Runner, "launch", note)
    return seen
