"""The store's file: a header of text, then the index's arrays, little-endian."""

import json
import mmap
import os
import zlib
from pathlib import Path

import numpy as np
import xxhash

from jaxllama.errors import Error
from jaxllama.superposed.ngrams import unfinished
from jaxllama.superposed.ngrams.index import Index
from jaxllama.superposed.ngrams.sorting import token_dtype

FORMAT_VERSION = 2  # version 1 has a checksum of only a part
_MAGIC = b"jaxllama n-grams\n"
_HEADER_BYTES = 512
_REBUILD = "Copy it again, or build it again with `jaxllama ngrams`."


def check_target(path: Path) -> None:
    """Refuses a place where a store cannot be written, or only at the cost of another file."""
    if path.exists():
        if not path.is_file():
            raise Error(f"{path} is not a file. A store is one file: give a name for it.")
        with path.open("rb") as file:
            if not _MAGIC.startswith(file.read(len(_MAGIC))):
                raise Error(f"{path} exists and is not an n-gram store. Choose another name.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise Error(f"Cannot write in {folder}. Make that folder, or choose another.")


def write(path: Path, index: Index, fingerprint: str) -> None:
    """The file appears whole or not at all."""
    header = {
        "format_version": FORMAT_VERSION,
        "max_order": index.max_order,
        "vocab_size": index.vocab_size,
        "rows": len(index.links),
        "tokenizer": fingerprint,
        "checksum": _checksum(index, fingerprint),
    }
    try:
        check_target(path)
        unfinished.remove_abandoned(path)
        with unfinished.opened(path) as file:
            # The header comes last, so that what a kill leaves behind is not a store.
            file.seek(_HEADER_BYTES)
            for array in (index.starts, index.links, index.followers):
                file.write(array.data)
            file.seek(0)
            file.write((_MAGIC + json.dumps(header).encode()).ljust(_HEADER_BYTES))
    except OSError as e:
        raise Error(f"Cannot write {path}: {e.strerror}. Choose another place for it.") from None


def read(path: Path) -> tuple[Index, str]:
    """The index as views of the mapped file, and its tokenizer's fingerprint."""
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
            if not _MAGIC.startswith(start[: len(_MAGIC)]):
                raise Error(f"{path} is not an n-gram store. Build one with `jaxllama ngrams`.")
            if len(start) < _HEADER_BYTES:
                raise Error(f"{path} is truncated: it has {len(start)} bytes. {_REBUILD}")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as e:
        raise Error(
            f"Cannot read {path}: {e.strerror}. Give the file that `jaxllama ngrams` wrote."
        ) from None
    damaged = Error(f"{path} is damaged. {_REBUILD}")
    try:
        header = json.loads(start[len(_MAGIC) :])
    except ValueError:
        raise damaged from None
    match header:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise Error(
                f"{path} has format_version {version}, and this jaxllama reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxllama, or build the store again."
            )
        case {
            "format_version": 1 | 2 as version,
            "max_order": int(order),
            "vocab_size": int(vocab_size),
            "rows": int(rows),
            "tokenizer": str(fingerprint),
            "checksum": checksum,
        } if min(vocab_size, rows) > 0:
            links_at = _HEADER_BYTES + 4 * (vocab_size + 2)
            followers_at, dtype = links_at + 4 * rows, token_dtype(vocab_size)
        case _:
            raise damaged
    if len(data) != (size := followers_at + rows * dtype.itemsize):
        fault = "truncated" if len(data) < size else "damaged"
        raise Error(f"{path} is {fault}: it has {len(data):,} bytes, not {size:,}. {_REBUILD}")
    index = Index(
        order,
        starts=np.frombuffer(data, "<u4", vocab_size + 2, _HEADER_BYTES),
        links=np.frombuffer(data, "<u4", rows, links_at),
        followers=np.frombuffer(data, dtype, rows, followers_at),
    )
    found = _checksum_in_version_1(index) if version == 1 else _checksum(index, fingerprint)
    if found != checksum:
        raise damaged
    # A search reads single pages far apart, and reading ahead would fetch megabytes for each.
    data.madvise(mmap.MADV_RANDOM, 0, followers_at)
    return index, fingerprint


def _checksum(index: Index, fingerprint: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{index.checksum} {fingerprint}".encode())


def _checksum_in_version_1(index: Index) -> int:
    parts = (index.starts, index.links[-1024:], index.followers[-1024:])
    return zlib.crc32(b"".join([str(index.max_order).encode(), *(p.tobytes() for p in parts)]))
