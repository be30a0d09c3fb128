"""`jaxllama serve` in a process of its own, on a free port of the loopback address."""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from prometheus_client.parser import text_string_to_metric_families

Result = TypeVar("Result")

PATIENCE_S = 240
_ROOT = Path(__file__).resolve().parent.parent


class ServerProcess:
    def __init__(self, process: subprocess.Popen[bytes], log: Path, api_key: str | None) -> None:
        self.process, self.log = process, log
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    @property
    def port(self) -> int:
        """Waits until it is ready."""
        ready = r"Serving .* at http://127\.0\.0\.1:(\d+)/v1"
        return int(self.wait_for(lambda: re.search(ready, self.log.read_text()))[1])

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def metric(self, name: str, **labels: str) -> float:
        """The sum of its samples that have these labels."""
        request = urllib.request.Request(f"{self.url}/metrics", headers=self.headers)
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_for(self, find: Callable[[], Result | None], patience_s: float = PATIENCE_S) -> Result:
        deadline = time.monotonic() + patience_s
        while not (found := find()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(f"The server never got there. Its log:\n{self.log.read_text()}")
            time.sleep(0.02)
        return found


@contextlib.contextmanager
def serving(
    flags: Sequence[str],
    log: Path,
    api_key: str | None = None,
    environment: Mapping[str, str] | None = None,
    program: Sequence[str] = ("-m", "jaxllama"),
) -> Iterator[ServerProcess]:
    command = [sys.executable, *program, "serve", "--port=0", *flags]
    command += [f"--api_key={api_key}"] if api_key else []
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=output, stderr=output) as own,
    ):
        try:
            yield ServerProcess(own, log, api_key)
        finally:
            own.kill()
