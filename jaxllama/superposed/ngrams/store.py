"""`NGrams`: the store that a user holds."""

import hashlib
import numbers
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxllama.chat.meta_formats import STEP
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.superposed.ngrams import storage
from jaxllama.superposed.ngrams.index import Index
from jaxllama.superposed.ngrams.sorting import build_index
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.files import PathLike, as_path

MAX_ORDER = 6

_fingerprints: weakref.WeakKeyDictionary[Tokenizer, str] = weakref.WeakKeyDictionary()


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
        return cls(*storage.read(_checked_path(path)))

    def save(self, path: PathLike) -> None:
        """Writes one file, whole or not at all. It replaces a store, but no other file."""
        storage.write(_checked_path(path), self._index, self._fingerprint)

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
        if not isinstance(ids, list | tuple) or not all(map(_is_integer, ids)):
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
    """A hash of what each id spells, which a tokenizer keeps when it is saved in another format."""
    if tokenizer not in _fingerprints:
        digest, vocabulary = hashlib.sha256(), tokenizer.vocabulary
        # Only SentencePiece spells <unk>. Stores of version 1 take <step> as its file has it.
        controls = {token for name, token in vocabulary.controls.items() if name != STEP}
        for token in range(tokenizer.vocab_size):
            spelling = b"" if token in controls else vocabulary.token_bytes(token, MID_TEXT) or b""
            digest.update(b"%d:%b" % (len(spelling), spelling))
        _fingerprints[tokenizer] = digest.hexdigest()
    return _fingerprints[tokenizer]


def check_order(name: str, order: Any) -> None:
    if not _is_integer(order) or not 2 <= order <= MAX_ORDER:
        raise SettingError(f"{name} must be a whole number from 2 to {MAX_ORDER}, got {order!r}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _encoded(documents: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    for number, document in enumerate(documents):
        try:
            yield tokenizer.encode(document, bos=False)
        except PromptError as e:
            raise PromptError(f"Document {number}: {e}") from None


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SettingError(f"{path!r:.60} is not a path. Give the name of the store's file.")
    return as_path(path)
