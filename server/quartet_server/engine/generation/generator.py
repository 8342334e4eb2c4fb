"""Continuous batching for one model: the prefill stage, the decode stage, or both."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace
from torch import Tensor

from quartet_server.engine.generation.batching import Layout
from quartet_server.engine.generation.forecast import Lengths
from quartet_server.engine.generation.prompt_lookup import NgramProposer
from quartet_server.engine.generation.sampler import Sampler
from quartet_server.engine.generation.scheduler import Chunk, Scheduler, SchedulerConfig
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.kvcache.transfer import BadHandoffError
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.engine.oom import StepOutOfMemoryError, Throttle, is_out_of_memory, out_of_memory
from quartet_server.kernels.transfer import download
from quartet_server.wire.engine_events import Admitted, Emit, Handoff, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Embedding, FinishReason, Generation, KvChunk, Paused, Tokens


@dataclass
class ModelHistory:
    """What a model has done, which outlasts any one pool."""

    stats: RunnerStats = field(default_factory=RunnerStats)
    lengths: Lengths = field(default_factory=Lengths)

    def without_pool(self) -> RunnerStats:
        gauges = ("kv_pages", "kv_pages_used", "kv_pages_cached", "kv_host_pages_cached", "kv_pages_touched")
        return replace(self.stats, **dict.fromkeys(gauges, 0))


class Generator:
    """All of its methods run on the inference thread. What goes wrong with a request is emitted, for it alone."""

    def __init__(
        self, model: ModelRunner, policy: SchedulerConfig, chooser: Sampler, emit: Emit, record: ModelHistory
    ) -> None:
        self._model = model
        self._decoder = decoder = model.decoder
        self._chooser = chooser
        self._emit = emit
        self._step_tokens = decoder.backend.step_tokens
        self._scheduler = Scheduler(model, policy, self._step_tokens, decoder.cross_attention_tokens, record.lengths)
        self._layout = Layout(model.page_size, self._scheduler.cross_attention_pages, decoder.cross_attention_tokens)
        self._stats = record.stats
        self._chunk_tokens = (
            self._step_tokens
            if decoder.backend.asynchronous
            else min(self._step_tokens, transfer.chunk_tokens(model.token_bytes))
        )
        self._throttle = Throttle()
        self._guessing = policy.guessing
        self._asynchronous = decoder.backend.asynchronous and model.tp_group.size == 1
        self._ahead: tuple[list[Chunk], Tensor] | None = None
        """The next step, which the device has already been given, and its outputs."""
        self._leaving: list[tuple[int, int, list[Callable[[], Tensor]]]] = []
        """KV on its way off the device: whose it is, its first token, and its keys and values."""
        self.context = min(decoder.context, self._scheduler.longest)

    @property
    def stats(self) -> RunnerStats:
        stats, allocator = self._stats, self._scheduler.allocator
        stats.kv_pages, stats.kv_pages_used, stats.kv_pages_touched = allocator.total, allocator.used, allocator.touched
        stats.kv_pages_cached, stats.kv_host_pages_cached = allocator.cached
        stats.forecast_tokens = self._scheduler.lengths.expected(0)
        return stats

    def start(self, request_id: int, generation: Generation, handoff: Handoff, skip: int = 0) -> None:
        try:
            max_length = min(len(generation.prompt) + generation.max_tokens, self.context)
            sequence = Sequence(request_id, generation, handoff, max_length, sent=skip)
            sequence.proposer = NgramProposer() if self._guessing and not generation.speech else None
            self._check(sequence)
            self._chooser.begin(sequence)
        except Exception as error:
            self._fail(error, request_id)
        else:
            self._scheduler.add(sequence)

    def observe(self, lengths: Iterable[int]) -> None:
        """Of answers that finished outside the engine's sight."""
        for length in lengths:
            self._scheduler.lengths.observe(length)

    def feed(self, request_id: int, item: Embedding | KvChunk | Tokens | Paused) -> None:
        """Give an admitted request the next thing that it needs from another pod."""
        if (sequence := self._scheduler.running.get(request_id)) is None:
            return
        try:
            if isinstance(item, Embedding) and sequence.wanted:
                self._take_embedding(sequence, item)
            elif isinstance(item, KvChunk) and sequence.handoff is Handoff.RECEIVE:
                self._take_kv(sequence, item)
            elif isinstance(item, Tokens) and sequence.handoff is Handoff.RECEIVE:
                self._take_first_token(sequence, item)
            else:
                raise BadHandoffError(f"{type(item).__name__} came out of turn")
        except Exception as error:
            self._fail(error, request_id)

    def cancel(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._leaving = [it for it in self._leaving if it[0] != request_id]

    def admit(self) -> None:
        for sequence in self._scheduler.admit():
            if sequence.handoff is Handoff.RECEIVE and sequence.produced and sequence.pending <= self._model.page_size:
                sequence.handoff = Handoff.NONE  # it was paused here, and lacks only its last page
            if sequence.handoff is not Handoff.RECEIVE:
                rows = enumerate(sequence.media_rows)
                sequence.wanted = [index for index, places in rows if not places or places[-1] >= sequence.computed]
            self._take_preset(sequence)
            self._stats.cached_tokens += sequence.cached
            self._emit(sequence.id, Admitted(sequence.handoff, sequence.cached, list(sequence.wanted)))

    def step(self) -> bool:
        """Run one forward pass, if there is anything to run."""
        preempted = self._scheduler.make_room()
        for sequence in preempted:
            self._pause(sequence)
        chunks, outputs = self._taken_ahead() or (self._plan(), None)
        if not chunks:
            return bool(preempted)
        try:
            outputs = self._model.forward(self._layout.step(chunks)) if outputs is None else outputs
            self._hand_on()
            drawn = self._choose(chunks, outputs)
        except Exception as error:
            self._ahead = None
            if is_out_of_memory(error):
                raise StepOutOfMemoryError from None
            self._fail(error, *(sequence.id for sequence, _ in chunks))
            return True
        self._throttle.succeeded()
        self._stats.steps += 1
        for sequence, rows in chunks:
            try:
                self._advance(sequence, rows - len(sequence.draft_tokens))
            except Exception as error:
                self._fail(error, sequence.id)
        for sequence, row, chosen in drawn:
            self._take(sequence, chosen)
            if sequence.draft_tokens:
                self._verify(sequence, outputs[row + 1 :])
        return True

    def shrink(self) -> bool:
        """Halves the rows of a step. If it has one, that request fails, and this returns False."""
        chunks = self._scheduler.plan(self._throttle.limit, self._decoder.backend.shared_tokens)
        if chunks and not self._throttle.halve(rows := sum(chunk.rows for chunk in chunks)):
            self._fail(out_of_memory(), chunks[0].sequence.id)
        return bool(chunks) and rows > 1

    def _check(self, sequence: Sequence) -> None:
        tokens = sequence.tokens
        if len(tokens) >= self.context:
            message = f"The prompt has {len(tokens)} tokens, and the context holds {self.context} with the answer."
            raise ServingError(400, message, code="context_length_exceeded")
        if not sequence.prompt_length or len(tokens) >= sequence.max_length:
            raise ServingError(400, "A generation needs a prompt, and room for one token.")
        if min(tokens) < 0 or max(tokens) >= self._decoder.vocabulary:
            raise ServingError(400, "The prompt holds a token that the model has no embedding for.")
        windows = [ref.rows for ref in sequence.generation.media if ref.token is None]
        if windows != ([self._decoder.cross_attention_tokens] if self._decoder.cross_attention_tokens else []):
            raise ServingError(400, "A transcription needs exactly one window of audio, and a chat none.")

    def _plan(self) -> list[Chunk]:
        """Rows that cost next to nothing are shared out among guesses."""
        chunks = self._scheduler.plan(self._throttle.limit, self._decoder.backend.shared_tokens)
        if not self._guessing:
            return chunks
        free = min(self._decoder.backend.free_rows, self._throttle.limit) - sum(rows for _, rows in chunks)
        for number, (sequence, rows) in enumerate(chunks):
            sequence.draft_tokens = []
            if sequence.proposer and sequence.handoff is Handoff.NONE and sequence.pending == 1:
                most = min(free // (len(chunks) - number) or free, sequence.segment_end - len(sequence.tokens) - 1)
                draft_tokens = sequence.proposer.guess(sequence.tokens, most)
                if draft_tokens and self._scheduler.extend(sequence, len(draft_tokens)):
                    sequence.draft_tokens, chunks[number] = draft_tokens, Chunk(sequence, rows + len(draft_tokens))
                    free -= len(draft_tokens)
        return chunks

    def _choose(self, chunks: list[Chunk], outputs: Tensor) -> list[tuple[Sequence, int, Tokens | ServingError]]:
        """The next token of each sequence that is due one, with its row of the outputs. It changes no sequence."""
        if not (due := [sequence for sequence, rows in chunks if rows >= sequence.pending]):
            return []
        *rows, _ = accumulate((1 + len(sequence.draft_tokens) for sequence in due), initial=0)
        choice = self._chooser.choose(due, outputs if len(outputs) == len(due) else outputs[rows])
        if self._asynchronous and not self._guessing and choice.ids is not None and self._is_steady(chunks):
            self._ahead = chunks, self._model.forward(self._layout.following(chunks, choice.ids))
        return list(zip(due, rows, choice.result(), strict=True))

    def _is_steady(self, chunks: list[Chunk]) -> bool:
        """Whether the next step will be these streams again, unless one of them ends."""
        return (
            len(chunks) == sum(sequence.fed for sequence in self._scheduler.running.values())
            and all(it.handoff is Handoff.NONE and it.pending == 1 for it, _ in chunks)
            and any(len(it.tokens) + 1 < it.max_length for it, _ in chunks)
            and all(self._scheduler.extend(it, 1) for it, _ in chunks)
        )

    def _taken_ahead(self) -> tuple[list[Chunk], Tensor] | None:
        """Less those that have left since. The device works in order, so their rows harm no page's next user."""
        if self._ahead is None:
            return None
        (chunks, outputs), self._ahead = self._ahead, None
        rows = [row for row, (it, _) in enumerate(chunks) if self._scheduler.running.get(it.id) is it]
        return ([chunks[row] for row in rows], outputs if len(rows) == len(chunks) else outputs[rows]) if rows else None

    def _take(self, sequence: Sequence, chosen: Tokens | ServingError) -> None:
        if isinstance(chosen, ServingError):
            self._fail(chosen, sequence.id)
        elif sequence.id in self._scheduler.running:
            self._stats.generated_tokens += 1
            self._append(sequence, chosen)

    def _verify(self, sequence: Sequence, outputs: Tensor) -> None:
        """Each token is chosen as it would be without guesses. A right guess means only that its row is computed."""
        draft_tokens, sequence.draft_tokens, right = sequence.draft_tokens, [], 0
        try:
            while (
                right < len(draft_tokens)
                and sequence.id in self._scheduler.running
                and sequence.tokens[-1] == draft_tokens[right]
            ):
                self._advance(sequence, 1)
                self._take(sequence, *self._chooser.choose([sequence], outputs[right : right + 1]).result())
                right += 1
        except Exception as error:
            self._fail(error, sequence.id)
        self._stats.guessed_tokens += len(draft_tokens)
        self._stats.accepted_tokens += right
        if sequence.proposer:
            sequence.proposer.learn(len(draft_tokens), right)

    def _advance(self, sequence: Sequence, rows: int) -> None:
        if rows > 1 or sequence.computed < sequence.prompt_length:
            self._stats.prefill_tokens += rows
        sequence.computed += rows
        self._scheduler.publish(sequence)
        if sequence.handoff is Handoff.SEND:
            self._send_kv(sequence)

    def _send_kv(self, sequence: Sequence) -> None:
        while (start := sequence.sent) < sequence.computed:
            sequence.sent = min(sequence.computed, start + self._chunk_tokens)
            kv = self._model.export(self._layout.tokens(sequence, start, sequence.sent))
            self._leaving.append((sequence.id, start, [download(half) for half in kv]))
            if not self._asynchronous or sequence.sent < sequence.computed or not sequence.pending:
                self._hand_on()  # otherwise it is copied while the next chunk is computed

    def _hand_on(self) -> None:
        while self._leaving:
            request_id, start, halves = self._leaving.pop(0)
            self._emit(request_id, transfer.pack_kv(start, *(arrived() for arrived in halves)))

    def _append(self, sequence: Sequence, chosen: Tokens) -> None:
        sequence.tokens += chosen.ids
        sequence.embeddings.clear()
        finish: FinishReason | None = None
        if self._chooser.take(sequence, chosen):
            finish = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            finish = "length"
        self._emit(sequence.id, replace(chosen, finish=finish, cached=sequence.cached))
        if sequence.handoff is Handoff.SEND:
            self._scheduler.remove(sequence.id)
        elif finish:
            self._scheduler.remove(sequence.id)
            self._scheduler.lengths.observe(sequence.produced)
        elif len(sequence.tokens) >= sequence.segment_end and not self._scheduler.renew(sequence):
            self._pause(sequence)

    def _pause(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence.id)
        self._stats.paused += 1
        self._emit(sequence.id, Paused())

    def _take_preset(self, sequence: Sequence) -> None:
        preset, start, sequence.preset = sequence.preset, sequence.computed, None
        if preset and start < (end := preset[0].shape[1]):
            batch = self._layout.tokens(sequence, start, end)
            self._model.restore(batch, whole=(preset[0][:, start:], preset[1][:, start:]))
            sequence.computed = end

    def _take_embedding(self, sequence: Sequence, item: Embedding) -> None:
        index = sequence.wanted.pop(0)
        ref, embedding = sequence.generation.media[index], transfer.unpack_embedding(item, self._decoder.media_width)
        if len(embedding) != ref.rows:
            raise BadHandoffError(f"the prompt has places for {ref.rows} embedding rows, and {len(embedding)} came")
        if ref.token is None:
            self._model.store_cross_attention_kv(embedding, self._layout.memory([Chunk(sequence, ref.rows)]))
        else:
            sequence.embeddings[index] = embedding

    def _take_kv(self, sequence: Sequence, chunk: KvChunk) -> None:
        keys, values = transfer.unpack_kv(chunk, self._decoder.kv_shape)
        rows = keys.shape[1]
        if chunk.start != sequence.computed or not 0 < rows <= sequence.pending:
            raise BadHandoffError(f"{rows} tokens from {chunk.start} on came after {sequence.computed}")
        self._model.restore(self._layout.tokens(sequence, chunk.start, chunk.start + rows), whole=(keys, values))
        sequence.computed += rows

    def _take_first_token(self, sequence: Sequence, tokens: Tokens) -> None:
        if sequence.pending:
            raise BadHandoffError(f"it ended after {sequence.computed} of {len(sequence.tokens)} tokens")
        if len(tokens.ids) != 1 or not 0 <= tokens.ids[0] < self._decoder.vocabulary:
            raise BadHandoffError("it did not end with one token")
        sequence.handoff, sequence.cached = Handoff.NONE, tokens.cached
        self._scheduler.publish(sequence)  # only now, so that nothing of a broken hand-off is ever read
        self._append(sequence, tokens)

    def _fail(self, error: Exception, *request_ids: int) -> None:
        event = failure(out_of_memory() if is_out_of_memory(error) else error)
        for request_id in request_ids:
            self.cancel(request_id)
            self._emit(request_id, event)
