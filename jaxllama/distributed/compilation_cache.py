"""Turns on JAX's persistent compilation cache, where its folder is safe to use."""

import os
import stat
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllama.distributed import hosts
from jaxllama.utils.files import cache_folder


def use_compilation_cache() -> None:
    """In our own folder, unless the user has given JAX one.

    Only process 0 writes it. If the others could not read it, process 0 would skip a compile in
    which they wait for its share of XLA's autotuning, for up to a day.
    """
    given = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    folder = given or str(cache_folder() / "xla")
    is_private = given is None and _make_private(Path(folder))
    is_private = all(hosts.gather(is_private))  # all must use it, or none
    if hosts.count() > 1 and not _is_shared(folder):
        if any(hosts.gather(bool(given))):
            warnings.warn(
                f"Not every process sees {folder}, so compiled programs are not kept. Set "
                "JAX_COMPILATION_CACHE_DIR to a folder that all hosts share.",
                stacklevel=1,
            )
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
    elif is_private:
        jax.config.update("jax_compilation_cache_dir", folder)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _make_private(folder: Path) -> bool:
    """Its files are run as code, so a folder that others could have filled is not used."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
            return False
        folder.chmod(status.st_mode & 0o700)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _is_shared(folder: str) -> bool:
    folders = hosts.gather(folder)
    if any("://" in each for each in folders):  # a bucket
        return len(set(folders)) == 1
    return hosts.is_shared(Path(folder))
