"""Keeps compiled programs on disk, where that is safe."""

import contextlib
import functools
import os
import secrets
import stat
import warnings
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as entries
from jax.experimental.compilation_cache import compilation_cache

from jaxllama.distributed import hosts
from jaxllama.utils.files import cache_folder


def use_compilation_cache() -> None:
    """In our own folder, unless the user has given JAX one.

    Only process 0 writes it. If the others could not read it, process 0 would skip a compile in
    which they wait for its share of XLA's autotuning, for up to a day.
    """
    _discard_damaged_entries()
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
    elif "://" not in folder and _is_writable(Path(folder)) and is_private:
        jax.config.update("jax_compilation_cache_dir", folder)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@functools.cache
def _discard_damaged_entries() -> None:
    """JAX writes an entry in place and never replaces one, so one that was cut short would stay.

    It has no public hook for this, and its warning does not say which entry it means.
    """
    read, write = entries.get_executable_and_time, entries.put_executable_and_time

    def read_or_discard(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:  # each decompressor has its own, and so has XLA
            # Only process 0 would write it again, and another's fault may be that host's alone.
            if hosts.index() > 0 or not _discard(key):
                raise
            return None, None

    def write_or_discard(key: str, *arguments: Any, **options: Any) -> None:
        try:
            write(key, *arguments, **options)
        except OSError:
            if not _discard(key):
                raise

    entries.get_executable_and_time = read_or_discard  # type: ignore[assignment]
    entries.put_executable_and_time = write_or_discard  # type: ignore[assignment]


def _discard(key: str) -> bool:
    """Whether there was such an entry, and it could be removed."""
    folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    try:
        Path(folder, f"{key}-cache").unlink()
    except OSError:
        return False
    return True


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
    return True


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _is_shared(folder: str) -> bool:
    """Whether every process sees a file that process 0 puts there."""
    folders = hosts.gather(folder)
    if any("://" in each for each in folders):  # a bucket
        return len(set(folders)) == 1

    def leave_mark() -> str:
        name = f"shared-{secrets.token_hex(8)}"
        if _is_writable(Path(folder)):
            with contextlib.suppress(OSError):
                Path(folder, name).touch()
        return name

    mark = Path(folder, hosts.from_first(leave_mark))
    seen = all(hosts.gather(os.access(mark, os.F_OK)))
    with contextlib.suppress(OSError):
        mark.unlink()
    return seen
