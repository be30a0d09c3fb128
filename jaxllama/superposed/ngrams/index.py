"""Counts n-grams by binary search. This is an FM-index, sorted only as deep as the longest context.

Each position of the corpus is a row. Rows are ordered by their token, then by the one before it,
and so on, so the places where a context ends are one run of rows. The rows of that run which token
t follows are as many as the n-gram's count, and their ranks among all the rows that t follows give
the run of the longer context. So the text itself is not needed.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

Run = tuple[int, int]  # the first row, and the one after the last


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
