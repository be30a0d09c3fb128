"""Divides GPUs between the processes that see the same ones.

JAX alone would take the GPU that has the process's number on its host. A task that is bound to its
own GPU has none of that number, and a lone task would leave the rest of its host idle.
"""

import os
import socket
from pathlib import Path

from jaxllama.distributed import hosts
from jaxllama.errors import SettingError

_DEVICE_FILES = Path("/dev")


def take() -> None:
    """Every process must call this, after they have met and before JAX opens a device."""
    import jax

    # A control group numbers its GPUs from 0, but their files keep the host's numbers.
    files = sorted(f.name for f in _DEVICE_FILES.glob("nvidia[0-9]*") if os.access(f, os.R_OK))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = files if listed is None else [name for name in listed.split(",") if name.strip()]
    views = hosts.gather([socket.gethostname(), files, gpus])
    if not gpus or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return

    peers = [process for process, view in enumerate(views) if view == views[hosts.index()]]
    each = max(1, len(gpus) // len(peers))
    first = peers.index(hosts.index()) * each % len(gpus)
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(first, first + each))))
    if len(gpus) < len(peers) and jax.default_backend() != "cpu":
        raise SettingError(
            f"{len(peers)} processes on {socket.gethostname()} see the same {len(gpus)} GPU(s), "
            "and each needs its own. Start fewer there, or give them more GPUs."
        )
