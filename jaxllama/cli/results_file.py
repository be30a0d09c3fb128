"""Results as JSON lines, in a file that a killed run can continue."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxllama.distributed import hosts
from jaxllama.errors import Error
from jaxllama.utils.files import locked

if TYPE_CHECKING:
    from jaxllama.frontend.outputs import Completion

FORMAT_VERSION = 2  # 1 has weaker digests in `made_by`, and lines with none have no `made_by`
_OPENING = b'{"index": '
_CHECKED = ("index", "sample", "prompt_tokens", "seed", "format_version", "made_by")
_LOWEST = float(np.finfo(np.float32).min)


def completion_fields(completion: "Completion") -> dict[str, Any]:
    fields = dict(vars(completion))
    del fields["_shades"], fields["activations"]
    fields["timing"] = dataclasses.asdict(completion.timing)
    fields["tool_calls"] = list(map(dataclasses.asdict, completion.tool_calls))
    fields["logprobs"] = [json_logprob(x) for x in completion.logprobs]
    if completion.top_logprobs is not None:
        fields["top_logprobs"] = [
            {token: json_logprob(x) for token, x in top.items()} for top in completion.top_logprobs
        ]
    if completion.full_logprobs is not None:
        fields["full_logprobs"] = np.maximum(completion.full_logprobs, _LOWEST).tolist()
    return fields


def json_logprob(logprob: float) -> float:
    """JSON has no -inf. Unlike null, the lowest float still sorts last and has probability 0."""
    return _LOWEST if logprob < _LOWEST else logprob


def _parse(line: bytes, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise Error(
                f"{place} has format_version {version}, and this jaxllama reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxllama."
            )
        case {"index": int(), "sample": int(), "prompt_tokens": list()}:
            if isinstance(record.get("made_by"), dict) == ("format_version" in record):
                return {key: record.get(key) for key in _CHECKED}
    raise Error(f"{place} is not a result. Remove it, or choose another --output_file.")


class ResultsFile:
    """Keeps other runs away from the file, and changes nothing in it until the first result.

    Only process 0 opens it.
    """

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self._path, self._resume = path, resume
        hosts.from_first(lambda: self._open(path, resume, overwrite))

    def _open(self, path: Path, resume: bool, overwrite: bool) -> None:
        self._is_new = not path.exists()
        if not (self._is_new or path.is_file()):
            raise Error(f"{path} is not a regular file. Name one, or use --json for a pipe.")
        if not (self._is_new or resume or overwrite):
            raise Error(
                f"{path} exists. Continue it with --resume, or replace it with --overwrite."
            )
        try:
            self._file = path.open("a+b")
        except OSError as e:
            raise Error(
                f"Cannot write {path}: {e.strerror}. Choose another --output_file."
            ) from None
        real = path.resolve()  # so that a link to the file shares its lock
        busy = Error(f"Another run is writing {path}. Stop it, or wait for it.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._file)
            stack.enter_context(locked(real.with_name(f".{real.name}.jaxllama-lock"), busy))
            self._held = stack.pop_all()
        self._keep: int | None = 0  # the bytes that outlast the first write, until it happens

    def earlier(self) -> Iterable[tuple[str, dict[str, Any]]]:
        """When resuming, each whole result and its place. A last line cut by a kill is dropped."""
        return self._read() if hosts.count() == 1 else hosts.from_first(lambda: list(self._read()))

    def began_before_version_2(self) -> bool:
        def look() -> bool:
            first = next(self._read(), None)
            return first is not None and first[1]["format_version"] in (None, 1)

        return hosts.from_first(look)

    def _read(self) -> Iterator[tuple[str, dict[str, Any]]]:
        self._file.seek(0)
        self._keep = 0
        for number, line in enumerate(self._file if self._resume else (), 1):
            place = f"{self._path}, line {number}"
            if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                return
            self._keep = (self._keep or 0) + len(line)
            if line.strip():
                yield place, _parse(line, place)

    def write(self, line: str) -> None:
        if hosts.index() > 0:
            return
        # Past the buffer, which would try a failed write again when the file is closed.
        descriptor, data = self._file.fileno(), memoryview(line.encode() + b"\n")
        size = os.fstat(descriptor).st_size if self._keep is None else self._keep
        try:
            if self._keep is not None:
                os.ftruncate(descriptor, size)
                self._keep = None
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError as e:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, size)
            raise Error(
                f"Cannot write {self._path}: {e.strerror}. The results so far are kept. Make room "
                "for it, then repeat the command with --resume, and without --overwrite."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if hosts.index() > 0:
            return
        with self._held:
            if self._is_new and self._keep is not None:
                self._path.unlink()  # an empty file would stand in the way of the next try
