"""Reads text files, writes files and folders atomically, and locks them."""

import contextlib
import ctypes
import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jaxllama.errors import Error, SettingError
from jaxllama.utils.interrupts import uninterrupted

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers
_NOT_TEXT = "not UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8."
_ZERO_BYTES = (
    "not UTF-8 text: it has zero bytes, as UTF-16 without a byte-order mark does. Save it as "
    "UTF-8, without them."
)
SURROGATE = re.compile("[\ud800-\udfff]")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


def as_path(path: PathLike) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name such as `~draft.txt`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: PathLike) -> Path:
    """With links resolved. `Path.resolve` would raise on a loop of them."""
    return Path(os.path.realpath(as_path(path)))


def cache_folder() -> Path:
    """For what saves time and can be deleted."""
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxllama"


def encoding_of(data: bytes) -> str:
    """UTF-8, unless the data starts with UTF-16's byte-order mark."""
    # Given two or four bytes, it would also guess from where the zero bytes are, and can be wrong.
    return json.detect_encoding(data[:3].ljust(3))


def decode_start(start: bytes) -> str:
    """A file's first bytes as text, to examine. They may be binary, or end inside a character."""
    return start.decode(encoding_of(start), "replace")


def decode_text(data: bytes, name: str, error: type[Error] = Error) -> str:
    """The text without its byte-order mark, and with LF line ends. `name` is for errors."""
    try:
        text = data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as e:
        line = e.object[: e.start].count(b"\n") + 1
        raise error(f"{name}, line {line}: {_NOT_TEXT}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise error(f"{name}, line {line}: {_ZERO_BYTES}")
    return text


def read_lines(
    stream: BinaryIO, name: str, error: type[Error] = Error, max_bytes: int | None = None
) -> Iterator[tuple[str, str]]:
    """Streams `("NAME, line N", line)` for each line that is not blank, decoded as `decode_text`.

    A line of over `max_bytes` in UTF-8 is refused before the rest of it is read.
    """
    encoding, number = encoding_of(stream.read(3)), 0
    stream.seek(0)
    try:
        # Bad bytes pass as surrogates, because the decoder runs ahead of the line that has them.
        with io.TextIOWrapper(stream, encoding, "surrogateescape") as file:
            while line := file.readline(max_bytes + 1 if max_bytes else -1):
                place = f"{name}, line {(number := number + 1)}"
                if SURROGATE.search(line):
                    raise error(f"{place}: {_NOT_TEXT}")
                if "\0" in line:
                    raise error(f"{place}: {_ZERO_BYTES}")
                if max_bytes and len(line.removesuffix("\n").encode()) > max_bytes:
                    raise error(
                        f"{place} is over the limit of {max_bytes:,} bytes. Split it into lines."
                    )
                # Joined files have byte-order marks in the middle, and DOS ends one with Ctrl-Z.
                line = line.removeprefix("\ufeff").rstrip("\n\x1a")
                if line.strip():
                    yield place, line
    except UnicodeError:
        raise error(f"{name}, line {number + 1} or later: {_NOT_TEXT}") from None


@contextlib.contextmanager
def reading(path: Path, advice: str, error: type[Error] = Error) -> Iterator[None]:
    """Turns an `OSError` in the block into a user's error that names `path` and the cause."""
    try:
        yield
    except OSError as e:
        raise error(f"Cannot read {path}: {e.strerror or e}. {advice}") from None


@contextlib.contextmanager
def writing(
    path: Path, advice: str = "Free some space, or choose another folder."
) -> Iterator[None]:
    """`reading`, for a block that writes."""
    try:
        yield
    except OSError as e:
        raise SettingError(f"Cannot write {path}: {e.strerror or e}. {advice}") from None


def read_text(path: Path, error: type[Error] = Error) -> str:
    with reading(path, "Check the path.", error):
        return decode_text(path.read_bytes(), str(path), error)


def read_json(path: Path, error: type[Error] = Error) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    text = read_text(path, error)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as e:
        raise error(f"{path} is not valid JSON ({e}). Mend it or download it again.") from None
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object. Mend it or download it again.")
    return value


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def append_whole(path: Path, text: str) -> None:
    """Adds all of `text` to a file, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


@contextlib.contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents. If the block fails, those that it left empty go again."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with uninterrupted():
            for path in new:
                with contextlib.suppress(OSError):
                    path.rmdir()
        raise


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty folder for the block's time. It replaces one that a killed run left."""
    _remove(folder)
    try:
        folder.mkdir()
        yield folder
    finally:
        with uninterrupted():
            _remove(folder)


@contextlib.contextmanager
def atomic_write(*targets: Path, suffix: str = PARTIAL_SUFFIX) -> Iterator[list[Path]]:
    """A path beside each target, at which the block writes a file or a folder.

    They take their targets' names if the block succeeds, and are removed if it fails.
    """
    partials = [target.with_name(target.name + suffix) for target in targets]
    try:
        yield partials
        put_in_place(dict(zip(partials, targets, strict=True)))
    finally:
        with uninterrupted():
            for partial in partials:
                _remove(partial)


def put_in_place(targets: Mapping[Path, Path]) -> None:
    """Renames each finished file or folder to its target, in order, once all are on the disk."""
    for finished in targets:
        fsync_all(finished)
    with uninterrupted():  # or some targets could be new and others old
        for finished, target in targets.items():
            if finished.is_dir() and target.is_dir():
                _replace_folder(finished, target)
            else:
                finished.replace(target)
                fsync_directory(target.parent)


def fsync_all(path: Path) -> None:
    """Puts a file or a folder on the disk, or a power cut could keep its rename and lose it."""
    for each in (path, *path.rglob("*")):
        if each.is_dir():
            fsync_directory(each)
        else:
            with each.open("rb") as file:
                os.fsync(file.fileno())


def fsync_directory(folder: Path) -> None:
    """Puts the renames in a folder on the disk, before anything that they made needless goes."""
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step, if the system and the file system can. NFS cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)  # which Python does not offer
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return renameat2 is not None and renameat2(*names, _RENAME_EXCHANGE) == 0


