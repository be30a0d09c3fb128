import os
from pathlib import Path

import pytest
from hypothesis import settings

# Must be set before JAX starts; processes that the tests launch inherit it.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
# Many tests load the same tiny models. They share compiled programs, but not the user's.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parent.parent / ".pytest_cache" / "xla")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def licensed_data():
    """The folder of files whose licences keep them out of this repository."""
    folder = os.environ.get("JAXLLAMA_TEST_DATA")
    if not folder:
        pytest.skip("JAXLLAMA_TEST_DATA is not set")
    return Path(folder)
