"""Counts n-grams by binary search. This is an FM-index, sorted only as deep as the longest context.

Each position of the corpus is a row. Rows are ordered by their token, then by the one before it,
and so on, so the places where a context ends are one run of rows. The rows of that run which token
t follows are as many as the n-gram's count, and their ranks among all the rows that t follows give
the run of the longer context. So the text itself is not needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from jaxllama.errors import Error

Run = tuple[int, int]  # the first row, and the one after the last

_MAX_ROWS = 2**32 - 1
_CHUNK = 2**15  # rows worked on at once, which then stay in the processor's cache


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """The id `vocab_size` ends each document, and no context holds it."""

    max_order: int
    starts: np.ndarray  # token t's rows are starts[t] to starts[t + 1]
    followers: np.ndarray  # the token that comes after each row
    links: np.ndarray  # from starts[t] on, the rows that t follows, ascending

    @functools.cached_property
    def vocab_size(self) -> int:
        return len(self.starts) - 2

    @functools.cached_property
    def checksum(self) -> str:
        """Of all that it holds."""
        digest = xxhash.xxh3_64(b"%d " % self.max_order)
        for array in (self.starts, self.links, self.followers):
            digest.update(array.data)
        return digest.hexdigest()

    def count(self, ngram: Sequence[int]) -> int:
        first, last = self._runs(ngram).get(len(ngram), (0, 0))
        return last - first

    def probabilities(
        self,
        contexts: Sequence[Sequence[int]],
        weights: Mapping[int, float],
        tokens: Sequence[int] | None = None,
    ) -> np.ndarray:
        """`(contexts, tokens)`: the weighted sum over orders of each token's share of what follows.

        Without `tokens`, it is for the whole vocabulary, and takes time in proportion to how
        often the contexts occur.
        """
        # Drafts often end alike, and each run is counted once.
        runs: dict[Run, int] = {}
        terms = []
        for i, context in enumerate(contexts):
            for length, run in self._runs(context[1 - self.max_order :]).items():
                if weight := weights.get(length + 1):
                    terms.append((i, runs.setdefault(run, len(runs)), weight))
        bounds = np.array(list(runs), np.uint32).reshape(-1, 2)
        counts = self._scan(bounds) if tokens is None else self._search(bounds, tokens)
        totals = (bounds[:, 1] - bounds[:, 0]) - counts[:, -1]
        shares = counts[:, :-1] / np.maximum(totals, 1)[:, None]
        mixed = np.zeros((len(contexts), shares.shape[1]))
        for i, which, weight in terms:
            mixed[i] += weight * shares[which]
        return mixed

    def _runs(self, tokens: Sequence[int]) -> dict[int, Run]:
        """By its length, the run of each ending of `tokens` that the corpus holds."""
        bounds: list[int] = []
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                bounds = []
                continue
            start, end = self.starts[token : token + 2].tolist()
            ranks = self.links[start:end].searchsorted(np.array(bounds, np.uint32)).tolist()
            bounds = [start, end, *(start + rank for rank in ranks)]
            while bounds and bounds[-2] == bounds[-1]:
                del bounds[-2:]
        return dict(enumerate(zip(bounds[::2], bounds[1::2], strict=True), 1))

    def _search(self, bounds: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """How often each token, and last a document's end, follows each run."""
        ranks = np.zeros((len(tokens) + 1, *bounds.shape), np.int64)
        known = [(i, token) for i, token in enumerate(tokens) if token < self.vocab_size]
        for i, token in (*known, (-1, self.vocab_size)):
            # The bounds have the links' type, or NumPy would convert all of the links to theirs.
            ranks[i] = self.links[self.starts[token] : self.starts[token + 1]].searchsorted(bounds)
        return (ranks[..., 1] - ranks[..., 0]).T

    def _scan(self, bounds: np.ndarray) -> np.ndarray:
        """As `_search`, for every token."""
        counts = np.zeros((len(bounds), self.vocab_size + 1), np.int64)
        for row, (first, last) in zip(counts, bounds.tolist(), strict=True):
            row[:] = np.bincount(self.followers[first:last], minlength=len(row))
        return counts


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 2**16 else "<u4")


