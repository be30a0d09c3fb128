import pytest
from support import load


@pytest.fixture(scope="module")
def shared():
    return load()


@pytest.fixture
def llm(shared):
    shared.set_adapter(None)
    return shared
