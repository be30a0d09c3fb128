import pytest

from jaxllama.engine.model_runner import ModelRunner


@pytest.fixture
def plans(monkeypatch):
    """Every step that any model launches, as it comes."""
    seen, launch = [], ModelRunner.launch

    def note(self, plan, *arguments):
        seen.append(plan)
        return launch(self, plan, *arguments)

    monkeypatch.setattr(ModelRunner, "launch", note)
    return seen
