"""Tells a file that a person or another program has rewritten from one that is damaged.

Neither matches its checksum, because they leave the manifest as it is. But damage in place keeps
a file's size, and the readers of JSON and safetensors refuse a file that was cut short.
`size` is what was written, or None where the manifest is too old to say.
"""

import functools
from pathlib import Path

import safetensors
import xxhash

from jaxllama.files import decode_start

_MOST_SEARCHED_BYTES = 2**16  # the search takes time in proportion to the square
_OUR_SPELLING = b'"dtype": "'  # the safetensors library writes no spaces in a header


def is_other_safetensors(path: Path, size: int | None) -> bool:
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
    except (safetensors.SafetensorError, OSError):
        return False
    return _OUR_SPELLING not in header or size not in (None, path.stat().st_size)


def is_edited_text(path: Path, checksum: str, size: int | None) -> bool:
    """An edit such as 2048 to 4096 keeps the size too, but changes more than one bit."""
    data = path.read_bytes()
    if not data or "\0" in decode_start(data):
        return False
    if xxhash.xxh3_64_hexdigest(data) == checksum:  # so it is the manifest that has changed
        return False
    if size not in (None, len(data)):
        return True
    if len(data) > _MOST_SEARCHED_BYTES:
        return size is None
    return not _is_one_bit_off(data, checksum)


@functools.lru_cache(8)
def _is_one_bit_off(data: bytes, checksum: str) -> bool:
    trial = bytearray(data)
    for at, byte in enumerate(data):
        for bit in range(8):
            trial[at] = byte ^ (1 << bit)
            if xxhash.xxh3_64_hexdigest(trial) == checksum:
                return True
        trial[at] = byte
    return False
