"""A run's folder: its log, its Orbax checkpoints and, at the end, its adapter or its model.

log.jsonl
checkpoints/run.json     format_version, and all that decides the result
checkpoints/STEP/        see run_checkpoint.py; only the newest is kept
checkpoints/run.lock     only while a run lasts, or after it was killed

Every process must make the same calls. Process 0 does all but the checkpoints' chunks.
"""

import contextlib
import datetime
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from jaxllama.checkpoint.config_file import read_config_file
from jaxllama.checkpoint.writers.folder import check_space
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.training.run_checkpoint import Saved, Shapes, State, open_checkpoint
from jaxllama.utils.files import (
    PARTIAL_SUFFIX,
    append_whole,
    atomic_write,
    locked,
    made_folder,
    put_in_place,
    write_json,
    writing,
)
from jaxllama.utils.interrupts import uninterrupted

# Versions 1 and 2 have only LoRA, and other checkpoints. Version 1 has a weaker digest as `model`.
FORMAT_VERSION = 3
_UNFINISHED = r"\d+\.partial.*"  # Orbax works under a longer name of its own

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_first_process(method: Method) -> Method:
    """The others get what it gives or raises there."""

    @functools.wraps(method)
    def call(folder: "RunFolder", *arguments: Any, **options: Any) -> Any:
        return hosts.from_first(folder.writing()(lambda: method(folder, *arguments, **options)))

    return cast(Method, call)


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._resume = path, resume
        self._checkpoints, self._log = path / "checkpoints", path / "log.jsonl"
        self._run = self._checkpoints / "run.json"
        self._lock = self._checkpoints / "run.lock"

    @_in_first_process
    def begun_with(self) -> tuple[str, int] | None:
        """The `date` and `data_version` of the run that is resumed, if one is."""
        if not (self._resume and os.path.isfile(self._run)):  # noqa: PTH113 (Path's can raise)
            return None
        stored = self._stored()
        with contextlib.suppress(TypeError, ValueError):
            return str(datetime.date.fromisoformat(stored["date"])), int(stored["data_version"])
        raise SettingError(f"{self._run} has a broken date or data_version. Choose another output.")

    @_in_first_process
    def check(self, identity: dict[str, Any]) -> None:
        """Refuses a folder that is neither unused nor, with `resume`, this same run's."""
        if not self._run.exists():
            used = [p for p in self.path.rglob("*") if p not in (self._checkpoints, self._lock)]
            if self.path.is_file() or any(p.suffix != PARTIAL_SUFFIX for p in used):
                raise SettingError(
                    f"output={self.path} holds other files, and no run to resume. "
                    "Choose a new or empty folder."
                )
            nearest = next(p for p in (self.path, *self.path.parents) if p.exists())
            if not os.access(nearest, os.W_OK):
                raise SettingError(f"output={self.path} cannot be written. Choose another.")
            return
        if not self._resume:
            raise SettingError(
                f"output={self.path} holds a run. Pass resume to continue it, or choose another."
            )
        stored = self._stored()
        # A notebook's cell that is run again comes with the model that the run has left. Its last
        # checkpoint then replaces all that was trained.
        has_ended = self._last_step() == stored.get("steps")
        result = stored.get("result", {}) if has_ended else {}
        if has_ended and "result" not in stored and "adapter" not in stored:  # before version 3
            result = {"adapter": identity.get("adapter")}
        for name, value in identity.items():
            if value not in (began := stored.get(name), result.get(name, began)):
                raise SettingError(
                    f"The run in {self.path} differs in {name}: it has {began}, and "
                    f"this one {value}. Resume it as it began, or choose another output."
                )

    def check_shared(self) -> None:
        if hosts.count() == 1:
            return
        with self.writing(), made_folder(self.path):
            if not hosts.is_shared(self.path):
                raise SettingError(
                    f"Not every process sees output={self.path}, where each writes its part of the "
                    "checkpoints. Choose a folder that all hosts share."
                )

    @_in_first_process
    def check_space(self, steps: int, save_every: int, checkpoint: int, result: int) -> None:
        """The last two are sizes. A checkpoint stays until the next is whole, and to the end."""
        if (last := self._last_step()) < steps:
            beside = max(result, checkpoint if last or save_every < steps else 0)
            used = sum(p.stat().st_size for p in self._checkpoints.rglob("*") if p.is_file())
            check_space(self.path, checkpoint + beside - used)

    @contextlib.contextmanager
    def claimed(
        self, identity: dict[str, Any], model_in_version_1: Callable[[], str] | None = None
    ) -> Iterator[None]:
        """Keeps other runs out. An older run has this version from here on."""
        with contextlib.ExitStack() as stack:
            stored = self._take_lock(stack)
            if stored.get("format_version") == 1 and model_in_version_1:
                self.check(identity | {"model": model_in_version_1()})
                stored["model"] = identity["model"]
            else:
                self.check(identity)
            if stored.get("format_version") != FORMAT_VERSION:
                self._write_run(stored or identity)
            yield

    @_in_first_process
    def _take_lock(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        busy = SettingError(f"Another run is writing {self.path}. Wait for it.")
        stack.enter_context(made_folder(self._checkpoints))
        stack.enter_context(locked(self._lock, busy))
        return self._stored() if self._run.exists() else {}

    def record_result(self, result: dict[str, Any]) -> None:
        """What the trained model has in place of the identity's values."""
        self._write_run(hosts.from_first(self._stored) | {"result": result})

    def _stored(self) -> dict[str, Any]:
        with read_config_file(self._run) as file:
            file.format_version(FORMAT_VERSION, "choose another output")
        # Older runs have no date, but wrote this file once, as they began.
        date = datetime.date.fromtimestamp(self._run.stat().st_mtime).isoformat()
        return {"method": "lora", "date": date, "data_version": 1} | file.values

    @_in_first_process
    def _write_run(self, values: dict[str, Any]) -> None:
        with atomic_write(self._run) as (partial,):
            write_json(partial, values | {"format_version": FORMAT_VERSION})

    def restore(self, shapes: Shapes) -> Saved | None:
        """The newest checkpoint. The log is cut back to it."""
        step = self.last_step()
        saved = open_checkpoint(self._checkpoints / str(step), shapes) if step else None
        self._cut_back(step)
        return saved

    @_in_first_process
    def last_step(self) -> int:
        """That of the newest checkpoint, or 0."""
        return self._last_step()

    def _last_step(self) -> int:
        names = (path.name for path in self._checkpoints.glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=0)

    @_in_first_process
    def _cut_back(self, step: int) -> None:
        self._clear(rf"{_UNFINISHED}|(?!{step}$)\d+")
        lines = self._log.read_bytes().splitlines(keepends=True) if self._log.exists() else []
        found = [(line, re.match(rb'{"step": (\d+),.*}\n', line)) for line in lines]
        kept = [line for line, m in found if m and step and int(m[1]) <= step]
        with atomic_write(self._log) as (partial,):
            partial.write_bytes(b"".join(kept))

    @uninterrupted()
    def save(self, state: State, losses: list[float], held_out: dict[int, float]) -> None:
        partial = self._checkpoints / f"{len(losses)}{PARTIAL_SUFFIX}"
        try:
            state.save(partial, losses, held_out, self.writing)
            self._commit(partial)
        finally:
            if hosts.index() == 0:
                self._clear(_UNFINISHED)

    @_in_first_process
    def _commit(self, partial: Path) -> None:
        put_in_place({partial: partial.with_suffix("")})
        self._clear(rf"(?!{partial.stem}$)\d+")

    @_in_first_process
    def log(self, step: int, **values: float) -> None:
        append_whole(self._log, json.dumps({"step": step, **values}) + "\n")

    def _clear(self, pattern: str) -> None:
        for path in list(self._checkpoints.iterdir()):
            if re.fullmatch(pattern, path.name):
                shutil.rmtree(path, ignore_errors=True)

    def writing(self) -> Any:
        return writing(self.path, "Mend that and resume, or use another output.")
