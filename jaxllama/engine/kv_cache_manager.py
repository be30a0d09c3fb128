"""Which pages a row holds: how it finds, shares and gives them back. Nothing here needs JAX.

A row with a window trades the pages behind it for pages ahead. A page that others share does not
come free in that trade. So an evicted row, which must never be short of pages again, shares none
until it holds its last.
"""

from collections.abc import Sequence

from jaxllama.engine.block_pool import Pages, Prefix, page_key
from jaxllama.engine.request import Row
from jaxllama.engine.window import CachedWindow
from jaxllama.utils.arithmetic import ceil_div

_HEADROOM_PAGES = 4  # that a new row gets beyond its prompt, so that a full pool admits no more


class KVCacheManager:
    def __init__(self, replicas: int, pages: int, page_size: int) -> None:
        self.pages = [Pages(pages) for _ in range(replicas)]
        self._count, self._page_size = pages, page_size

    def reach(self, row: Row) -> int:
        """The length up to which the row has slots."""
        return (row.pages_behind + len(row.pages)) * self._page_size

    def admit(self, row: Row, replicas: Sequence[int]) -> bool:
        """Gives it pages in the replica where most of it is cached, or else the first with room."""
        found = {replica: self._cached_prefix(row, replica) for replica in replicas}
        for replica in sorted(replicas, key=lambda r: -found[r].end):
            pages, (behind, shared) = self.pages[replica], found[replica]
            wanted = self._wanted(row, behind)
            if wanted - sum(not pages.is_idle(page) for page in shared) <= pages.available:
                row.pages = [pages.share(page) for page in shared]
                row.pages += pages.take(wanted - len(shared))
                row.replica, row.pages_behind, row.published = replica, behind, found[replica].end
                row.computed = row.published * self._page_size
                if row.length == len(row.request.prompt):
                    row.cached_tokens = row.computed
                return True
        return False

    def extend(self, row: Row, length: int) -> None:
        """Takes pages for `length` tokens, or as many as there are."""
        pages, missing = self.pages[row.replica], self._pages_for(length - self.reach(row))
        row.pages += pages.take(min(missing, pages.available))

    def slide(self, row: Row, window: CachedWindow) -> None:
        """Gives back the pages that its next query cannot see, and takes others for what follows.

        A step in flight may still read them, but it ends before the next one writes.
        """
        behind = max(0, row.computed - window.looks_back) // self._page_size
        if passed := behind - row.pages_behind:
            self._publish(row, behind * self._page_size)
            self.pages[row.replica].release(row.pages[:passed])
            row.pages, row.pages_behind = row.pages[passed:], behind
            row.published = max(row.published, behind)
            self.extend(row, (behind + self._wanted(row, behind)) * self._page_size)

    def publish(self, row: Row) -> None:
        """Offers its full pages to other rows."""
        if not self._must_own_pages(row, row.pages_behind):
            self._publish(row, row.computed)

    def release(self, row: Row) -> None:
        self._publish(row, row.computed)
        self.pages[row.replica].release(row.pages)
        row.pages, row.pages_behind, row.computed, row.guessing.computed = [], 0, 0, 0

    def _cached_prefix(self, row: Row, replica: int) -> Prefix:
        # The last token is always computed, because its logits are needed.
        reusable = self._hash_pages(row, row.length - 1)
        pages, keys, window = self.pages[replica], row.keys[:reusable], row.request.window
        if window is None:
            return pages.find(keys)
        prefix = pages.find_ending(keys, self._pages_for(window.looks_back))
        return Prefix(0, []) if self._must_own_pages(row, prefix.behind) else prefix

    def _wanted(self, row: Row, behind: int) -> int:
        """How many pages it should hold, after the first `behind`."""
        end, window = self._pages_for(row.request.end - 1), row.request.window
        if not row.was_evicted:
            end = min(end, self._pages_for(row.length) + _HEADROOM_PAGES)
        if window is None:
            return end
        return min(end - behind, window.pages(row.queue.budget), self._count)

    def _must_own_pages(self, row: Row, behind: int) -> bool:
        if not row.was_evicted:
            return False
        return behind + self._wanted(row, behind) < self._pages_for(row.request.end - 1)

    def _publish(self, row: Row, length: int) -> None:
        full = self._hash_pages(row, min(length, len(row.tokens)))
        for i in range(row.published, full):
            self.pages[row.replica].publish(row.pages[i - row.pages_behind], row.keys[i])
        row.published = max(row.published, full)

    def _hash_pages(self, row: Row, length: int) -> int:
        """Extends `row.keys` over the full pages of `length` tokens, and counts those pages."""
        size = self._page_size
        for i in range(len(row.keys), length // size):
            before = row.keys[-1] if row.keys else row.queue.salt + row.salt
            row.keys.append(page_key(before, row.tokens[i * size : (i + 1) * size]))
        return length // size

    def _pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self._page_size)
