"""The prefix cache for what a sequence overwrites: its recurrent state, and the rings of its sliding windows.

Such pages cannot be shared, so the cache keeps copies. A window's page is copied when it is full. The state is copied
only at a few *checkpoints*, since it is large. A prefix can be reused if the cache has all that is needed to go on from
its end: the state at that length, and the windows' last pages.

A copy is made before any token has shown that it is finite. Until one has, it lies under a digest that only its own
sequence knows.
"""

from dataclasses import dataclass

from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache.allocator import PageAllocator
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.page_layout import PageLayout

CHECKPOINT_TOKENS = 2048
"""A long prompt has a checkpoint at each multiple of this."""


@dataclass(frozen=True)
class Snapshots:
    """Finds and makes the copies. In all methods, `digests` are those of the sequence's first whole pages."""

    allocator: PageAllocator
    layout: PageLayout
    page_size: int

    def reusable_pages(self, sequence: Sequence, digests: list[bytes]) -> int:
        """Returns how many pages long the longest prefix is from which the cache lets a sequence go on."""
        pages = self._shared_pages(digests)
        lowest_checked = pages  # the windows' pages from this one up to `pages` are known to be there
        while pages and self.layout.has_private_pages:
            if lowest_checked > self._first_window_page(pages):
                lowest_checked -= 1
                if not all(key in self.allocator for key in self._window_keys(digests, lowest_checked)):
                    pages = lowest_checked
            elif all(key in self.allocator for key in self._state_keys(sequence, digests, pages)):
                break
            else:
                pages -= 1
                lowest_checked = min(lowest_checked, pages)
        return pages

    def keys(self, sequence: Sequence, digests: list[bytes], pages: int) -> dict[bytes, int]:
        """Returns the digests of the copies that end a prefix, each with its index among the private pages."""
        keys = self._state_keys(sequence, digests, pages)
        for page in range(self._first_window_page(pages), pages):
            keys |= self._window_keys(digests, page)
        return keys

    def begin(self, sequence: Sequence, digests: list[bytes]) -> None:
        """Decides what is to be copied of a sequence that has just been given its pages."""
        sequence.copied_pages = sequence.computed // self.page_size
        sequence.checkpoints = []
        if sequence.handoff is Handoff.RECEIVE:
            sequence.copied_pages = max(sequence.copied_pages, self._first_sent_page(sequence))
        elif self.layout.state_pages:
            end = len(digests) * self.page_size
            # Where its prompt parts from the cached ones, the next prompt is likely to part too.
            parting = self._shared_pages(digests) * self.page_size
            lengths = {end, parting, *range(0, end, CHECKPOINT_TOKENS)}
            lengths -= {length for length in lengths for run, _ in sequence.two_way_runs if length in run}
            sequence.checkpoints = sorted(length for length in lengths if length > sequence.computed)

    def is_due(self, sequence: Sequence) -> bool:
        """Tells whether a sequence has reached a checkpoint, or filled a page of its windows."""
        if sequence.checkpoints[:1] == [sequence.computed]:
            return True
        return bool(self.layout.rings) and sequence.computed // self.page_size > sequence.copied_pages

    def copy(self, sequence: Sequence, digests: list[bytes]) -> None:
        """Copies what is due. `digests` reach as far as the sequence is computed, or are none if it is not cached."""
        keys: dict[bytes, int] = {}
        for page in range(sequence.copied_pages, len(digests)):
            keys |= self._window_keys(digests, page)
        sequence.copied_pages = max(sequence.copied_pages, sequence.computed // self.page_size)
        if sequence.checkpoints[:1] == [sequence.computed]:
            del sequence.checkpoints[0]
            keys |= self._state_keys(sequence, digests, len(digests))
        new = {key: index for key, index in keys.items() if key not in self.allocator}
        if new:
            self.allocator.publish_copies({_secret(sequence, key): sequence.private_pages[new[key]] for key in new})
            sequence.unverified += new

    def reveal(self, sequence: Sequence) -> None:
        """Lets other sequences find a sequence's copies."""
        for key in sequence.unverified:
            self.allocator.rename(_secret(sequence, key), key)
        sequence.unverified.clear()

    def _shared_pages(self, digests: list[bytes]) -> int:
        """Returns how many of the pages the cache has, of the layers that see every token."""
        return len(self.allocator.cached_prefix(digests)) if self.layout.grows else len(digests)

    def _first_window_page(self, pages: int) -> int:
        if not self.layout.rings:
            return pages
        return self.layout.window_start(pages * self.page_size, self.page_size) // self.page_size

    def _first_sent_page(self, sequence: Sequence) -> int:
        return self.layout.window_start(len(sequence.tokens), self.page_size) // self.page_size

    def _window_keys(self, digests: list[bytes], page: int) -> dict[bytes, int]:
        layout = self.layout
        return {b"%b ring %d" % (digests[page], ring): layout.ring_index(ring, page) for ring in range(layout.rings)}

    def _state_keys(self, sequence: Sequence, digests: list[bytes], pages: int) -> dict[bytes, int]:
        if not pages or sequence.handoff is Handoff.RECEIVE:  # a hand-off brings the state
            return {}
        return {b"%b state %d" % (digests[pages - 1], index): index for index in range(self.layout.state_pages)}


def _secret(sequence: Sequence, key: bytes) -> bytes:
    return b"%b of %d" % (key, sequence.id)