def build_index(
    documents: Iterable[Sequence[int] | np.ndarray], vocab_size: int, max_order: int
) -> Index:
    """NumPy sorts plain integers many times faster than it finds an order, so each sort here is of
    64-bit keys with tokens in their high bits and a position in their low bits."""
    depth = max_order - 1
    text = _join(documents, vocab_size, depth)
    # A row's context and its follower as one item, which one read from memory fetches.
    size = len(text) - depth
    windows = np.ndarray(size, f"V{max_order * text.itemsize}", text, strides=text.strides)

    keys = np.empty(size, np.uint64)
    _sort_by_token(text[depth - 1 : -1], keys)
    starts = keys.searchsorted(np.arange(vocab_size + 2, dtype=np.uint64) << 32).astype("<u4")
    followers = np.empty(size, text.dtype)
    for rows in _whole_tokens(starts):
        found = windows[keys[rows].astype(np.uint32)].view(text.dtype).reshape(-1, max_order)
        *earlier, latest, following = np.ascontiguousarray(found.T)
        followers[rows] = following[_order([*earlier, latest - latest[0]])]
    del text, windows
    _sort_by_token(followers, keys)
    return Index(max_order, starts, followers, keys.astype("<u4"))


def _join(
    documents: Iterable[Sequence[int] | np.ndarray], vocab_size: int, depth: int
) -> np.ndarray:
    """The documents, each with its end, after the padding that the first context needs."""
    dtype = token_dtype(vocab_size)
    end = np.array(vocab_size, dtype).tobytes()
    padding = end * (depth - 1)
    text = bytearray(padding)
    for ids in documents:
        if len(ids):
            text += np.asarray(ids, dtype).tobytes() + end
        if len(text) > _MAX_ROWS * dtype.itemsize:
            raise Error(f"A store holds up to {_MAX_ROWS:,} tokens. Use a part of the corpus.")
    if len(text) == len(padding):
        raise Error("The corpus is empty. Give it at least one document with text in it.")
    # The first token follows the last end, so that each token follows as many rows as it has.
    text += text[len(padding) : len(padding) + dtype.itemsize]
    return np.frombuffer(text, dtype)


def _sort_by_token(tokens: np.ndarray, keys: np.ndarray) -> None:
    """Fills `keys` with each token above its position, sorted."""
    for start in range(0, len(tokens), _CHUNK):
        chunk = keys[start : start + _CHUNK]
        np.left_shift(tokens[start : start + _CHUNK], 32, out=chunk, dtype=np.uint64)
        chunk |= np.arange(start, start + len(chunk), dtype=np.uint64)
    keys.sort()


def _whole_tokens(starts: np.ndarray) -> Iterator[slice]:
    """Chunks of the rows. No token's rows are in two of them."""
    marks = np.arange(0, starts[-1], _CHUNK, dtype=starts.dtype)
    after = starts.searchsorted(marks, "right")
    cuts = np.union1d(starts[after - 1], np.append(starts[after], starts[-1]))
    return itertools.starmap(slice, itertools.pairwise(cuts.tolist()))


def _order(columns: list[np.ndarray]) -> np.ndarray:
    """`np.lexsort(columns)`, by sorting on as many columns at once as fit in a key."""
    size = len(columns[0])
    widths = [int(column.max()).bit_length() for column in columns]
    low_bits, order = size.bit_length(), None
    while columns:
        keys, used = np.zeros(size, np.uint64), low_bits
        while columns and used + widths[0] <= 64:
            keys |= np.left_shift(columns.pop(0), used, dtype=np.uint64)
            used += widths.pop(0)
        keys = keys if order is None else keys.take(order)
        keys |= np.arange(size, dtype=np.uint64)
        keys.sort()
        keys &= 2**low_bits - 1
        order = keys.view(np.int64) if order is None else order.take(keys.view(np.int64))
    assert order is not None
    return order
