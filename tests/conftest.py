import os
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

# Must be set before JAX starts; processes that the tests launch inherit it.
_flags = [os.environ.get("XLA_FLAGS", ""), "--xla_force_host_platform_device_count=8"]
# Compiling is most of the tests' time, and these cut it to a third. The notebooks and the manual's
# examples run without them.
_flags.append("--xla_backend_optimization_level=0")
if metadata.version("jaxlib").startswith("0.10."):
    _flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(_flags)
# Many tests load the same tiny models. They share compiled programs, but not the user's.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(
    Path(__file__).parent.parent / ".pytest_cache" / "xla"
)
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


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Two Meta folders: a model of 9 layers, and its first layer, which agrees with it often."""
    from checkpoint.checkpoint_files import random_meta_weights, write_meta

    folder, first = tmp_path_factory.mktemp("family"), random_meta_weights()
    deep, rng = dict(first), np.random.default_rng(1)
    for layer in range(1, 9):
        for name, weight in first.items():
            if name.startswith("layers.0."):
                spread = 0.02 if ".wo." in name or ".w2." in name else 0.2
                own = name.replace(".0.", f".{layer}.")
                deep[own] = rng.normal(0, spread, weight.shape).astype(np.float32)
    return write_meta(folder / "deep", deep, 2, n_layers=9), write_meta(folder / "small", first, 1)


@pytest.fixture
def compiles():
    """Gains an item whenever JAX compiles anything, or fetches it from disk."""
    import jax

    from jaxllama.engine.stored_programs import LOADED_EVENT

    events = []

    def note(event, *_, **__):
        if event in ("/jax/core/compile/backend_compile_duration", LOADED_EVENT):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)
