"""Starts the processes that render chat templates, and holds each request to its limits."""

import atexit
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllama.errors import TokenizerError
from jaxllama.utils.cancellation import check_cancelled

# What any request may take, and how much more for each character of its template and variables.
_SECONDS, _SECONDS_EACH = 1.0, 4e-6
_MEMORY, _MEMORY_EACH = 128 * 2**20, 100
_CHARACTERS, _CHARACTERS_EACH = 100_000, 20
# Most requests take a millisecond, and starting a process takes about this long.
_PATIENCE_S = 0.1
_MOST_PROCESSES = 16


class _Pool:
    """One process serves all templates and threads, and more are started while it is slow."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._idle: subprocess.Popen[bytes] | None = None
        self._busy, self._last_taken = 0, 0.0

    def ask(self, request: bytes) -> tuple[str, str]:
        process = self._take()
        try:
            if process is None or process.poll() is not None:
                _stop(process)
                process = _start()
            return _answer(process, request)
        except BaseException:
            _stop(process)  # or the next request would get this one's answer
            raise
        finally:
            with self._changed:
                self._busy -= 1
                self._idle, spare = process, self._idle
                self._changed.notify()
            _stop(spare)

    def stop(self) -> None:
        process, self._idle = self._idle, None
        _stop(process)

    def _take(self) -> subprocess.Popen[bytes] | None:
        with self._changed:
            while self._busy and self._idle is None:
                left = self._last_taken + _PATIENCE_S - time.monotonic()
                if left <= 0 and self._busy < _MOST_PROCESSES:
                    break
                self._changed.wait(left if left > 0 else _PATIENCE_S)
                check_cancelled()
            process, self._idle = self._idle, None
            self._busy, self._last_taken = self._busy + 1, time.monotonic()
            return process


def _answer(process: subprocess.Popen[bytes], request: bytes) -> tuple[str, str]:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):  # its status says why, below
        process.stdin.write(request + b"\n")
        process.stdin.flush()
    output = select.poll()
    output.register(process.stdout, select.POLLIN)
    while not output.poll(1000 * _PATIENCE_S):
        check_cancelled()
    if (answer := process.stdout.readline()).endswith(b"\n"):
        outcome, text = json.loads(answer)
        return outcome, text
    if (status := process.wait()) == -signal.SIGPROF:
        return "too slow", ""
    raise TokenizerError(
        f"The process that renders chat templates ended with status {status}. Check that "
        f"{sys.executable} can import jinja2, and that the machine has free memory."
    )


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


def _start() -> subprocess.Popen[bytes]:
    """It ends when its input closes."""
    return subprocess.Popen(
        [sys.executable, "-P", "-S", Path(__file__).with_name("sandbox.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C, which a chat survives
    )


_pool = _Pool()
atexit.register(_pool.stop)
# A fork, such as a data loader's worker, must not share its parent's pipes.
os.register_at_fork(after_in_child=_pool.forget)


def render(source: str, variables: Mapping[str, Any]) -> tuple[str, str]:
    """The outcome, with the text if it is "done", and else with the cause if there is one."""
    size = len(source) + len(json.dumps(variables))
    request = {
        "source": source,
        "variables": variables,
        "seconds": _SECONDS + _SECONDS_EACH * size,
        "memory": _MEMORY + _MEMORY_EACH * size,
        "characters": _CHARACTERS + _CHARACTERS_EACH * size,
    }
    return _pool.ask(json.dumps(request).encode())
