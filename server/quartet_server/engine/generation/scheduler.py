"""The scheduler: which sequences run, and how many of their tokens go into the next step.

**Admission.** Reserving every request's `max_tokens` would leave most of the KV pool empty, since most answers end far
sooner. So a sequence gets pages only for the tokens that it has, and is admitted if the pool will hold everyone's
*forecast* growth.

**Segments.** A sequence is admitted for one segment of its answer at a time, which bounds its growth even in the worst
case. At a segment's end it is admitted again on the spot, or paused.

**Preemption.** If the forecast was wrong and the pages run out, the sequence that has produced least is paused. The one
that has produced most therefore always gets on.

**Chunked prefill.** Every decoding sequence gets its one row in each step, and prompts are cut to fit what is left.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.contract.settings import SEGMENT_TOKENS, Admission
from quartet_server.engine.generation.forecast import AnswerLengths, Forecast, peak_tokens
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache.allocator import PageAllocator, PageStorage
from quartet_server.wire.engine_events import Handoff

CROWDED_SHARE = 0.85
"""Once this share of the pool is in use, every sequence is taken to run to the end of its segment."""


class Chunk(NamedTuple):
    """A sequence's part in a step: its next `rows` tokens that have no KV yet."""

    sequence: Sequence
    rows: int


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings of one model's scheduling."""

    max_running: int
    cached_pages: int
    """The most idle pages to keep for the prefix cache."""
    segment_tokens: int = SEGMENT_TOKENS
    admission: Admission = "forecast"
    prompt_lookup: bool = False
    """Whether spare rows are filled with draft tokens, for speculative decoding."""


