"""What the processes of one run do together. With one process, each of these does nothing.

Messages go through the coordinator of `jax.distributed`, not through the devices. So processes
that disagree about the mesh can still find that out, and one can wait for a person to type.
"""

import collections
import hashlib
import itertools
import json
import os
import re
import secrets
import sys
from collections.abc import Callable
from typing import Any

from jaxllama import errors
from jaxllama.errors import Error, SettingError

START_TIMEOUT_S = 120
HEARTBEAT_TIMEOUT_S = 30
_PATIENCE_MS = 2**31 - 1  # a process that dies is noticed by its heartbeat

_turns = itertools.count()
_posted: collections.deque[str] = collections.deque()


def join(
    coordinator_address: str | None, num_processes: int | None, process_id: int | None
) -> None:
    """Starts `jax.distributed` from these settings, or else from a Slurm or Open MPI launch."""
    given = [value is not None for value in (coordinator_address, num_processes, process_id)]
    launched = any(
        os.environ.get(name, "1") != "1"
        for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    )
    if count() > 1 or not (any(given) or launched):
        return
    if not (all(given) or launched):
        raise SettingError(
            "Give --coordinator_address, --num_processes and --process_id together, or none of "
            "them under srun or mpirun."
        )
    if coordinator_address is not None and not re.fullmatch(r"\S+:\d{1,5}", coordinator_address):
        raise SettingError(
            f"--coordinator_address={coordinator_address} must be process 0's host and a free "
            "port, as in node1:7777."
        )
    if all(given) and process_id not in range(num_processes or 0):
        raise SettingError(
            f"--process_id={process_id} must be 0 or more, and less than "
            f"--num_processes={num_processes}."
        )
    import jax

    try:
        jax.distributed.initialize(
            coordinator_address, num_processes, process_id,
            initialization_timeout=START_TIMEOUT_S, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S,
        )  # fmt: skip
    except (RuntimeError, ValueError) as e:
        raise Error(
            f"The processes could not meet: {str(e).partition(chr(10))[0]} Give each the same "
            "--coordinator_address and --num_processes, and its own --process_id."
        ) from None


def count() -> int:
    return _state().num_processes if _state() else 1


def index() -> int:
    return _state().process_id if _state() else 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which must be JSON. All must call this in the same order."""
    if count() == 1:
        return [value]
    client, prefix = _state().client, f"jaxllama/{next(_turns)}"
    _posted.append(f"{prefix}/{index()}")
    client.key_value_set(_posted[-1], json.dumps(value))
    texts = [client.blocking_key_value_get(f"{prefix}/{i}", _PATIENCE_MS) for i in range(count())]
    if len(_posted) > 1:  # all have posted again, so all have read the last
        client.key_value_delete(_posted.popleft())
    return [json.loads(text) for text in texts]


def from_first(read: Callable[[], Any]) -> Any:
    """What `read` gives or raises in process 0, which alone calls it."""
    if count() == 1:
        return read()
    value = fault = None
    try:
        value = read() if index() == 0 else None
    except Error as e:
        fault = type(e).__name__, str(e)
    value, fault = gather((value, fault))[0]
    if fault:
        raise getattr(errors, fault[0])(fault[1])
    return value


def fresh_seed() -> int:
    """A random seed, the same in every process."""
    return from_first(lambda: secrets.randbits(32))


def agree(**settings: Any) -> None:
    """Refuses settings that differ between processes, which would hang or mix up their results."""
    if count() == 1:
        return
    first, *others = gather({name: _summary(repr(value)) for name, value in settings.items()})
    for number, other in enumerate(others, 1):
        if (
            not isinstance(other, dict)
            or not isinstance(first, dict)
            or first.keys() != other.keys()
        ):
            raise SettingError(
                f"Processes 0 and {number} are doing different things. Make the same calls, in "
                "the same order, in every process."
            )
        for name in first:
            if first[name] != other[name]:
                raise SettingError(
                    f"The processes differ in {name}: process 0 has {first[name]}, and process "
                    f"{number} has {other[name]}. Give every process the same model and settings."
                )


def _summary(text: str) -> str:
    if len(text) <= 60:
        return text
    return f"{text[:40]}… (#{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()})"


def _state() -> Any:
    # JAX has no public handle on the coordinator. Where it is not imported, nothing has started.
    distributed = sys.modules.get("jax._src.distributed")
    return distributed.global_state if distributed and distributed.global_state.client else None
