"""Keeps programs on disk under names that need no tracing.

JAX finds an entry of its own cache only from the traced and lowered program, which takes several
times as long as loading it. These files lie in the same folder, and are trusted as much.
"""

import contextlib
import os
import pickle
import secrets
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from jaxllama.distributed import hosts
from jaxllama.utils.files import written_whole

LOADED_EVENT = "/jaxllama/stored_program_load_duration"


def stored_or_compiled(
    name: Callable[[], str | None], mesh: Mesh, lower: Callable[[str], jax.stages.Lowered]
) -> jax.stages.Compiled:
    """`lower` takes an ending for the program's label, which is empty if it will not be stored."""
    folder = _folder()
    if folder is None or (found := name()) is None:
        return lower("").compile()
    path, began = folder / f"{found}.program", time.perf_counter()
    # Whatever is wrong with the file, compiling is the cure.
    with contextlib.suppress(Exception):
        data, inputs, outputs = pickle.loads(zlib.decompress(path.read_bytes()))
        devices = list(mesh.devices.flat)
        loaded = serialize_executable.deserialize_and_load(
            data, inputs, outputs, devices[0].client, devices
        )
        jax.monitoring.record_event_duration_secs(LOADED_EVENT, time.perf_counter() - began)
        return loaded
    # A program that XLA has loaded, from JAX's cache too, is saved without its machine code. With
    # a new label it is surely compiled.
    unique = secrets.token_hex(4)
    compiled = lower(f"_{unique}").compile()
    with contextlib.suppress(OSError), written_whole(path, suffix=f".{unique}") as (partial,):
        for entry in folder.glob(f"jit_*_{unique}-*"):  # JAX's copy, which nothing would find
            entry.unlink()
        partial.write_bytes(
            zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1)
        )
    return compiled


def _folder() -> Path | None:
    """JAX's cache, if it is on, writable, unlimited in size and this process's to use alone."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"]
    usable = (
        folder
        and os.access(folder, os.W_OK)
        and settings["jax_enable_compilation_cache"]
        and settings["jax_compilation_cache_max_size"] < 0
        and hosts.count() == 1
    )
    return Path(folder) if usable else None
