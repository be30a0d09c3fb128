import functools

import pytest
from family_models import options
from torch_models import random_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's folder, and the transformers model in it, which no test may change."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        return folder, random_model(folder, options(family))

    return make
