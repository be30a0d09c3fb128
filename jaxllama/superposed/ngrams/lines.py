"""Reads a corpus's lines up to a limit. A small gzip file can unpack to one of any length."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxllama.errors import Error
from jaxllama.utils.files import read_lines

# Ten times the longest novels. A tokenizer takes about 200 times a document's size in memory.
MOST_LINE_BYTES = 2**25
_READ_AHEAD = 2**17  # bytes past a line's end that may have been read, at most


def bounded_lines(stream: BinaryIO, name: str) -> Iterator[tuple[str, str]]:
    """As `read_lines`, but it stops reading a line once that is over the limit."""
    meter = _Meter(stream, name)
    for place, line in read_lines(io.BufferedReader(meter), name):
        meter.count, meter.where = 0, f"After {place}"
        yield place, line


class _Meter(io.RawIOBase):
    def __init__(self, stream: BinaryIO, where: str) -> None:
        self._stream = stream
        self.count, self.where = 0, where  # since the last line

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self.count += len(data)
        if self.count > MOST_LINE_BYTES + _READ_AHEAD:
            raise Error(
                f"{self.where}: a line is over the limit of {MOST_LINE_BYTES:,} bytes for a "
                "document. Split it into several lines."
            )
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()
