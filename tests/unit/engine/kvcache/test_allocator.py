"""The allocator and its prefix cache, over a storage that only remembers what each page holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.kvcache.allocator import PageAllocator


class Storage:
    page_size = 1

    def __init__(self, pages, host_pages=0):
        self.pages, self.host_pages = pages, host_pages
        self.device, self.host = [None] * pages, [None] * host_pages

    def spill(self, pages, host_pages):
        assert len(set(host_pages)) == len(host_pages)
        for page, place in zip(pages, host_pages, strict=True):
            self.host[place] = self.device[page]

    def fetch(self, pages, host_pages):
        for page, place in zip(pages, host_pages, strict=True):
            self.device[page] = self.host[place]


def prefixes(text):
    return [text[: end + 1].encode() for end in range(len(text))]


def run(allocator, storage, text):
    """Returns its pages, and how many of them were cached."""
    pages = allocator.claim(digests := prefixes(text))
    found = len(pages)
    pages += allocator.take(len(text) - found)
    for page, digest in zip(pages[found:], digests[found:], strict=True):
        storage.device[page] = digest
        allocator.publish(page, digest)
    return pages, found


@given(
    actions=st.lists(st.text("ab", min_size=1, max_size=6) | st.integers(0, 5), max_size=60),
    keep=st.sampled_from([0, 3, 12]),
    host_pages=st.sampled_from([0, 2, 9]),
)
def test_every_holder_reads_its_own_prefix_and_no_page_is_lost(actions, keep, host_pages):
    storage, held = Storage(12, host_pages), []
    allocator = PageAllocator(storage, keep)
    for action in actions:
        if isinstance(action, int):
            if held:
                allocator.release(held.pop(action % len(held))[1])
        elif allocator.used + len(action) - allocator.shared(prefixes(action)) <= 12:
            held.append((action, run(allocator, storage, action)[0]))
        for text, pages in held:
            assert [storage.device[page] for page in pages] == prefixes(text)
        assert allocator.used == len({page for _, pages in held for page in pages})
        assert allocator.cached[0] <= keep
    for _, pages in held:
        allocator.release(pages)
    assert sorted(allocator.take(12)) == list(range(12))
    with pytest.raises(ValueError, match="0 are free"):
        allocator.take(1)


@pytest.mark.parametrize(("host_pages", "found"), [(0, [2, 0]), (1, [3, 1]), (8, [4, 4])])
def test_the_oldest_prefix_goes_first_from_its_end_and_the_host_catches_it(host_pages, found):
    results = []
    for newer in ("xyzw", "xyzwv"):
        storage = Storage(6, host_pages)
        allocator = PageAllocator(storage, keep=6)
        for text in ("abcd", newer, newer + "u" * (len(newer) - 4)):
            allocator.release(run(allocator, storage, text)[0])
        results.append(run(allocator, storage, "abcd")[1])
    assert results == found
