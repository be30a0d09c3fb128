"""Gives rows their pages of the KV cache, with prefix caching. Nothing here needs JAX.

A row with a sliding window frees the pages behind it and allocates others ahead, but a page that
other rows share stays allocated. So a row that cannot be preempted shares no pages until it has all
that it will need.
"""

from collections.abc import Sequence

from jaxllama.engine.block_pool import BlockPool, CacheHit, hash_page
from jaxllama.engine.request import CachedWindow, Row
from jaxllama.utils.arithmetic import ceil_div

_HEADROOM_PAGES = 4  # that a new row gets beyond its prompt, so that a full pool admits no more


class KVCacheManager:
    def __init__(self, replicas: int, pages: int, page_size: int) -> None:
        self.block_pools = [BlockPool(pages) for _ in range(replicas)]
        self._pool_size, self._page_size = pages, page_size

    def allocated_length(self, row: Row) -> int:
        """The length up to which the row has slots."""
        if row.request.has_own_cache:
            return row.request.end
        return (row.pages_behind + len(row.pages)) * self._page_size

    def allocate(self, row: Row, replicas: Sequence[int]) -> bool:
        """Gives it pages in the replica where most of it is cached, or else the first with room."""
        hits = {replica: self._cache_hit(row, replica) for replica in replicas}
        for replica in sorted(replicas, key=lambda r: -hits[r].end):
            pool, hit = self.block_pools[replica], hits[replica]
            wanted = self._pages_wanted(row, hit.behind)
            if wanted - sum(not pool.is_free(page) for page in hit.pages) <= pool.num_free:
                row.pages = [pool.share(page) for page in hit.pages]
                row.pages += pool.allocate(wanted - len(hit.pages))
                row.replica, row.pages_behind, row.cached_pages = replica, hit.behind, hit.end
                row.computed = hit.end * self._page_size
                if row.length == len(row.request.prompt):
                    row.cached_tokens = row.computed
                return True
        return False

    def extend(self, row: Row, length: int) -> None:
        """Allocates pages for `length` tokens, or as many as are free."""
        pool = self.block_pools[row.replica]
        missing = self._pages_for(length - self.allocated_length(row))
        row.pages += pool.allocate(min(missing, pool.num_free))

    def slide_window(self, row: Row, window: CachedWindow) -> None:
        """Frees the pages that its next query cannot see, and allocates others for what follows.

        A step in flight may still read them, but it ends before the next one writes.
        """
        behind = max(0, row.computed - window.looks_back) // self._page_size
        if passed := behind - row.pages_behind:
            self._cache_up_to(row, behind * self._page_size)
            self.block_pools[row.replica].free(row.pages[:passed])
            row.pages, row.pages_behind = row.pages[passed:], behind
            row.cached_pages = max(row.cached_pages, behind)
            self.extend(row, (behind + self._pages_wanted(row, behind)) * self._page_size)

    def cache_full_pages(self, row: Row) -> None:
        if not self._must_own_pages(row, row.pages_behind):
            self._cache_up_to(row, row.computed)

    def free(self, row: Row) -> None:
        self._cache_up_to(row, row.computed)
        self.block_pools[row.replica].free(row.pages)
        row.pages, row.pages_behind, row.computed, row.draft.computed = [], 0, 0, 0

    def _cache_hit(self, row: Row, replica: int) -> CacheHit:
        # The last token is always computed, because its logits are needed.
        count = self._hash_pages(row, row.length - 1, row.request.max_cache_hit)
        pool, hashes, window = (
            self.block_pools[replica],
            row.page_hashes[:count],
            row.request.window,
        )
        if window is None:
            return pool.longest_hit(hashes)
        hit = pool.longest_hit_in_window(hashes, self._pages_for(window.looks_back))
        return CacheHit(0, []) if self._must_own_pages(row, hit.behind) else hit

    def _pages_wanted(self, row: Row, behind: int) -> int:
        """How many pages it should hold, after the first `behind`."""
        if row.request.has_own_cache:
            return 0
        end, window = self._pages_for(row.request.end - 1), row.request.window
        if row.is_preemptible:
            end = min(end, self._pages_for(row.length) + _HEADROOM_PAGES)
        if window is None:
            return end
        return min(end - behind, window.pages(row.queue.token_budget), self._pool_size)

    def _must_own_pages(self, row: Row, behind: int) -> bool:
        if row.is_preemptible:
            return False
        return behind + self._pages_wanted(row, behind) < self._pages_for(row.request.end - 1)

    def _cache_up_to(self, row: Row, length: int) -> None:
        full = self._hash_pages(row, min(length, len(row.tokens)), row.request.max_cache_write)
        for i in range(row.cached_pages, full):
            self.block_pools[row.replica].cache(row.pages[i - row.pages_behind], row.page_hashes[i])
        row.cached_pages = max(row.cached_pages, full)

    def _hash_pages(self, row: Row, length: int, limit: int | None) -> int:
        """Extends `row.page_hashes` over the full pages of `length` tokens, and counts those."""
        size, hashes = self._page_size, row.page_hashes
        count = (length if limit is None else min(length, limit)) // size
        for i in range(len(hashes), count):
            parent = hashes[-1] if hashes else _salt(row)
            hashes.append(hash_page(parent, row.tokens[i * size : (i + 1) * size]))
        return count

    def _pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self._page_size)


def _salt(row: Row) -> bytes:
    """All beside its tokens that decides whether another row may share its pages."""
    return row.queue.salt + row.request.salt + row.request.options.cache_salt.encode()
