"""The file beside a store in which a build writes. A lock on it shows that the build is alive."""

import contextlib
import fcntl
import glob
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxllama.utils.files import written_whole

_DIGITS = 8
_NEW_S = 60  # for which an empty file may be one whose build is about to lock it


@contextlib.contextmanager
def opened(store: Path) -> Iterator[BinaryIO]:
    """A new file, which becomes `store` if the block succeeds."""
    # The name is this build's own, so that two of them cannot write into one file.
    suffix = f".{secrets.token_hex(_DIGITS // 2)}.unfinished"
    # In this order, the file stays open and locked until it has been renamed.
    with contextlib.ExitStack() as held, written_whole(store.resolve(), suffix=suffix) as (path,):
        file = held.enter_context(path.open("xb"))
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file
        file.flush()


def remove_abandoned(store: Path) -> None:
    """Removes what killed builds of `store` left. A file stays unless its build is surely gone."""
    store = store.resolve()
    pattern = f"{glob.escape(store.name)}.{'[0-9a-f]' * _DIGITS}.unfinished"
    for path in filter(Path.is_file, store.parent.glob(pattern)):
        # For writing, as NFS requires of an exclusive lock.
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = path.stat()
            if status.st_size or time.time() - status.st_mtime > _NEW_S:
                path.unlink()