def set_aside(finished: Path) -> Path:
    """Where the folder that `finished` replaces lies, whole, while its own name is empty."""
    return finished.with_name(f"old.{finished.name}")


def put_back(finished: Path, target: Path) -> None:
    """Undoes a replacement that stopped after the old folder had stepped aside."""
    is_vacant = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    if set_aside(finished).is_dir() and is_vacant:
        set_aside(finished).rename(target)


def _replace_folder(finished: Path, target: Path) -> None:
    """A plain rename cannot replace a folder that holds files."""
    if not exchange(finished, target):
        old = set_aside(finished)
        _remove(old)
        try:
            target.rename(old)
            finished.rename(target)
        finally:
            put_back(finished, target)
        old.rename(finished)  # so that what is set aside is never half deleted
    fsync_directory(target.parent)
    _remove(finished)


@contextlib.contextmanager
def locked(lock_file: Path, busy: Error) -> Iterator[None]:
    """Keeps others out of the block, or raises `busy` if one is inside.

    `lock_file` is made and removed here, so it must hold no data. One that a killed process left
    is no obstacle, because the system drops that process's lock.
    """
    import filelock  # which is slow to import, and few commands need

    # A soft lock is only a file's presence, so it could outlast a killed process.
    lock = filelock.FileLock(lock_file, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise busy from None
    except (OSError, NotImplementedError):
        pass  # some network file systems have no locks
    try:
        yield
    finally:
        # Before the release, or it could be the next holder's file that goes.
        _remove(lock_file)
        lock.release()


def _remove(path: Path) -> None:
    """Raises nothing, so that it cannot hide the error that left the path behind."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def progress_bar(action: str, total_bytes: int, shown: bool = True) -> Any:
    from tqdm import tqdm  # which most commands do without

    # Cleared when it ends, so that an error is the only thing left on the terminal.
    options: dict[str, Any] = {"leave": False, "mininterval": 0.5, "disable": not shown}
    return tqdm(None, action, total_bytes, unit="B", unit_scale=True, **options)
