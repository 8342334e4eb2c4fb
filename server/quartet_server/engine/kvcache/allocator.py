"""Who has which pages of a KV pool, and which prefixes the others still hold."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol


class Storage(Protocol):
    pages: int
    host_pages: int
    page_size: int

    def spill(self, pages: list[int], host_pages: list[int], /) -> None:
        """Copy pages to the host's pool."""

    def fetch(self, pages: list[int], host_pages: list[int], /) -> None:
        """Copy them back."""


class PageAllocator:
    """A full page that was published under its prefix's digest can be shared, and outlives its users.

    Up to `keep` such idle pages stay. The least recently used go first, to the host's pool if there is one. The pages
    that were freed last go out first, so a large pool under a light load leaves most memory untouched.
    """

    def __init__(self, storage: Storage, keep: int) -> None:
        self.total = storage.pages
        self._storage = storage
        self._keep = keep
        self._free = list(reversed(range(storage.pages)))
        self._users: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._host_free = list(reversed(range(storage.host_pages)))
        self._host: OrderedDict[bytes, int] = OrderedDict()
        self._highest = self._highest_host = -1

    @property
    def touched(self) -> int:
        """The pages of both pools that have ever been handed out."""
        return self._highest + self._highest_host + 2

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> tuple[int, int]:
        """Idle pages in the pool, and in the host's."""
        return len(self._idle), len(self._host)

    def shared(self, digests: Sequence[bytes]) -> int:
        """How many pages of this prefix are in use already, and so would cost nothing."""
        return sum(self._pages.get(digest) in self._users for digest in self._known(digests))

    def claim(self, digests: Sequence[bytes]) -> list[int]:
        """The pages of the longest start of this prefix that is cached. There must be room for them."""
        known = self._known(digests)
        away = {digest: self._host.pop(digest) for digest in known if digest not in self._pages}
        for page in (self._pages[digest] for digest in known if digest not in away):
            self._users[page] = self._users.get(page, 0) + 1
            self._idle.pop(page, None)
        if away:
            self._storage.fetch(pages := self.take(len(away)), list(away.values()))
            self._host_free += away.values()
            for page, digest in zip(pages, away, strict=True):
                self.publish(page, digest)
        return [self._pages[digest] for digest in known]

    def take(self, count: int) -> list[int]:
        if count > self.total - self.used:
            raise ValueError(f"{count} pages are wanted, and {self.total - self.used} are free.")
        self._evict(count - len(self._free))
        pages = [self._free.pop() for _ in range(count)]
        self._highest = max([self._highest, *pages])
        self._users.update(dict.fromkeys(pages, 1))
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """The page is full, and is never written again."""
        if digest not in self._pages:
            self._pages[digest], self._digests[page] = page, digest
            if digest in self._host:
                self._host_free.append(self._host.pop(digest))

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._digests:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        self._evict(len(self._idle) - self._keep)

    def _known(self, digests: Sequence[bytes]) -> list[bytes]:
        return list(itertools.takewhile(lambda digest: digest in self._pages or digest in self._host, digests))

    def _evict(self, count: int) -> None:
        moves: dict[int, int] = {}  # by destination, since a later page may push out an earlier one
        for _ in range(count):
            page, _ = self._idle.popitem(last=False)
            del self._pages[digest := self._digests.pop(page)]
            self._free.append(page)
            if self._host_free or self._host:
                place = self._host_free.pop() if self._host_free else self._host.popitem(last=False)[1]
                self._host[digest], moves[place] = place, page
        if moves:
            self._highest_host = max(self._highest_host, *moves)
            self._storage.spill(list(moves.values()), list(moves))
