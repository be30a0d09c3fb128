"""Starts the process that renders chat templates, and holds each request to its limits."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllama.errors import TokenizerError

# What any request may take, and how much more for each character of its template and variables.
_SECONDS, _SECONDS_EACH = 1.0, 4e-6
_MEMORY, _MEMORY_EACH = 128 * 2**20, 100
_CHARACTERS, _CHARACTERS_EACH = 100_000, 20


class _Renderer:
    """One process serves all templates and threads. It ends when its input closes."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> tuple[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start()
            process = self._process
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # its status says why, below
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                answer = process.stdout.readline()
            except BaseException:
                self.stop()  # or the next request would get this one's answer
                raise
            if answer.endswith(b"\n"):
                outcome, text = json.loads(answer)
                return outcome, text
            status = process.wait()
        if status == -signal.SIGPROF:
            return "too slow", ""
        raise TokenizerError(
            f"The process that renders chat templates ended with status {status}. Check that "
            f"{sys.executable} can import jinja2, and that the machine has free memory."
        )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-S", Path(__file__).with_name("sandbox.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C, which a chat survives
    )


_renderer = _Renderer()
atexit.register(_renderer.stop)
# A fork, such as a data loader's worker, must not share its parent's pipes.
os.register_at_fork(after_in_child=_renderer.forget)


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
    return _renderer.ask(json.dumps(request).encode())
