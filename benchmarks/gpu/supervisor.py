"""Runs each part in a process of its own, one at a time.

Only so can a compile be stopped midway, and does JAX give back the memory that torch needs. This
process imports neither library.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time

from benchmarks.gpu.job import Job
from benchmarks.measuring import ROOT
from jaxllama.interrupts import uninterrupted

PASSED = "passed"


def run_part(part: str, job: Job, python: str, deadline: float) -> str:
    """`PASSED`, or what went wrong. The part prints to this process's own output."""
    if time.monotonic() >= deadline:
        return "NOT RUN, because the time was up. Raise --budget_s, or choose fewer parts."
    command = [python, "-m", "benchmarks.gpu.worker", part, json.dumps(dataclasses.asdict(job))]
    with contextlib.ExitStack() as stack:
        try:
            # A signal just after the start would otherwise leave the part running.
            with uninterrupted(), uninterrupted(signal.SIGTERM):
                process = subprocess.Popen(
                    command, env=_environment(part, job), stdin=subprocess.DEVNULL, process_group=0
                )
                stack.callback(_end, process)
        except OSError as e:
            return f"FAILED to start {python}: {e.strerror}. Check the path."
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "STOPPED, because the time was up. Raise --budget_s, or choose fewer parts."
    if status < 0:
        return f"FAILED: ended by signal {-status} ({signal.strsignal(-status)})."
    return f"FAILED with status {status}." if status else PASSED


def _end(process: subprocess.Popen) -> None:
    """The whole group, because compilers start processes of their own."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _environment(part: str, job: Job) -> dict[str, str]:
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    if job.on_cpu or part == "peer":
        environment["JAX_PLATFORMS"] = "cpu"
    if job.on_cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment
