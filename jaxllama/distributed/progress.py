"""Tells a person what a long call is doing, on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from jaxllama.distributed import hosts

Advance = Callable[[int], object]


@contextlib.contextmanager
def progress_bar(shown: bool, total: int, unit: str) -> Iterator[Advance]:
    if not shown or hosts.index() > 0:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, file=sys.stderr) as bar:
        yield bar.update


def announce(message: str) -> None:
    """Only on a terminal."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(message, file=sys.stderr, flush=True)


def announce_compiling(programs: int) -> None:
    announce("Compiling a program..." if programs == 1 else f"Compiling {programs} programs...")
