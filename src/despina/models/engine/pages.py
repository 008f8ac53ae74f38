"""Who holds each page of the KV cache, and which prefix a page can stand for."""

from __future__ import annotations

import array
import collections
import hashlib
from collections.abc import Iterable, Sequence


def digest_of(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by all that its keys depend on: its tokens, and the digest of the page before."""
    return hashlib.sha256(before + array.array("q", tokens).tobytes()).digest()


class PagePool:
    """A page that nobody holds keeps its prefix until it is needed, and the longest unused goes first."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._unused: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unused)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is here."""
        pages = []
        for digest in digests:
            if (page := self._page_by_digest.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` pages and `count` new ones, or none if there are too few."""
        if count + sum(page in self._unused for page in shared) > self.free:
            return None
        for page in shared:
            self._unused.pop(page, None)
        while len(self._blank) < count:
            self.forget([next(iter(self._unused))])
        pages = [*shared, *(self._blank.pop() for _ in range(count))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # The end of a prefix is of no use without its start, so it must be evicted first.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_by_page:
                self._unused[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full page to later requests."""
        if digest not in self._page_by_digest:
            self._page_by_digest[digest], self._digest_by_page[page] = page, digest

    def forget(self, pages: Iterable[int]) -> None:
        """No later request will find these pages."""
        for page in pages:
            if page in self._digest_by_page:
                del self._page_by_digest[self._digest_by_page.pop(page)]
            if page in self._unused:
                del self._unused[page]
                self._blank.append(page)
