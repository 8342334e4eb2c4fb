"""Which sequences run, and how many of their tokens go into the next step."""

import math
from typing import NamedTuple

from quartet_server.engine.pages import PageAllocator
from quartet_server.engine.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    rows: int


class Scheduler:
    """First come, first served. A sequence is admitted with room for its longest answer, so none is ever stopped."""

    def __init__(self, pages: int, page_size: int, max_running: int, step_tokens: int, memory_tokens: int = 0) -> None:
        self.allocator = PageAllocator(pages)
        self.waiting: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}
        self._page_size = page_size
        self._max_running = max_running
        self._step_tokens = step_tokens
        self.memory_pages = math.ceil(memory_tokens / page_size)
        """A sequence's first pages, which hold what it cross-attends to."""

    @property
    def longest(self) -> int:
        """The longest sequence that fits, when it is alone."""
        return (self.allocator.total - self.memory_pages) * self._page_size

    def add(self, sequence: Sequence) -> None:
        if sequence.most_stored > self.longest:
            raise ValueError("The sequence would wait for ever, and all behind it too.")
        self.waiting[sequence.id] = sequence

    def remove(self, sequence_id: int) -> None:
        self.waiting.pop(sequence_id, None)
        if sequence := self.running.pop(sequence_id, None):
            self.allocator.release(sequence.reservation)

    def admit(self) -> list[Sequence]:
        admitted = []
        while self.waiting and len(self.running) < self._max_running:
            sequence = next(iter(self.waiting.values()))
            if (reservation := self.allocator.reserve(self._pages(sequence.most_stored))) is None:
                break
            sequence.reservation = reservation
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            admitted.append(sequence)
        return admitted

    def plan(self) -> list[Chunk]:
        """Every stream gets its token. Prompts share the rest of the step, oldest first, and are cut where it ends."""
        ready = [sequence for sequence in self.running.values() if sequence.fed]
        chunks = [Chunk(sequence, 1) for sequence in ready if sequence.pending == 1]
        room = max(self._step_tokens - len(chunks), math.ceil(self._step_tokens / 2))
        for sequence in ready:
            if sequence.pending > 1 and room:
                chunks.append(Chunk(sequence, min(sequence.pending, room)))
                room -= chunks[-1].rows
        for sequence, rows in chunks:
            self.make_room(sequence, sequence.computed + rows)
        return chunks

    def make_room(self, sequence: Sequence, tokens: int) -> None:
        self.allocator.grow(sequence.reservation, self._pages(tokens))

    def _pages(self, tokens: int) -> int:
        return self.memory_pages + math.ceil(tokens / self._page_size)
