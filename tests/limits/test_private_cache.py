"""The default folder of compiled programs, whose files are run, is its owner's alone."""

import os
import stat

import jax
import pytest

from jaxllama.distributed.compilation_cache import use_compilation_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # or it would be changed
    usual = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    (tmp_path / "jaxllama" / "xla").mkdir(parents=True)
    yield tmp_path / "jaxllama" / "xla"
    jax.config.update("jax_compilation_cache_dir", usual)


def test_it_is_made_private(folder):
    folder.chmod(0o775)
    use_compilation_cache()
    assert jax.config.jax_compilation_cache_dir == str(folder)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("cause", ["open to all", "another user's"])
def test_one_that_others_could_have_filled_is_not_used(folder, monkeypatch, cause):
    if cause == "open to all":
        folder.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    use_compilation_cache()
    assert jax.config.jax_compilation_cache_dir is None
