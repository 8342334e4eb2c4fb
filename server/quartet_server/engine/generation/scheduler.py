"""Which sequences run, and how many of their tokens go into the next step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.contract.settings import SEGMENT_TOKENS, Admission
from quartet_server.engine.generation.forecast import CROWDED, Forecast, Lengths, peak_tokens
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache.allocator import PageAllocator, Storage
from quartet_server.wire.engine_events import Handoff


class Chunk(NamedTuple):
    sequence: Sequence
    rows: int


@dataclass(frozen=True)
class SchedulerConfig:
    max_running: int
    cached_pages: int
    """The most idle pages to keep for the prefix cache."""
    segment_tokens: int = SEGMENT_TOKENS
    admission: Admission = "forecast"
    guessing: bool = False


class Scheduler:
    """First come, first served, except that a generation that has begun goes before those that have not.

    A sequence is admitted while the forecast peak fits. When that was wrong, the one that has produced least gives way,
    so the one that has produced most always gets on.
    """

    def __init__(
        self,
        storage: Storage,
        policy: SchedulerConfig,
        step_tokens: int,
        cross_attention_tokens: int = 0,
        lengths: Lengths | None = None,
    ) -> None:
        self.allocator = PageAllocator(storage, policy.cached_pages)
        self.lengths = lengths or Lengths()
        self.running: dict[int, Sequence] = {}
        self.cross_attention_pages = math.ceil(cross_attention_tokens / storage.page_size)
        """A sequence's first pages, which hold what it cross-attends to."""
        self._resumed: dict[int, Sequence] = {}
        self._new: dict[int, Sequence] = {}
        self._page_size = storage.page_size
        self._policy = policy
        self._step_tokens = step_tokens
        self._caching = bool(policy.cached_pages or storage.host_pages) and not cross_attention_tokens

    @property
    def longest(self) -> int:
        """The longest sequence that fits, when it is alone."""
        return (self.allocator.total - self.cross_attention_pages) * self._page_size

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.longest:
            raise ValueError("The sequence would wait for ever, and all behind it too.")
        self._begin_segment(sequence)
        (self._resumed if sequence.generation.resumed else self._new)[sequence.id] = sequence

    def remove(self, sequence_id: int) -> None:
        self._resumed.pop(sequence_id, None)
        self._new.pop(sequence_id, None)
        if sequence := self.running.pop(sequence_id, None):
            self.allocator.release(sequence.pages)

    def admit(self) -> list[Sequence]:
        admitted = []
        while (queue := self._resumed or self._new) and len(self.running) < self._policy.max_running:
            sequence = next(iter(queue.values()))
            prefix = self._digests(sequence, len(sequence.tokens) - 1)  # the last token is computed for its logits
            sequence.borrowed = self.allocator.shared(prefix)
            if self.running and not self._fits(sequence):
                break
            sequence.pages = self.allocator.claim(prefix)
            sequence.published = len(sequence.pages)
            sequence.cached = sequence.computed = len(sequence.pages) * self._page_size
            sequence.pages += self.allocator.take(self._pages(sequence) - len(sequence.pages))
            self.running[sequence.id] = queue.pop(sequence.id)
            admitted.append(sequence)
        return admitted

    def renew(self, sequence: Sequence) -> bool:
        """Whether there is room for its next segment."""
        self._begin_segment(sequence)
        return len(self.running) == 1 or self._fits()

    def make_room(self) -> list[Sequence]:
        """Gives a page to each sequence that has filled its last, and returns those that were removed for that."""
        growing = [sequence for sequence in self.running.values() if self._pages(sequence) > len(sequence.pages)]
        preempted = []
        while len(growing) > self.allocator.total - self.allocator.used:
            streams = (sequence for sequence in reversed(self.running.values()) if sequence.handoff is not Handoff.SEND)
            preempted.append(victim := min(streams, key=lambda sequence: sequence.produced))
            growing = [sequence for sequence in growing if sequence is not victim]
            self.remove(victim.id)
        for sequence, page in zip(growing, self.allocator.take(len(growing)), strict=True):
            sequence.pages.append(page)
        return preempted

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Gives it pages for this many tokens more than it has, if that leaves one for each other sequence to grow."""
        missing = self._pages(sequence, tokens) - len(sequence.pages)
        if missing > max(0, self.allocator.total - self.allocator.used - len(self.running)):
            return False
        if missing > 0:
            sequence.pages += self.allocator.take(missing)
        return True

    def plan(self, most_rows: int = 1 << 30, beside_streams: int = 1 << 30) -> list[Chunk]:
        """Every stream gets its token. Prompts share the rest of the step, oldest first, and are cut where it ends."""
        ready = [sequence for sequence in self.running.values() if sequence.fed]
        chunks = [Chunk(sequence, 1) for sequence in ready if sequence.pending == 1][:most_rows]
        room = min(most_rows - len(chunks), max(self._step_tokens - len(chunks), math.ceil(self._step_tokens / 2)))
        room = min(room, beside_streams) if chunks else room
        for sequence in ready:
            if sequence.pending > 1 and room:
                chunks.append(Chunk(sequence, min(sequence.pending, room)))
                room -= chunks[-1].rows
        return chunks

    def publish(self, sequence: Sequence) -> None:
        """Offers the pages that it has filled to the prefix cache."""
        if (full := sequence.computed // self._page_size) > sequence.published:
            digests = self._digests(sequence, sequence.computed)
            for index in range(sequence.published, len(digests)):
                self.allocator.publish(sequence.pages[index], digests[index])
            sequence.published = full

    def _digests(self, sequence: Sequence, tokens: int) -> list[bytes]:
        caching = self._caching and sequence.generation.cache
        return sequence.digests(self._page_size)[: tokens // self._page_size] if caching else []

    def _pages(self, sequence: Sequence, more: int = 0) -> int:
        return self.cross_attention_pages + math.ceil((len(sequence.tokens) + more) / self._page_size)

    def _begin_segment(self, sequence: Sequence) -> None:
        more = 0 if sequence.handoff is Handoff.SEND else self._policy.segment_tokens
        sequence.segment_end = min(sequence.max_length, len(sequence.tokens) + more)

    def _fits(self, *newcomers: Sequence) -> bool:
        size, total = self._page_size, self.allocator.total
        used = self.allocator.used + sum(self._pages(sequence) - sequence.borrowed for sequence in newcomers)
        worst = self._policy.admission == "worstCase" or used >= CROWDED * total

        def forecast(sequence: Sequence) -> Forecast:
            end, length = sequence.segment_end, len(sequence.tokens)
            if not worst:
                end = min(end, sequence.prompt_length + self.lengths.expected(sequence.produced))
            unused = size - 1  # at most, of its last page
            return Forecast(length + unused + (self.cross_attention_pages - sequence.borrowed) * size, end - length)

        # Borrowed pages whose first user has gone.
        orphans = self.allocator.used - sum(len(it.pages) - it.borrowed for it in self.running.values())
        return peak_tokens(map(forecast, (*self.running.values(), *newcomers))) <= (total - orphans) * size
