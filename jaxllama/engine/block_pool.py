"""One replica's pages of the KV cache: their reference counts, and the prefix cache.

A page is what vLLM calls a block. Here that word is taken by the transformer's blocks.
"""

import array
import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple


def hash_page(parent_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Identifies a full page by its tokens and all those before them."""
    data = parent_hash + array.array("i", tokens).tobytes()
    return hashlib.blake2b(data, digest_size=16).digest()


class CacheHit(NamedTuple):
    """The cached start of a row."""

    behind: int  # its first pages, which lie behind its window and may be gone
    pages: list[int]  # the others

    @property
    def end(self) -> int:
        return self.behind + len(self.pages)


class BlockPool:
    """A free page keeps its contents until it is needed. The least recently used goes first."""

    def __init__(self, count: int) -> None:
        self._references = [0] * count
        self._free = collections.OrderedDict.fromkeys(range(count))
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def longest_hit(self, hashes: Sequence[bytes]) -> CacheHit:
        pages = []
        for each in hashes:
            if each not in self._page_of:
                break
            pages.append(self._page_of[each])
        return CacheHit(0, pages)

    def longest_hit_in_window(self, hashes: Sequence[bytes], needed: int) -> CacheHit:
        """The longest start of `hashes` whose last `needed` pages are cached."""
        end = len(hashes)
        for i in reversed(range(end)):
            if hashes[i] not in self._page_of:
                end = i
            elif end - i == needed:
                break
        behind = max(0, end - needed)
        return CacheHit(behind, [self._page_of[each] for each in hashes[behind:end]])

    def share(self, page: int) -> int:
        self._references[page] += 1
        self._free.pop(page, None)
        return page

    def allocate(self, count: int) -> list[int]:
        """Pages to write to. Whatever they held leaves the prefix cache."""
        pages = [self.share(next(iter(self._free))) for _ in range(count)]
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
        return pages

    def cache(self, page: int, page_hash: bytes) -> None:
        """Offers a full page to later rows with the same prefix."""
        if page_hash not in self._page_of and page not in self._hash_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def free(self, pages: Sequence[int]) -> None:
        # A prefix's end is evicted before its start, without which it would be useless.
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of)
