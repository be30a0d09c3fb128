import pytest

from jaxllama.engine.model_runner import ModelRunner


@pytest.fixture
def steps(monkeypatch):
    """Every step that any model launches, as it comes."""
    seen, launch = [], ModelRunner.execute_model

    def note(self, step, *arguments):
        seen.append(step)
        return launch(self, step, *arguments)

    monkeypatch.setattr(ModelRunner, "execute_model", note)
    return seen
