"""The scheduler: which sequences run, and how many of their tokens go into the next step.

**Admission.** Reserving every request's `max_tokens` would leave most of the KV pool empty, since most answers end far
sooner. So a sequence gets pages only for the tokens that it has, and is admitted if the pool will hold everyone's
*forecast* growth.

**Segments.** A sequence is admitted for one segment of its answer at a time, which bounds its growth even in the worst
case. At a segment's end it is admitted again on the spot, or paused.

**Preemption.** If the forecast was wrong and the pages run out, the request with the most sequences loses the one that
has produced least. The sequence that has produced most therefore always gets on.

**Chunked prefill.** Decoding sequences get one row each in a step, and prompts are cut to fit what is left.

**Fairness.** Places and rows are shared among callers and their requests, as `engine.caller_shares` and
`engine.fairness` decide. One may fill the runner while it is alone, and is displaced from as much as a newcomer needs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from quartet_server.contract.settings import SEGMENT_TOKENS, Admission
from quartet_server.engine import caller_shares, fairness
from quartet_server.engine.fair_queue import FairQueue
from quartet_server.engine.generation.forecast import AnswerLengths, Forecast, peak_tokens
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.generation.snapshots import Snapshots
from quartet_server.engine.kvcache.allocator import PageAllocator, PageStorage
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.wire.claim import Caller
from quartet_server.wire.engine_events import Handoff

CROWDED_SHARE = 0.85
"""Once this share of the pool is in use, every sequence is taken to run to the end of its segment."""

_ONE_STREAM = fairness.Rows(streams=1, prompt=0)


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


@dataclass
class Admissions:
    """What one round of admission has changed."""

    admitted: list[Sequence] = field(default_factory=list)
    """The sequences that run for the first time since they were added."""
    paused: list[Sequence] = field(default_factory=list)
    """The sequences that were displaced by others, and are forgotten."""


class Scheduler:
    """Keeps the sequences that wait and those that run, with their pages."""

    def __init__(
        self,
        storage: PageStorage,
        kv_spec: KvSpec,
        config: SchedulerConfig,
        step_tokens: int,
        cross_attention_tokens: int,
        answer_lengths: AnswerLengths,
        on_removal: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_removal` is told the id of a sequence that leaves, before anyone else can get its pages."""
        self._on_removal = on_removal
        self.allocator = PageAllocator(storage, config.cached_pages)
        self.answer_lengths = answer_lengths
        self.running: dict[int, Sequence] = {}
        """The sequences that have pages, in the order of their admission."""
        self.cross_attention_pages = math.ceil(cross_attention_tokens / storage.page_size)
        """How many of each sequence's first pages hold its cross-attention KV."""
        self._waiting: FairQueue[Sequence] = FairQueue()
        self._page_size = storage.page_size
        self._layout = kv_spec.layout
        self._most_rows = kv_spec.most_rows
        self._snapshots = Snapshots(self.allocator, self._layout, self._page_size)
        self._config = config
        self._step_tokens = step_tokens
        # Under cross-attention, the same tokens have other KV for each recording, so no prefix can be shared.
        self._caches_prefixes = bool(config.cached_pages or storage.host_pages) and not cross_attention_tokens

    @property
    def max_sequence_length(self) -> int:
        """The length of the longest sequence that fits in the pool, when it is alone."""
        return self._layout.most_token_pages(self.allocator.total - self.cross_attention_pages) * self._page_size

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence for admission."""
        if sequence.max_length > self.max_sequence_length:
            raise ValueError("The sequence would wait for ever, and all behind it too.")
        self._begin_segment(sequence)
        self._waiting.add(
            sequence.id, sequence, sequence.claimant, sequence.segment_end, sequence.generation.resumed, sequence.caller
        )

    def remove(self, sequence_id: int) -> None:
        """Forgets a sequence, whether it waits or runs, and releases its pages."""
        self._on_removal(sequence_id)
        sequence = self._waiting.remove(sequence_id) or self._stop(sequence_id)
        if sequence and sequence.matcher:
            sequence.matcher.close()

    def admit(self) -> Admissions:
        """Gives pages to waiting sequences, in their turn, until one finds no room even by displacing others."""
        admissions = Admissions()
        while self._waiting:
            sequence = self._waiting.take(
                self._places(), self._loads, lambda waiting: self._displace_for(waiting, admissions)
            )
            if sequence is None:
                break
            self._give_first_pages(sequence)
            self.running[sequence.id] = sequence
            if not sequence.was_admitted:
                sequence.was_admitted = True
                admissions.admitted.append(sequence)
        return admissions

    def renew(self, sequence: Sequence) -> bool:
        """Begins a running sequence's next segment, and returns whether there is room for it."""
        self._begin_segment(sequence)
        return len(self.running) == 1 or self._fits()

    def make_room(self) -> list[Sequence]:
        """Gives pages to each sequence that has outgrown its own. Returns the sequences preempted to that end."""
        growing = [
            sequence
            for sequence in self.running.values()
            if len(sequence.tokens) > sequence.room and self._missing_pages(sequence) > 0
        ]
        preempted = []
        while sum(map(self._missing_pages, growing)) > self.allocator.available:
            victim = self._choose_victim()
            self.remove(victim.id)
            preempted.append(victim)
            growing = [sequence for sequence in growing if sequence is not victim]
        for sequence in growing:
            self._give_missing_pages(sequence)
        return preempted

    def reserve_ahead(self, sequence: Sequence, extra_tokens: int) -> bool:
        """Gives a sequence pages for tokens that it does not have yet, and returns whether it could.

        Those tokens are only a way to go faster, so they never take the pages that running sequences may need next.
        """
        if len(sequence.tokens) + extra_tokens <= sequence.room:
            return True
        missing_pages = self._missing_pages(sequence, extra_tokens)
        if missing_pages <= 0:
            return True
        if missing_pages > self.allocator.available - len(self.running) * (self._layout.grows + self._layout.rings):
            return False
        self._give_missing_pages(sequence, extra_tokens)
        return True

    def plan(self, max_rows: int, max_prompt_rows_beside_decode: int, cheap_rows: int) -> list[Chunk]:
        """Returns the next step's chunks, the decoding ones first, and changes nothing.

        However many sequences decode, prompts are offered at least half a step, so that they get on too.
        """
        running = self.running.values()
        if len(running) <= max_rows and all(sequence.is_streaming for sequence in running):
            return [Chunk(sequence, 1) for sequence in running]  # there is nothing to share out
        ready: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in self.running.values():
            if sequence.is_ready:
                ready[sequence.claimant].append(sequence)
        demands = [_demand(sequences) for sequences in ready.values()]
        decode_rows = min(sum(demand.rows.streams for demand in demands), max_rows)
        prompt_rows = max(self._step_tokens - decode_rows, math.ceil(self._step_tokens / 2))
        prompt_rows = min(prompt_rows, max_rows - decode_rows)
        if decode_rows:  # each of these sequences waits for the whole step
            prompt_rows = min(prompt_rows, max_prompt_rows_beside_decode)
        decode_chunks: list[Chunk] = []
        prompt_chunks: list[Chunk] = []
        received = (sequence for sequence in running if sequence.handoff is Handoff.RECEIVE)
        awaited = [sequence.caller.priority for sequence in received if self._awaits_first_token(sequence, ready)]
        turn = sum(sequence.produced for sequence in running)
        shares = fairness.share_step(demands, prompt_rows, cheap_rows, max(awaited, default=None), turn)
        for sequences, share in zip(ready.values(), shares, strict=True):
            decode_chunks += _decode_chunks(sequences, share.streams)
            if share.prompt:
                prompt_chunks += _prompt_chunks(sequences, share.prompt, self._most_rows)
        return _within_logit_rows(decode_chunks[:max_rows] + prompt_chunks, self._config.max_running)

    def snapshot(self, sequence: Sequence) -> None:
        """Copies, for the prefix cache, what a sequence's next step may overwrite."""
        if sequence.private_pages and self._snapshots.is_due(sequence):
            self._snapshots.copy(sequence, self._digests(sequence, sequence.computed))

    def publish(self, sequence: Sequence) -> None:
        """Offers the prefix cache the pages that a sequence has filled, and its snapshots, since the last call."""
        if sequence.unverified:
            self._snapshots.reveal(sequence)
        full_pages = sequence.computed // self._page_size
        if full_pages <= sequence.published_pages or not self._layout.grows:
            return
        digests = self._digests(sequence, sequence.computed)
        for index in range(sequence.published_pages, len(digests)):
            self.allocator.publish(sequence.pages[index], digests[index])
        sequence.published_pages = full_pages

    def _awaits_first_token(self, sequence: Sequence, ready_claimants: Collection[str]) -> bool:
        """Tells whether a prefill pod is about to send the first token of a request that has nothing running here."""
        if sequence.produced:
            return False
        return (
            sequence.claimant not in ready_claimants
            and len(sequence.tokens) - max(sequence.computed, sequence.sent) <= self._step_tokens
        )

    def _give_first_pages(self, sequence: Sequence) -> None:
        """Gives a sequence the longest prefix that the cache has for it, and new pages for its other tokens."""
        allocator = self.allocator
        digests = self._prefix(sequence)
        reused_pages = self._snapshots.reusable_pages(sequence, digests)
        sequence.published_pages = reused_pages
        sequence.cached = reused_pages * self._page_size
        sequence.computed = sequence.cached
        self._snapshots.begin(sequence, digests)

        # A snapshot's pages become the sequence's own, and are then copied back. So it needs no room to spare.
        shared_digests = digests[:reused_pages] if self._layout.grows else []
        index_by_key = self._snapshots.keys(sequence, digests, reused_pages)
        claimed = allocator.claim_prefix([*shared_digests, *index_by_key])
        sequence.pages = claimed[: len(shared_digests)]
        page_by_key = dict(zip(index_by_key, claimed[len(shared_digests) :], strict=True))
        taken = {index_by_key[key]: page for key, page in page_by_key.items()}
        for page in taken.values():
            allocator.withdraw(page)
        private_count = self._layout.private_pages(self._token_pages(sequence))
        new_pages = allocator.allocate(private_count - len(taken))
        sequence.private_pages = [taken[index] if index in taken else new_pages.pop() for index in range(private_count)]
        self._give_missing_pages(sequence)
        if page_by_key:
            allocator.publish_copies(page_by_key)

    def _give_missing_pages(self, sequence: Sequence, extra_tokens: int = 0) -> None:
        pages = self.allocator.allocate(self._missing_pages(sequence, extra_tokens))
        private_count = self._layout.private_pages(self._token_pages(sequence, extra_tokens))
        missing_private = private_count - len(sequence.private_pages)
        sequence.private_pages += pages[:missing_private]
        sequence.pages += pages[missing_private:]
        sequence.room = self._token_pages(sequence, extra_tokens) * self._page_size

    def _stop(self, sequence_id: int) -> Sequence | None:
        """Takes a sequence's place and pages, and returns it, if it runs."""
        sequence = self.running.pop(sequence_id, None)
        if sequence:
            self.allocator.release(sequence.pages + sequence.private_pages)
        return sequence

    def _places(self) -> Counter[str]:
        """Counts each claimant's running sequences."""
        return Counter(sequence.claimant for sequence in self.running.values())

    def _holding(self, sequence: Sequence) -> caller_shares.Holding:
        return caller_shares.Holding(1 / self._config.max_running, self._pages_needed(sequence) / self.allocator.total)

    def _loads(self) -> dict[Caller, float]:
        holdings = defaultdict(list)
        for sequence in self.running.values():
            holdings[sequence.caller].append(self._holding(sequence))
        return {caller: caller_shares.total(held).load for caller, held in holdings.items()}

    def _displace_for(self, newcomer: Sequence, admissions: Admissions) -> bool:
        """Returns whether a sequence has room, after displacing as few as it takes. If that is no use, none is."""
        if self._has_room(newcomer):
            return True
        displaceable = self._displaceable_for(newcomer)
        if not displaceable or not self._has_room(newcomer, leaving=displaceable):
            return False
        for sequence in displaceable:
            if sequence.handoff is Handoff.SEND:  # its decode pod goes on waiting, and need not know
                self._stop(sequence.id)
                self.add(sequence)
            else:
                self.remove(sequence.id)
                admissions.paused.append(sequence)
            if self._has_room(newcomer):
                return True
        return False

    def _displaceable_for(self, newcomer: Sequence) -> list[Sequence]:
        """Returns the sequences that may be displaced for this one, in that order: other callers', and then its own."""
        by_caller: defaultdict[Caller, list[Sequence]] = defaultdict(list)
        for sequence in sorted(self.running.values(), key=lambda sequence: (_may_yield(sequence), -sequence.produced)):
            by_caller[sequence.caller].append(sequence)
        own = by_caller[newcomer.caller]
        displaceable = []
        if len(by_caller) > 1:
            jobs = {caller: list(map(self._holding, sequences)) for caller, sequences in by_caller.items()}
            spare = {caller: sum(map(_may_yield, sequences)) for caller, sequences in by_caller.items()}
            callers = caller_shares.donors(jobs, spare, newcomer.caller, self._holding(newcomer))
            displaceable = [by_caller[caller].pop() for caller in callers]
        candidates: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in filter(_may_yield, own):
            candidates[sequence.claimant].append(sequence)
        donors = fairness.donors(Counter(sequence.claimant for sequence in own), newcomer.claimant)
        return displaceable + [candidates[donor].pop() for donor in donors if candidates[donor]]

    def _has_room(self, newcomer: Sequence, leaving: Collection[Sequence] = ()) -> bool:
        """Tells whether a sequence would have a place, and pages by the forecast, once those `leaving` have left."""
        if len(self.running) - len(leaving) >= self._config.max_running:
            return False
        digests = self._prefix(newcomer)
        if self._layout.has_private_pages:
            digests = digests[: self._snapshots.reusable_pages(newcomer, digests)]
        newcomer.shared_pages = self.allocator.count_shared(digests)
        return not self.running or self._fits(newcomer, leaving=leaving)  # alone it always fits, as `add` has checked

    def _choose_victim(self) -> Sequence:
        """Returns, of the claimants with the most sequences, the one that has produced least and was admitted last.

        It is of the caller with the lowest priority, and then the greatest load, of those who have several.
        A prompt that is computed for a decode pod is never chosen. It does not grow, and soon leaves by itself.
        """
        places = self._places()
        candidates = (sequence for sequence in reversed(self.running.values()) if sequence.handoff is not Handoff.SEND)
        loads = self._loads()
        counts = Counter(sequence.caller for sequence in self.running.values())
        ranks = {
            caller: (0, caller.priority, -loads[caller]) if count > 1 else (1, 0, 0) for caller, count in counts.items()
        }
        return min(
            candidates, key=lambda sequence: (ranks[sequence.caller], -places[sequence.claimant], sequence.produced)
        )

    def _prefix(self, sequence: Sequence) -> list[bytes]:
        """Returns the digests of what the cache may give a sequence. Its last token is computed, for its logits."""
        if sequence.prompt_logprobs is not None:  # it needs the logits of every token
            return []
        return self._digests(sequence, len(sequence.tokens) - 1)

    def _digests(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Returns the digests of the whole pages in a sequence's first tokens, or none if it bypasses the cache."""
        if not (self._caches_prefixes and sequence.generation.cache):
            return []
        return sequence.digests(self._page_size)[: tokens // self._page_size]

    def _token_pages(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        return math.ceil((len(sequence.tokens) + extra_tokens) / self._page_size)

    def _pages_needed(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        return self.cross_attention_pages + self._layout.pages(self._token_pages(sequence, extra_tokens))

    def _missing_pages(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        return self._pages_needed(sequence, extra_tokens) - sequence.held_pages

    def _begin_segment(self, sequence: Sequence) -> None:
        growth = 0 if sequence.handoff is Handoff.SEND else self._config.segment_tokens
        sequence.segment_end = min(sequence.max_length, len(sequence.tokens) + growth)

    def _fits(self, *newcomers: Sequence, leaving: Collection[Sequence] = ()) -> bool:
        """Tells whether the pool holds these newcomers and the sequences that stay, at the peak of their forecast."""
        allocator = self.allocator
        staying = [sequence for sequence in self.running.values() if sequence not in leaving]
        used_pages = allocator.used - _charged_pages(leaving)
        new_pages = sum(self._pages_needed(sequence) - sequence.shared_pages for sequence in newcomers)
        crowded = used_pages + new_pages >= CROWDED_SHARE * allocator.total
        worst_case = crowded or self._config.admission == "worstCase"
        forecasts = (self._forecast(sequence, worst_case) for sequence in (*staying, *newcomers))

        # A shared page is charged to its first user. Once that one has gone it is in no forecast, but still in use.
        uncharged_pages = used_pages - _charged_pages(staying)
        return peak_tokens(forecasts) <= (allocator.total - uncharged_pages) * self._page_size

    def _forecast(self, sequence: Sequence, worst_case: bool) -> Forecast:
        """Returns the KV slots that a sequence is charged for now, and how many more it will need in this segment."""
        length = len(sequence.tokens)
        final_length = sequence.segment_end
        if not worst_case:
            final_length = min(final_length, sequence.prompt_length + self.answer_lengths.expected(sequence.produced))
        private_pages = self._layout.private_pages(math.ceil(final_length / self._page_size))
        if not self._layout.grows:
            return Forecast(held=max(private_pages, sequence.held_pages) * self._page_size, growth=0)
        unused_in_last_page = self._page_size - 1  # at most
        other_pages = self.cross_attention_pages + private_pages - sequence.shared_pages
        return Forecast(held=length + unused_in_last_page + other_pages * self._page_size, growth=final_length - length)


def _may_yield(sequence: Sequence) -> bool:
    return sequence.handoff is not Handoff.SEND or sequence.can_start_over


def _charged_pages(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.held_pages - sequence.shared_pages for sequence in sequences)


def _demand(sequences: list[Sequence]) -> fairness.Demand:
    """Returns what one claimant's ready sequences ask of a step."""
    if len(sequences) == 1 and sequences[0].is_streaming:
        return fairness.Demand(_ONE_STREAM, True, sequences[0].caller)
    pending = [sequence.pending for sequence in sequences]
    streams = pending.count(1)
    begun = any(sequence.produced for sequence in sequences)
    return fairness.Demand(fairness.Rows(streams, sum(pending) - streams), begun, sequences[0].caller)


def _decode_chunks(sequences: list[Sequence], count: int) -> list[Chunk]:
    """Gives a row each to some of one claimant's streams. If not all get one, those that are furthest behind do."""
    streams = [sequence for sequence in sequences if sequence.pending == 1]
    if count < len(streams):
        streams.sort(key=lambda sequence: sequence.produced)
    return [Chunk(sequence, 1) for sequence in streams[:count]]


def _within_logit_rows(chunks: list[Chunk], most_rows: int) -> list[Chunk]:
    """Shortens the chunks of prompts that are scored, so that a step has no more logits than memory is planned for."""
    scored = [
        index
        for index, (sequence, rows) in enumerate(chunks)
        if sequence.prompt_logprobs is not None and sequence.scored_rows(rows)
    ]
    spare_rows = most_rows - (len(chunks) - len(scored))
    for done, index in enumerate(sorted(scored, key=lambda index: chunks[index].rows)):
        sequence, rows = chunks[index]
        chunks[index] = Chunk(sequence, min(rows, spare_rows // (len(scored) - done)))
        spare_rows -= chunks[index].rows
    return chunks


def _prompt_chunks(sequences: list[Sequence], rows: int, most_rows: int) -> list[Chunk]:
    """Gives rows to one claimant's prompts, oldest first. A two-way image can make a chunk longer than it may be."""
    chunks = []
    for sequence in sequences:
        if sequence.pending > 1 and rows > 0:
            chunks.append(Chunk(sequence, sequence.chunk_rows(min(rows, most_rows))))
            rows -= chunks[-1].rows
    return chunks
