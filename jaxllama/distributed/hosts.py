"""What the processes of one run do together. With one process, each of these does nothing.

Messages go through the coordinator of `jax.distributed`, not through the devices. So processes
that disagree about the mesh can still find that out, and one can wait for a person to type.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxllama import errors
from jaxllama.errors import Error, SettingError
from jaxllama.utils.files import PARTIAL_SUFFIX

_LONGEST_WAIT_MS = 2**31 - 1  # a process that dies is noticed by its heartbeat
# Messages that a channel deletes at once. Every step waits for all, so none lags by this many.
_CHANNEL_FOLDER = 4096

_turns = itertools.count()
_faults = 0  # the turns so far in which a process told of an error
_channels = itertools.count()
_first_pid = functools.cache(os.getpid)  # of the process that loaded a model first


def check_not_forked() -> None:
    """A fork copies no thread, so the child would wait for ever on JAX's and the engine's."""
    if _first_pid() != os.getpid():
        raise Error(
            "This process was forked from one that had loaded a model, and JAX cannot run after a "
            'fork. Start it with multiprocessing.get_context("spawn"), and load the model there.'
        )


def count() -> int:
    return _state().num_processes if _state() else 1


def index() -> int:
    return _state().process_id if _state() else 0


def order_programs() -> None:
    """Queues this thread's programs with those of every other thread that calls this.

    XLA runs two threads' programs side by side, and their collectives between processes would mix.
    """
    if count() > 1:
        from jaxlib import _jax  # JAX offers this only for the length of a block

        _jax.set_execution_stream_id(1)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which must be JSON. All must call this in the same order."""
    if count() == 1:
        return [value]
    messages = _exchange(value, None)
    for number, (_, fault) in enumerate(messages):
        if fault:
            kind, message = fault
            raise getattr(errors, kind)(
                f"Process {number} failed: {message}" if number else message
            )
    return [value for value, _ in messages]


def from_first(read: Callable[[], Any]) -> Any:
    """What `read` gives or raises in process 0, which alone calls it."""
    with _telling_the_others():
        value = read() if index() == 0 else None
    return gather(value)[0]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error that one process meets in the block is raised in all, or the rest would wait for it.

    The block may `gather`. It must run no program on the mesh, where they would not hear of it.
    """
    with _telling_the_others():
        yield
    gather(None)


@contextlib.contextmanager
def _telling_the_others() -> Iterator[None]:
    """They raise the block's error from their next `gather`, unless all know of it already."""
    known = _faults
    try:
        yield
    except Exception as e:
        if count() > 1 and _faults == known:
            _exchange(
                None, (type(e).__name__, str(e)) if isinstance(e, Error) else ("Error", repr(e))
            )
        raise


def _exchange(value: Any, fault: tuple[str, str] | None) -> list[Any]:
    global _faults
    client, turn = _state().client, next(_turns)
    client.key_value_set(f"jaxllama/{turn}/{index()}", json.dumps([value, fault]))
    messages = [json.loads(_wait_for(f"jaxllama/{turn}/{i}")) for i in range(count())]
    if turn:  # all have posted again, so all have read the last
        client.key_value_delete(f"jaxllama/{turn - 1}/{index()}")
    _faults += any(fault for _, fault in messages)
    return messages


def is_shared(folder: Path) -> bool:
    """Whether every process sees, in its `folder`, a file that process 0 puts in its own."""

    def leave_mark() -> str:
        name = f"shared-{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        return name

    mark = folder / from_first(leave_mark)
    seen = all(gather(os.access(mark, os.F_OK)))
    with contextlib.suppress(OSError):
        mark.unlink()
    return seen


class Channel:
    """Carries process 0's decisions to the others, apart from the order of `gather`'s calls.

    Every process must make its channels in the same order.
    """

    def __init__(self) -> None:
        self._name = f"jaxllama/channel/{next(_channels)}"
        self._sent = 0

    def from_first(self, decide: Callable[[], Any]) -> Any:
        """What `decide` gives in process 0, which does not wait for the others. It must be JSON."""
        if count() == 1:
            return decide()
        client, (folder, number) = _state().client, divmod(self._sent, _CHANNEL_FOLDER)
        key = f"{self._name}/{folder}/{number}"
        self._sent += 1
        if index() > 0:
            return json.loads(_wait_for(key))
        value = decide()
        client.key_value_set(key, json.dumps(value))
        if number == 0 and folder > 1:
            client.key_value_delete(f"{self._name}/{folder - 2}/")
        return value


def devices_per_host(own_devices: int) -> int:
    """On the host that has the fewest. A host may run a process for each of its devices."""
    totals: collections.Counter[str] = collections.Counter()
    for name, devices in gather((socket.gethostname(), own_devices)):
        totals[name] += devices
    return min(totals.values())


def fresh_seed() -> int:
    """A random seed, the same in every process."""
    return from_first(lambda: secrets.randbits(32))


def agree(**settings: Any) -> None:
    """Refuses settings that differ between processes, which would hang or mix up their results."""
    if count() == 1:
        return
    first, *others = gather({name: _summary(repr(value)) for name, value in settings.items()})
    for number, other in enumerate(others, 1):
        are_settings = isinstance(first, dict) and isinstance(other, dict)
        if not are_settings or first.keys() != other.keys():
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


def _wait_for(key: str) -> str:
    """The coordinator wants a time limit, but a server can be idle for longer than any."""
    while True:
        try:
            return _state().client.blocking_key_value_get(key, _LONGEST_WAIT_MS)
        except RuntimeError as e:
            if not str(e).startswith("DEADLINE_EXCEEDED"):
                raise


def _summary(text: str) -> str:
    if len(text) <= 60:
        return text
    return f"{text[:40]}… (#{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()})"


def _state() -> Any:
    # JAX has no public handle on the coordinator. Where it is not imported, nothing has started.
    distributed = sys.modules.get("jax._src.distributed")
    return distributed.global_state if distributed and distributed.global_state.client else None
