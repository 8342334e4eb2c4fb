"""How many pages of a KV pool a sequence takes. The worker sizes pools by it, and the rank schedules by it."""

from msgspec import Struct

UNLIMITED_PAGES = 1 << 31

WINDOW_ALIGNMENT = 64
"""A window's KV is kept and sent from a multiple of this many tokens on, at which a page of every backend begins."""


class PageLayout(Struct, frozen=True):
    """What a model keeps in pages. All pages have one size, so one pool serves every kind of layer.

    Layers that see every token take one more page for each page of tokens, and sequences with the same prefix share
    those pages. The other layers keep a bounded amount that they overwrite, in pages that are *private* to a sequence:
    first those of the recurrent state, and then those of the rings, which take turns.
    """

    grows: bool = True
    """Whether any layer sees every token."""
    state_pages: int = 0
    rings: int = 0
    """How many groups the layers with a sliding window form. A page holds one group's KV for one page of tokens."""
    ring_pages: int = 0
    """The most pages of one ring. After those, a new page of tokens takes the place of the oldest."""
    window: int = 0
    """The most tokens that a row of those layers sees."""

    @property
    def has_private_pages(self) -> bool:
        return bool(self.state_pages or self.rings)

    def private_pages(self, token_pages: int) -> int:
        """Returns how many private pages a sequence needs for this many pages of tokens."""
        return self.state_pages + self.rings * min(self.ring_pages, token_pages)

    def pages(self, token_pages: int) -> int:
        """Returns how many pages a sequence needs in all."""
        return self.grows * token_pages + self.private_pages(token_pages)

    def most_token_pages(self, pages: int) -> int:
        """Returns how many pages of tokens a sequence can have, if it has this many pages in all."""
        if pages < self.pages(self.ring_pages):
            return max(0, pages - self.state_pages) // max(1, self.grows + self.rings)
        return pages - self.private_pages(self.ring_pages) if self.grows else UNLIMITED_PAGES

    def ring_index(self, ring: int, token_page: int) -> int:
        """Returns the index, among a sequence's private pages, at which a ring holds this page of tokens."""
        return self.state_pages + token_page % self.ring_pages * self.rings + ring

    def window_start(self, length: int, page_size: int) -> int:
        """Returns the first token whose KV the rings need, to go on from a sequence of this length."""
        alignment = max(WINDOW_ALIGNMENT, page_size)
        return max(0, length + 1 - self.window) // alignment * alignment
