"""Who holds each page of one replica's cache, and which prefix a page can serve."""

import array
import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple


def page_key(key_before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all those before them."""
    return hashlib.blake2b(key_before + array.array("i", tokens).tobytes(), digest_size=16).digest()


class Prefix(NamedTuple):
    """The cached start of a row."""

    behind: int  # its first pages, which are not needed and may be gone
    pages: list[int]  # the others

    @property
    def end(self) -> int:
        return self.behind + len(self.pages)


class Pages:
    """A page that nobody holds keeps its contents until it is needed, oldest first."""

    def __init__(self, count: int) -> None:
        self._holders = [0] * count
        self._idle = collections.OrderedDict.fromkeys(range(count))
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._idle)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def find(self, keys: Sequence[bytes]) -> Prefix:
        """The pages that hold the longest run of `keys` from its start."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return Prefix(0, pages)

    def find_ending(self, keys: Sequence[bytes], needed: int) -> Prefix:
        """The longest start of `keys` whose last `needed` pages are here."""
        end = len(keys)
        for i in reversed(range(end)):
            if keys[i] not in self._page_of:
                end = i
            elif end - i == needed:
                break
        behind = max(0, end - needed)
        return Prefix(behind, [self._page_of[key] for key in keys[behind:end]])

    def share(self, page: int) -> int:
        self._holders[page] += 1
        self._idle.pop(page, None)
        return page

    def take(self, count: int) -> list[int]:
        """Pages to write to."""
        taken = [self.share(next(iter(self._idle))) for _ in range(count)]
        for page in taken:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        return taken

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to later rows with the same prefix."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's end goes before its start, without which it would be useless.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._key_of)
