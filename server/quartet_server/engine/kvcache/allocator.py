"""The page allocator and prefix cache: which pages of a KV pool are in use, and which prefixes the others hold."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Protocol


class PageStorage(Protocol):
    """The memory behind the pages: a pool on the device, and perhaps a second one on the host."""

    pages: int
    host_pages: int
    page_size: int

    def copy(self, pages: list[int], copies: list[int], /) -> None:
        """Copies pages within the device's pool."""

    def spill(self, pages: list[int], host_pages: list[int], /) -> None:
        """Copies pages to the host's pool."""

    def fetch(self, pages: list[int], host_pages: list[int], /) -> None:
        """Copies pages back from the host's pool."""


class PageAllocator:
    """Hands out page numbers. A page is free, in use by one or more sequences, or idle in the prefix cache.

    A full page can be published under the digest of the prefix that it ends. Other sequences can then share it, and it
    stays, idle, after its last user has gone. Up to `max_idle` pages stay so. The least recently used are evicted
    first, to the host's pool if there is one.

    The pages that were freed last are handed out first, so a large pool under a light load leaves most memory
    untouched.
    """

    def __init__(self, storage: PageStorage, max_idle: int) -> None:
        self.total = storage.pages
        self._storage = storage
        self._max_idle = max_idle
        self._free = list(reversed(range(storage.pages)))
        self._user_counts: dict[int, int] = {}
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The published pages that nobody uses, the least recently used first."""
        self._host_free = list(reversed(range(storage.host_pages)))
        self._host_page_by_digest: OrderedDict[bytes, int] = OrderedDict()
        self._highest_page = -1
        self._highest_host_page = -1

    @property
    def touched(self) -> int:
        """The number of pages, in both pools, that have ever been handed out."""
        return (self._highest_page + 1) + (self._highest_host_page + 1)

    @property
    def used(self) -> int:
        return len(self._user_counts)

    @property
    def available(self) -> int:
        """The number of pages that `allocate` can give: the free ones and the idle ones."""
        return self.total - len(self._user_counts)

    @property
    def cached(self) -> int:
        """The number of idle pages in the device's pool."""
        return len(self._idle)

    @property
    def cached_on_host(self) -> int:
        return len(self._host_page_by_digest)

    def __contains__(self, digest: bytes) -> bool:
        """Tells whether either pool has a page under this digest."""
        return digest in self._page_by_digest or digest in self._host_page_by_digest

    def count_shared(self, digests: Sequence[bytes]) -> int:
        """Counts the pages of this prefix that are in use already, and so would cost nothing."""
        return sum(self._page_by_digest.get(digest) in self._user_counts for digest in self.cached_prefix(digests))

    def claim_prefix(self, digests: Sequence[bytes]) -> list[int]:
        """Adds a user to the pages of a prefix's longest cached start, and returns them. They must fit the pool."""
        prefix = self.cached_prefix(digests)
        # Both kinds of page are taken out of the cache first, so that the allocation below cannot evict them.
        on_host: dict[bytes, int] = {}
        for digest in prefix:
            page = self._page_by_digest.get(digest)
            if page is None:
                on_host[digest] = self._host_page_by_digest.pop(digest)
            else:
                self._user_counts[page] = self._user_counts.get(page, 0) + 1
                self._idle.pop(page, None)
        if on_host:
            pages = self.allocate(len(on_host))
            self._storage.fetch(pages, list(on_host.values()))
            self._host_free += on_host.values()
            for page, digest in zip(pages, on_host, strict=True):
                self.publish(page, digest)
        return [self._page_by_digest[digest] for digest in prefix]

    def allocate(self, count: int) -> list[int]:
        """Returns pages for one user to write, evicting idle pages if too few are free."""
        if count > self.available:
            raise ValueError(f"{count} pages are wanted, and {self.available} are free.")
        self._evict(count - len(self._free))
        pages = [self._free.pop() for _ in range(count)]
        self._highest_page = max([self._highest_page, *pages])
        self._user_counts.update(dict.fromkeys(pages, 1))
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page to the prefix cache. The page must be full, and is never written again."""
        if digest in self._page_by_digest:
            return
        self._page_by_digest[digest] = page
        self._digest_by_page[page] = digest
        if digest in self._host_page_by_digest:
            self._host_free.append(self._host_page_by_digest.pop(digest))

    def publish_copies(self, page_by_digest: Mapping[bytes, int]) -> None:
        """Offers the prefix cache copies of pages that will be written again, if there is room for all of them."""
        if len(page_by_digest) > self.available:
            return
        copies = self.allocate(len(page_by_digest))
        self._storage.copy(list(page_by_digest.values()), copies)
        for copy, digest in zip(copies, page_by_digest, strict=True):
            self.publish(copy, digest)
        self.release(copies)

    def withdraw(self, page: int) -> None:
        """Takes a page that has one user out of the prefix cache, so that the user may write it."""
        del self._page_by_digest[self._digest_by_page.pop(page)]

    def rename(self, digest: bytes, new_digest: bytes) -> None:
        """Has an idle page found under another digest, unless it is gone or that digest is taken."""
        if new_digest in self:
            return
        if digest in self._page_by_digest:
            self.publish(self._page_by_digest.pop(digest), new_digest)
        elif digest in self._host_page_by_digest:
            self._host_page_by_digest[new_digest] = self._host_page_by_digest.pop(digest)

    def release(self, pages: Sequence[int]) -> None:
        """Takes one user off each of a sequence's pages."""
        for page in reversed(pages):  # so that a prefix is evicted later than what follows it
            self._user_counts[page] -= 1
            if self._user_counts[page]:
                continue
            del self._user_counts[page]
            if page in self._digest_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)
        self._evict(len(self._idle) - self._max_idle)

    def cached_prefix(self, digests: Sequence[bytes]) -> list[bytes]:
        """Returns the digests up to the first one that neither pool has."""
        return list(itertools.takewhile(self.__contains__, digests))

    def _evict(self, count: int) -> None:
        """Frees the `count` least recently used idle pages, and copies them to the host's pool if there is one."""
        page_by_host_page: dict[int, int] = {}  # by destination, since a later page may push out an earlier one
        for _ in range(count):
            page, _ = self._idle.popitem(last=False)
            digest = self._digest_by_page.pop(page)
            del self._page_by_digest[digest]
            self._free.append(page)
            host_page = self._allocate_host_page()
            if host_page is not None:
                self._host_page_by_digest[digest] = host_page
                page_by_host_page[host_page] = page
        if page_by_host_page:
            self._highest_host_page = max(self._highest_host_page, *page_by_host_page)
            self._storage.spill(list(page_by_host_page.values()), list(page_by_host_page))

    def _allocate_host_page(self) -> int | None:
        """Returns a free page of the host's pool, or else its oldest one. Returns None if it has neither."""
        if self._host_free:
            return self._host_free.pop()
        if self._host_page_by_digest:
            _, oldest_page = self._host_page_by_digest.popitem(last=False)
            return oldest_page
        return None
