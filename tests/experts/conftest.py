import functools

import pytest
from expert_models import write_converted


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda config: write_converted(tmp_path_factory.mktemp("moe"), config))
