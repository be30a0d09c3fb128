"""`NGrams`, the store that a user holds, and its file.

The file is a header of text, then the index's arrays, little-endian.
"""

import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from jaxllama.chat.meta_formats import STEP
from jaxllama.checkpoint import legacy
from jaxllama.errors import Error, SettingError, TokenizerError, error_context
from jaxllama.superposed.ngrams.index import Index, build_index, token_dtype
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.checks import is_integer
from jaxllama.utils.files import PathLike, as_path, atomic_write, is_path, locked

MAX_ORDER = 6

_fingerprints: weakref.WeakKeyDictionary[Tokenizer, str] = weakref.WeakKeyDictionary()

FORMAT_VERSION = 2  # version 1 has a checksum of only a part
_MAGIC = b"jaxllama n-grams\n"
_HEADER_BYTES = 512
_REBUILD = "Copy it again, or build it again with `jaxllama ngrams`."


class NGrams:
    """Exact counts of a corpus's n-grams, for `llm.superpose`. Made by `build` or `load`."""

    def __init__(self, index: Index, fingerprint: str) -> None:
        self._index = index
        self._fingerprint = fingerprint

    @classmethod
    def build(
        cls, documents: Iterable[str], tokenizer: Tokenizer | None, max_order: int = MAX_ORDER
    ) -> Self:
        """Tokenizes each document without BOS or an end token. No n-gram crosses two of them."""
        check_order("max_order", max_order)
        if not isinstance(tokenizer, Tokenizer):
            raise TokenizerError(
                f"N-grams need llm.tokenizer or load_tokenizer(path), got {tokenizer!r:.60}."
            )
        if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
            raise SettingError(
                f"documents must be a list or an iterator of strings, got {documents!r:.60}. "
                "To read files, use `jaxllama ngrams`."
            )
        index = build_index(_encoded(documents, tokenizer), tokenizer.vocab_size, int(max_order))
        return cls(index, fingerprint(tokenizer))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Maps the file into memory, and reads it once to check it."""
        return cls(*read(_checked_path(path)))

    def save(self, path: PathLike) -> None:
        """Writes one file, whole or not at all. It replaces a store, but no other file."""
        write(_checked_path(path), self._index, self._fingerprint)

    @property
    def max_order(self) -> int:
        return self._index.max_order

    @property
    def n_tokens(self) -> int:
        return int(self._index.starts[-2])

    @property
    def n_documents(self) -> int:
        """Those that had a token."""
        return int(self._index.starts[-1]) - self.n_tokens

    def count(self, tokens: Sequence[int]) -> int:
        """How often these ids, from 1 to `max_order` of them, occur in a row."""
        ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(ids, list | tuple) or not all(map(is_integer, ids)):
            raise SettingError(f"count takes a list of token ids, got {tokens!r:.60}.")
        if not 1 <= len(ids) <= self.max_order:
            raise SettingError(f"This store counts 1 to {self.max_order} ids, got {len(ids)}.")
        return self._index.count([int(token) for token in ids])

    def __repr__(self) -> str:
        return f"<NGrams: {self}>"

    def __str__(self) -> str:
        return (
            f"n-grams up to order {self.max_order} of {self.n_tokens:,} tokens in "
            f"{self.n_documents:,} documents"
        )


def index_for(ngrams: NGrams, tokenizer: Tokenizer | None) -> Index:
    """The store's index, if its ids mean what they do in `tokenizer`."""
    if tokenizer is None:
        raise TokenizerError("This model has no tokenizer to check ngrams against. Give it one.")
    if fingerprint(tokenizer) != ngrams._fingerprint:
        raise TokenizerError(
            f"The n-gram store was built with another tokenizer ({ngrams._index.vocab_size:,} "
            f"tokens) than this model's ({tokenizer.vocab_size:,} tokens). Build it again for "
            "this model."
        )
    return ngrams._index


def fingerprint(tokenizer: Tokenizer) -> str:
    """A hash of each id's bytes, which a tokenizer keeps when it is saved in another format."""
    if tokenizer not in _fingerprints:
        digest, vocabulary = hashlib.sha256(), tokenizer.vocabulary
        # Only SentencePiece has bytes for <unk>. Version 1 took <step> as its file has it.
        controls = {token for name, token in vocabulary.controls.items() if name != STEP}
        for token in range(tokenizer.vocab_size):
            data = b"" if token in controls else vocabulary.token_bytes(token, MID_TEXT) or b""
            digest.update(b"%d:%b" % (len(data), data))
        _fingerprints[tokenizer] = digest.hexdigest()
    return _fingerprints[tokenizer]


def check_order(name: str, order: Any) -> None:
    if not is_integer(order) or not 2 <= order <= MAX_ORDER:
        raise SettingError(f"{name} must be a whole number from 2 to {MAX_ORDER}, got {order!r}.")


def _encoded(documents: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    for number, document in enumerate(documents):
        with error_context(f"Document {number}"):
            ids = tokenizer.encode(document, bos=False)
        yield ids


def _checked_path(path: Any) -> Path:
    if not is_path(path):
        raise SettingError(f"{path!r:.60} is not a path. Give the name of the store's file.")
    return as_path(path)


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
    """The file appears whole or not at all, and replaces what a killed build left."""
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
        real, busy = path.resolve(), Error(f"Another build is writing {path}. Wait for it.")
        with (
            locked(real.with_name(f".{real.name}.jaxllama-lock"), busy),
            atomic_write(real, suffix=".jaxllama.unfinished") as (unfinished,),
            unfinished.open("wb") as file,
        ):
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
    found = legacy.ngrams_checksum(index) if version == 1 else _checksum(index, fingerprint)
    if found != checksum:
        raise damaged
    # A search reads single pages far apart, and reading ahead would fetch megabytes for each.
    data.madvise(mmap.MADV_RANDOM, 0, followers_at)
    return index, fingerprint


def _checksum(index: Index, fingerprint: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{index.checksum} {fingerprint}".encode())