class Scheduler:
    """Serves sequences first come, first served, except that one that is resumed goes before any that is new."""

    def __init__(
        self,
        storage: PageStorage,
        config: SchedulerConfig,
        step_tokens: int,
        cross_attention_tokens: int,
        answer_lengths: AnswerLengths,
    ) -> None:
        self.allocator = PageAllocator(storage, config.cached_pages)
        self.answer_lengths = answer_lengths
        self.running: dict[int, Sequence] = {}
        """The sequences that have pages, in the order of their admission."""
        self.cross_attention_pages = math.ceil(cross_attention_tokens / storage.page_size)
        """How many of each sequence's first pages hold its cross-attention KV."""
        self._waiting_resumed: dict[int, Sequence] = {}
        self._waiting_new: dict[int, Sequence] = {}
        self._page_size = storage.page_size
        self._config = config
        self._step_tokens = step_tokens
        # Under cross-attention, the same tokens have other KV for each recording, so no prefix can be shared.
        self._caches_prefixes = bool(config.cached_pages or storage.host_pages) and not cross_attention_tokens

    @property
    def max_sequence_length(self) -> int:
        """The length of the longest sequence that fits in the pool, when it is alone."""
        return (self.allocator.total - self.cross_attention_pages) * self._page_size

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence for admission."""
        if sequence.max_length > self.max_sequence_length:
            raise ValueError("The sequence would wait for ever, and all behind it too.")
        self._begin_segment(sequence)
        queue = self._waiting_resumed if sequence.generation.resumed else self._waiting_new
        queue[sequence.id] = sequence

    def remove(self, sequence_id: int) -> None:
        """Forgets a sequence, whether it waits or runs, and releases its pages."""
        self._waiting_resumed.pop(sequence_id, None)
        self._waiting_new.pop(sequence_id, None)
        sequence = self.running.pop(sequence_id, None)
        if sequence:
            self.allocator.release(sequence.pages)
            if sequence.matcher:
                sequence.matcher.close()

    def admit(self) -> list[Sequence]:
        """Gives pages to waiting sequences, in order, until one does not fit. Returns those that now run."""
        admitted = []
        while len(self.running) < self._config.max_running:
            queue = self._waiting_resumed or self._waiting_new
            if not queue:
                break
            sequence = next(iter(queue.values()))
            prefix = self._digests(sequence, len(sequence.tokens) - 1)  # the last token is computed, for its logits
            sequence.shared_pages = self.allocator.count_shared(prefix)
            if self.running and not self._fits(sequence):  # alone it always fits, as `add` has checked
                break
            cached_pages = self.allocator.claim_prefix(prefix)
            sequence.pages = cached_pages + self.allocator.allocate(self._pages_needed(sequence) - len(cached_pages))
            sequence.published_pages = len(cached_pages)
            sequence.cached = len(cached_pages) * self._page_size
            sequence.computed = sequence.cached
            self.running[sequence.id] = queue.pop(sequence.id)
            admitted.append(sequence)
        return admitted

    def renew(self, sequence: Sequence) -> bool:
        """Begins a running sequence's next segment, and returns whether there is room for it."""
        self._begin_segment(sequence)
        return len(self.running) == 1 or self._fits()

    def make_room(self) -> list[Sequence]:
        """Gives a page to each sequence that has outgrown its last. Returns the sequences preempted to that end."""
        growing = [sequence for sequence in self.running.values() if self._pages_needed(sequence) > len(sequence.pages)]
        preempted = []
        while len(growing) > self.allocator.available:
            victim = self._choose_victim()
            self.remove(victim.id)
            preempted.append(victim)
            growing = [sequence for sequence in growing if sequence is not victim]
        for sequence, page in zip(growing, self.allocator.allocate(len(growing)), strict=True):
            sequence.pages.append(page)
        return preempted

    def reserve_ahead(self, sequence: Sequence, extra_tokens: int) -> bool:
        """Gives a sequence pages for tokens that it does not have yet, and returns whether it could.

        Those tokens are only a way to go faster, so they never take the page that each running sequence may need next.
        """
        missing_pages = self._pages_needed(sequence, extra_tokens) - len(sequence.pages)
        if missing_pages <= 0:
            return True
        if missing_pages > self.allocator.available - len(self.running):
            return False
        sequence.pages += self.allocator.allocate(missing_pages)
        return True

    def plan(self, max_rows: int, max_prompt_rows_beside_decode: int) -> list[Chunk]:
        """Returns the next step's chunks, and changes nothing.

        Each decoding sequence gets its row. Prompts share the rest of the step, oldest first, and are cut where it
        ends. However many sequences decode, prompts are offered at least half a step, so that they get on too.
        """
        ready = [sequence for sequence in self.running.values() if sequence.is_ready]
        chunks = [Chunk(sequence, 1) for sequence in ready if sequence.pending == 1][:max_rows]
        decode_rows = len(chunks)
        prompt_rows = max(self._step_tokens - decode_rows, math.ceil(self._step_tokens / 2))
        prompt_rows = min(prompt_rows, max_rows - decode_rows)
        if decode_rows:  # each of these sequences waits for the whole step
            prompt_rows = min(prompt_rows, max_prompt_rows_beside_decode)
        for sequence in ready:
            if sequence.pending > 1 and prompt_rows:
                rows = min(sequence.pending, prompt_rows)
                chunks.append(Chunk(sequence, rows))
                prompt_rows -= rows
        return chunks

    def publish(self, sequence: Sequence) -> None:
        """Offers the prefix cache the pages that a sequence has filled since the last call."""
        full_pages = sequence.computed // self._page_size
        if full_pages <= sequence.published_pages:
            return
        digests = self._digests(sequence, sequence.computed)
        for index in range(sequence.published_pages, len(digests)):
            self.allocator.publish(sequence.pages[index], digests[index])
        sequence.published_pages = full_pages

    def _choose_victim(self) -> Sequence:
        """Returns the sequence that has produced least, and of equals the latest admitted.

        A prompt that is computed for a decode pod is never chosen. It does not grow, and soon leaves by itself.
        """
        candidates = (sequence for sequence in reversed(self.running.values()) if sequence.handoff is not Handoff.SEND)
        return min(candidates, key=lambda sequence: sequence.produced)

    def _digests(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Returns the digests of the whole pages in a sequence's first tokens, or none if it bypasses the cache."""
        if not (self._caches_prefixes and sequence.generation.cache):
            return []
        return sequence.digests(self._page_size)[: tokens // self._page_size]

    def _pages_needed(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        return self.cross_attention_pages + math.ceil((len(sequence.tokens) + extra_tokens) / self._page_size)

    def _begin_segment(self, sequence: Sequence) -> None:
        growth = 0 if sequence.handoff is Handoff.SEND else self._config.segment_tokens
        sequence.segment_end = min(sequence.max_length, len(sequence.tokens) + growth)

    def _fits(self, *newcomers: Sequence) -> bool:
        """Tells whether the pool holds the running sequences and these newcomers, at the peak of their forecast."""
        allocator = self.allocator
        new_pages = sum(self._pages_needed(sequence) - sequence.shared_pages for sequence in newcomers)
        crowded = allocator.used + new_pages >= CROWDED_SHARE * allocator.total
        worst_case = crowded or self._config.admission == "worstCase"
        forecasts = (self._forecast(sequence, worst_case) for sequence in (*self.running.values(), *newcomers))

        # A shared page is charged to its first user. Once that one has gone it is in no forecast, but still in use.
        charged_pages = sum(len(sequence.pages) - sequence.shared_pages for sequence in self.running.values())
        uncharged_pages = allocator.used - charged_pages
        return peak_tokens(forecasts) <= (allocator.total - uncharged_pages) * self._page_size

    def _forecast(self, sequence: Sequence, worst_case: bool) -> Forecast:
        """Returns the KV slots that a sequence is charged for now, and how many more it will need in this segment."""
        length = len(sequence.tokens)
        final_length = sequence.segment_end
        if not worst_case:
            final_length = min(final_length, sequence.prompt_length + self.answer_lengths.expected(sequence.produced))
        unused_in_last_page = self._page_size - 1  # at most
        other_pages = self.cross_attention_pages - sequence.shared_pages
        return Forecast(held=length + unused_in_last_page + other_pages * self._page_size, growth=final_length - length)
