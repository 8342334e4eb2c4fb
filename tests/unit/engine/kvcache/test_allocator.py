"""The allocator and its prefix cache, over a storage that only remembers what each page holds."""

from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.kvcache.allocator import PageAllocator


class FakeStorage:
    page_size = 1

    def __init__(self, pages, host_pages=0):
        self.pages = pages
        self.host_pages = host_pages
        self.device = [None] * pages
        self.host = [None] * host_pages

    def spill(self, pages, host_pages):
        assert len(set(host_pages)) == len(host_pages)
        for page, host_page in zip(pages, host_pages, strict=True):
            self.host[host_page] = self.device[page]

    def fetch(self, pages, host_pages):
        for page, host_page in zip(pages, host_pages, strict=True):
            self.device[page] = self.host[host_page]


class Holder(NamedTuple):
    """A sequence that has one page for each letter of its text."""

    text: str
    pages: list[int]
    cached_pages: int


def prefixes(text):
    """Returns the digest of each page, which here is simply the text up to it."""
    return [text[: end + 1].encode() for end in range(len(text))]


def compute(allocator, storage, text):
    """Takes what the cache has of a text, and writes and publishes the rest."""
    digests = prefixes(text)
    cached_pages = allocator.claim_prefix(digests)
    new_pages = allocator.allocate(len(text) - len(cached_pages))
    for page, digest in zip(new_pages, digests[len(cached_pages) :], strict=True):
        storage.device[page] = digest
        allocator.publish(page, digest)
    return Holder(text, cached_pages + new_pages, len(cached_pages))


@given(
    actions=st.lists(st.text("ab", min_size=1, max_size=6) | st.integers(0, 5), max_size=60),
    max_idle=st.sampled_from([0, 3, 12]),
    host_pages=st.sampled_from([0, 2, 9]),
)
def test_every_holder_reads_its_own_prefix_and_no_page_is_lost(actions, max_idle, host_pages):
    """An action is a text to compute if it fits, or the index of a holder to release."""
    storage = FakeStorage(12, host_pages)
    allocator = PageAllocator(storage, max_idle)
    holders = []
    for action in actions:
        if isinstance(action, int):
            if holders:
                allocator.release(holders.pop(action % len(holders)).pages)
        elif allocator.used + len(action) - allocator.count_shared(prefixes(action)) <= 12:
            holders.append(compute(allocator, storage, action))
        for holder in holders:
            assert [storage.device[page] for page in holder.pages] == prefixes(holder.text)
        assert allocator.used == len({page for holder in holders for page in holder.pages})
        assert allocator.cached <= max_idle

    for holder in holders:
        allocator.release(holder.pages)
    assert sorted(allocator.allocate(12)) == list(range(12))
    with pytest.raises(ValueError, match="0 are free"):
        allocator.allocate(1)


@pytest.mark.parametrize(("host_pages", "expected"), [(0, [2, 0]), (1, [3, 1]), (8, [4, 4])])
def test_the_oldest_prefix_goes_first_from_its_end_and_the_host_catches_it(host_pages, expected):
    still_cached = []
    for newer_texts in (["xyzw", "xyzw"], ["xyzwv", "xyzwvu"]):
        storage = FakeStorage(6, host_pages)
        allocator = PageAllocator(storage, max_idle=6)
        for text in ("abcd", *newer_texts):
            allocator.release(compute(allocator, storage, text).pages)
        still_cached.append(compute(allocator, storage, "abcd").cached_pages)
    assert still_cached == expected
