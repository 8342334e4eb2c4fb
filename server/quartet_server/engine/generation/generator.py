"""Continuous batching for one model: the prefill stage, the decode stage, or both.

A request becomes a `Sequence`, and goes through these calls:

1. `start` checks it and queues it in the scheduler.
2. `admit` gives it KV pages once there is room, and emits `Admitted`, which says what it still needs from other pods.
3. `feed` brings those things: media embeddings, or the KV and first token that a prefill pod computed.
4. Each `step` computes a chunk of its prompt, or its next token, in one forward pass with the other sequences.
5. It leaves with its last `Tokens`, with a `Failure`, or with `Paused` if its pages are needed. The gateway then sends
   it again with the tokens that it has, so nothing of a paused request is kept here.

Four things build on the plain step, each in a module of its own: `speculation` adds draft tokens to it, `overlap`
starts the next step before this one's tokens are read, `handoff` moves KV and embeddings between pods, and `alignment`
times a transcript's tokens.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from quartet_server.engine.fair_queue import claimant_of
from quartet_server.engine.generation import overlap, prompt_scoring, speculation
from quartet_server.engine.generation.alignment import Alignment
from quartet_server.engine.generation.batching import BatchBuilder, ForwardPass
from quartet_server.engine.generation.forecast import AnswerLengths
from quartet_server.engine.generation.handoff import HandoffReceiver, HandoffSender
from quartet_server.engine.generation.prompt_lookup import NgramProposer
from quartet_server.engine.generation.sampler import Sampler
from quartet_server.engine.generation.scheduler import Chunk, Scheduler, SchedulerConfig
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.generation.warm_up import WarmUp
from quartet_server.engine.kvcache.spec import MOST_TWO_WAY_ROWS
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.engine.oom import is_out_of_memory, out_of_memory
from quartet_server.engine.runner import BatchingRunner
from quartet_server.wire.claim import UNNAMED, Caller
from quartet_server.wire.engine_events import Admitted, Emit, FedItem, Handoff, RunnerStats
from quartet_server.wire.errors import ServingError, no_alignment_heads
from quartet_server.wire.messages import FinishReason, Generation, Paused, Tokens
from quartet_server.wire.rank_messages import StartGeneration

_NextToken = tuple[Sequence, int, Tokens | ServingError]
"""A sequence, its first row in a pass's outputs, and the token sampled from that row (or why there is none)."""


class _StepResults(NamedTuple):
    """What has been read from a pass's outputs."""

    next_tokens: list[_NextToken]
    prompt_logprobs: dict[Sequence, bytes | ServingError]


@dataclass
class ModelHistory:
    """What a model has done so far. It outlasts the `Generator`, which is replaced whenever the KV pool is."""

    stats: RunnerStats = field(default_factory=RunnerStats)
    answer_lengths: AnswerLengths = field(default_factory=AnswerLengths)

    def stats_without_pool(self) -> RunnerStats:
        """Returns the stats to report while the model has no KV pool."""
        return replace(
            self.stats, kv_pages=0, kv_pages_used=0, kv_pages_cached=0, kv_host_pages_cached=0, kv_pages_touched=0
        )


class Generator(BatchingRunner[StartGeneration, ForwardPass, _StepResults]):
    """The runner of a decoder. All of its methods run on the inference thread."""

    has_short_steps = True  # long prompts are cut into chunks

    def __init__(
        self,
        model: ModelRunner,
        config: SchedulerConfig,
        sampler: Sampler,
        emit: Emit,
        history: ModelHistory,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` has the loop take a turn. Other threads call it, when they have fetched something."""
        super().__init__(emit, history.stats)
        decoder = model.decoder
        self._model = model
        self._decoder = decoder
        self._sampler = sampler
        self._layout = model.kv_spec.layout
        self._batches = BatchBuilder(
            model.page_size, decoder.cross_attention_tokens, self._layout, decoder.short_context is not None
        )
        self._kv_sender = HandoffSender(model, self._batches, emit)
        self._receiver = HandoffReceiver(model, self._batches, wake)
        self._alignments: dict[int, Alignment] = {}
        """The finished transcriptions whose tokens are being timed, by request and in the order of their turns."""
        self._scheduler = Scheduler(
            model,
            model.kv_spec,
            config,
            decoder.step_tokens,
            decoder.cross_attention_tokens,
            history.answer_lengths,
            on_removal=self._forget,
        )
        self._can_rewind = not self._layout.state_pages
        """Whether a computed row can be dropped, or computed again. A recurrent state has taken it in for good."""
        self._speculates = config.prompt_lookup and self._can_rewind
        # Draft tokens follow from tokens that the host has read.
        self._overlaps = decoder.backend.asynchronous and not self._speculates
        self._launched: ForwardPass | None = None
        """Under overlap scheduling, the next step's pass, which the device has already been given."""
        self.context = min(decoder.context, self._scheduler.max_sequence_length)
        self._warm_up = WarmUp(model, config.max_running, self.context)

    @property
    def stats(self) -> RunnerStats:
        stats = self._stats
        allocator = self._scheduler.allocator
        stats.kv_pages = allocator.total
        stats.kv_pages_used = allocator.used
        stats.kv_pages_touched = allocator.touched
        stats.kv_pages_cached = allocator.cached
        stats.kv_host_pages_cached = allocator.cached_on_host
        stats.notes = list(filter(None, [self._model.connector.problem]))
        stats.forecast_tokens = self._scheduler.answer_lengths.expected(0)
        return stats

    def warm_up(self) -> bool:
        """Does a piece of what the first requests would otherwise wait for, and returns whether there is more."""
        return self._warm_up.advance()

    # Requests come and go.

    def submit(self, command: StartGeneration) -> None:
        self.observe(command.stopped)
        self.start(
            command.id,
            command.generation,
            command.handoff,
            command.skip,
            command.claimant,
            command.takes_offer,
            command.caller,
        )

    def observe(self, answer_lengths: Iterable[int]) -> None:
        """Tells the forecast the lengths of answers that finished outside the engine's sight."""
        for length in answer_lengths:
            self._scheduler.answer_lengths.observe(length)

    def start(
        self,
        request_id: int,
        generation: Generation,
        handoff: Handoff,
        skip: int = 0,
        claimant: str = "",
        takes_offer: bool = False,
        caller: Caller = UNNAMED,
    ) -> None:
        """Queues a generation. When it is computed for a decode pod, `skip` is how many tokens' KV that pod has."""
        try:
            max_length = min(len(generation.prompt) + generation.max_tokens, self.context)
            is_long = self._is_long(len(generation.prompt) + len(generation.generated))
            claimant = claimant_of(request_id, claimant)
            sequence = Sequence(
                request_id, generation, handoff, max_length, claimant, skip, is_long, takes_offer, caller
            )
            if self._speculates and not generation.speech:
                sequence.proposer = NgramProposer()
            self._validate(sequence)
            self._sampler.prepare(sequence)
        except Exception as error:
            self._fail(error, request_id)
        else:
            self._scheduler.add(sequence)

    def admit(self) -> None:
        running = self._scheduler.running
        for request_id in self._receiver.waiting_ids:
            self._take_in(running[request_id], self._receiver.collect)
        for request_id, error in self._kv_sender.stalled(running):
            self._fail(error, request_id)
        admissions = self._scheduler.admit()
        for sequence in admissions.admitted:
            was_paused_here = sequence.produced and sequence.pending <= self._model.page_size
            if sequence.handoff is Handoff.RECEIVE and was_paused_here and not self._layout.has_private_pages:
                sequence.handoff = Handoff.NONE  # the prefix cache lacks only its last page
            if sequence.handoff is not Handoff.RECEIVE:
                sequence.missing_media = sequence.uncomputed_media()
            self._receiver.store_preset_kv(sequence)
            self._stats.cached_tokens += sequence.cached
            self._emit(sequence.id, Admitted(sequence.handoff, sequence.cached, list(sequence.missing_media)))
            if sequence.takes_offer:
                self._kv_sender.offer(sequence)
        for sequence in admissions.paused:
            self._pause(sequence)

    def feed(self, request_id: int, item: FedItem) -> None:
        sequence = self._scheduler.running.get(request_id)
        if sequence:
            self._take_in(sequence, lambda sequence: self._receiver.feed(sequence, item))

    def cancel(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def _forget(self, request_id: int) -> None:
        self._receiver.end_transfers(request_id)
        self._alignments.pop(request_id, None)

    def _take_in(self, sequence: Sequence, receive: Callable[[Sequence], Tokens | None]) -> None:
        """Lets the receiver store something for a sequence, and goes on from the first token if a hand-off ends."""
        try:
            first_token = receive(sequence)
            if first_token:
                self._scheduler.snapshot(sequence)
                self._scheduler.publish(sequence)  # only now, so that nothing of a broken hand-off is ever read
                self._append(sequence, first_token)
        except Exception as error:
            self._fail(error, sequence.id)

    def _is_long(self, length: int) -> bool:
        return self._decoder.short_context is not None and length > self._decoder.short_context

    def _validate(self, sequence: Sequence) -> None:
        tokens = sequence.tokens
        if len(tokens) >= self.context:
            message = f"The prompt has {len(tokens)} tokens, and the context holds {self.context} with the answer."
            raise ServingError(400, message, code="context_length_exceeded")
        if not sequence.prompt_length or len(tokens) >= sequence.max_length:
            raise ServingError(400, "A generation needs a prompt, and room for one token.")
        if min(tokens) < 0 or max(tokens) >= self._decoder.vocabulary:
            raise ServingError(400, "The prompt holds a token that the model has no embedding for.")
        if any(len(run) > MOST_TWO_WAY_ROWS for run, _ in sequence.two_way_runs):
            raise ServingError(400, f"An image of this model may have at most {MOST_TWO_WAY_ROWS} tokens.")
        if sequence.generation.adapter and sequence.generation.adapter not in self._model.adapters:
            raise ServingError(503, "The request's adapter is not loaded.", code="model_unavailable")
        if not 0 <= sequence.sent < len(tokens):
            raise ServingError(400, "A decode pod cannot have the KV of the whole prompt.")
        if sequence.handoff is Handoff.SEND and not (sequence.takes_offer or self._model.kv_spec.shape.is_plain):
            raise ServingError(400, "This model's cache cannot be sent in chunks.")
        top = sequence.generation.prompt_logprobs
        if top is not None and (sequence.generation.media or not 0 <= top <= self._decoder.vocabulary):
            raise ServingError(400, "A prompt's log-probabilities take text alone, and name only the model's tokens.")
        window_rows = [ref.rows for ref in sequence.generation.media if ref.token is None]
        expected_rows = [self._decoder.cross_attention_tokens] if self._decoder.cross_attention_tokens else []
        if window_rows != expected_rows:
            raise ServingError(400, "A transcription needs exactly one window of audio, and a chat none.")
        if sequence.generation.transcription.aligned_ticks and not self._decoder.aligns:
            raise no_alignment_heads(sequence.generation.model)

    # The step.

    def step(self) -> bool:
        """Runs one forward pass, if there is anything to run.

        A step has two halves. The first runs the model and samples. It may run out of memory, so it advances no
        sequence, and repeating it only writes the same KV to the same slots (`_put_back` has the exception). The
        second half records the results, and what fails there fails one sequence.
        """
        preempted = self._scheduler.make_room()
        for sequence in preempted:
            self._pause(sequence)
        has_aligned = self._align()
        forward_pass = self._next_pass()
        if not forward_pass.chunks:
            return bool(preempted) or has_aligned

        results = self._attempt(forward_pass)
        if results is None:
            return True

        self._stats.steps += 1
        for sequence, rows in forward_pass.chunks:
            try:
                self._advance(sequence, rows - len(sequence.draft_tokens))  # a draft's row counts once it is verified
            except Exception as error:
                self._fail(error, sequence.id)
        for sequence, logprobs in results.prompt_logprobs.items():
            if isinstance(logprobs, ServingError):
                self._fail(logprobs, sequence.id)
            elif sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += logprobs
        for sequence, row, token in results.next_tokens:
            self._accept(sequence, token)
            if sequence.draft_tokens:
                assert forward_pass.outputs is not None
                self._verify_draft_tokens(sequence, forward_pass.outputs[row + 1 :])
        return True

    def _align(self) -> bool:
        """Does one piece of the oldest alignment, and returns whether there was any."""
        if not self._alignments:
            return False
        request_id, alignment = next(iter(self._alignments.items()))
        try:
            last_token = alignment.advance()
        except Exception as error:
            self._fail(error, request_id)
        else:
            if last_token:
                self._emit(request_id, last_token)
                self._scheduler.remove(request_id)
                self._scheduler.answer_lengths.observe(len(last_token.ticks))
        return True

    def _next_pass(self) -> ForwardPass:
        """Returns the pass that the last step launched, if any of its sequences still run, or else plans a new one."""
        if self._launched is not None:
            launched = self._launched
            self._launched = None
            remaining = overlap.without_departed(launched, self._scheduler)
            if remaining is not None:
                return remaining
        chunks = self._schedule()
        if self._speculates:
            cheap_rows = min(self._decoder.backend.memory_bound_rows, self._batch_limit.size)
            speculation.add_draft_tokens(chunks, cheap_rows, self._scheduler)
        return ForwardPass(chunks)

    def _schedule(self) -> list[Chunk]:
        backend = self._decoder.backend
        chunks = self._scheduler.plan(self._batch_limit.size, backend.mixed_prefill_tokens, backend.memory_bound_rows)
        if self._model.adapters:  # neighbouring rows share one reading of their adapter. Streams stay first.
            chunks.sort(key=lambda chunk: (chunk.rows > 1, chunk.sequence.generation.adapter))
        return chunks

    def _run(self, batch: ForwardPass) -> _StepResults:
        if batch.outputs is None:
            batch.outputs = self._model.forward(self._batches.step(batch.chunks))

        # A chunk's outputs are its scored rows. If it reaches the last token, that row and its draft tokens' follow.
        prompt_logprobs = {}
        due_rows = {}
        row = 0
        for sequence, rows in batch.chunks:
            scored_rows = 0 if sequence.prompt_logprobs is None else sequence.scored_rows(rows)
            if scored_rows:
                prompt_logprobs[sequence] = prompt_scoring.score_rows(sequence, batch.outputs[row : row + scored_rows])
                row += scored_rows
            if rows >= sequence.pending:
                due_rows[sequence] = row
                row += 1 + len(sequence.draft_tokens)
        return _StepResults(self._sample(batch.chunks, due_rows, batch.outputs), prompt_logprobs)

    def _sample(self, chunks: list[Chunk], due_rows: dict[Sequence, int], outputs: Tensor) -> list[_NextToken]:
        """Samples a token for each of these sequences, from its row of the outputs. It advances no sequence."""
        if not due_rows:
            return []
        due = list(due_rows)
        first_rows = list(due_rows.values())
        sampled = self._sampler.sample(due, outputs if len(outputs) == len(due) else outputs[first_rows])
        if (
            self._overlaps
            and sampled.ids is not None
            and overlap.reserve_next_step(chunks, self._scheduler, self._can_rewind)
        ):
            ids = sampled.ids.clamp(min=0)  # a row that has no token will be dropped, but must embed something
            next_outputs = self._model.forward_sampled(self._batches.following_step(chunks), ids=ids)
            self._launched = ForwardPass(chunks, next_outputs)
        return list(zip(due, first_rows, sampled.wait(), strict=True))

    def _advance(self, sequence: Sequence, rows: int) -> None:
        """Records that the KV of a sequence's next `rows` tokens is in the pool."""
        if rows > 1 or sequence.computed < sequence.prompt_length:
            self._stats.prefill_tokens += rows
        sequence.computed += rows
        self._scheduler.snapshot(sequence)
        if sequence.handoff is Handoff.SEND:
            self._kv_sender.advance(sequence, rows)

    def _accept(self, sequence: Sequence, token: Tokens | ServingError) -> None:
        """Gives a sequence the token that was sampled for it, unless it has failed since.

        Only a token shows that the KV before it is finite, so only now is that KV offered to the prefix cache. A row
        that is not finite spoils even the earlier rows of its chunk, whose tokens other prompts may share.
        """
        if isinstance(token, ServingError):
            self._fail(token, sequence.id)
        elif sequence.id in self._scheduler.running:
            self._stats.generated_tokens += 1
            self._scheduler.publish(sequence)
            self._append(sequence, token)

    def _verify_draft_tokens(self, sequence: Sequence, draft_outputs: Tensor) -> None:
        """Samples one more token for each draft token that turns out to be the token sampled before it.

        Every token is sampled as it would be without speculation. A correct draft means only that the row which
        follows from it is computed already.
        """
        draft_tokens = sequence.draft_tokens
        sequence.draft_tokens = []
        accepted = 0
        try:
            for draft_token in draft_tokens:
                if sequence.id not in self._scheduler.running or sequence.tokens[-1] != draft_token:
                    break
                if not sequence.is_ready:  # its grammar's mask is late
                    break
                self._advance(sequence, 1)
                (token,) = self._sampler.sample([sequence], draft_outputs[accepted : accepted + 1]).wait()
                self._accept(sequence, token)
                accepted += 1
        except Exception as error:
            self._fail(error, sequence.id)
        self._stats.guessed_tokens += len(draft_tokens)
        self._stats.accepted_tokens += accepted
        if sequence.proposer:
            sequence.proposer.record(len(draft_tokens), accepted)

    def _append(self, sequence: Sequence, token: Tokens) -> None:
        """Adds a token to a sequence and emits it. The sequence then ends, is paused, or goes on."""
        sequence.tokens += token.ids
        sequence.media_embeddings.clear()  # the whole prompt is computed by now
        if sequence.prompt_logprobs is not None:
            token = replace(token, prompt_logprobs=bytes(sequence.prompt_logprobs))
            sequence.prompt_logprobs = None
        finish: FinishReason | None = None
        if self._sampler.accept(sequence, token):
            finish = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            finish = "length"
        token = replace(token, finish=finish, cached=sequence.cached)
        if finish and sequence.generation.transcription.aligned_ticks:
            sequence.tokens.pop()  # with no token pending, it is in no further step
            self._alignments[sequence.id] = Alignment(self._model, self._batches, sequence, token)
            return
        self._emit(sequence.id, token)
        if sequence.takes_offer:
            sequence.tokens.pop()  # it never grows here, and only keeps its pages for the decode pod
        elif sequence.handoff is Handoff.SEND:
            self._scheduler.remove(sequence.id)  # the decode pod goes on from the first token
        elif finish:
            self._scheduler.remove(sequence.id)
            self._scheduler.answer_lengths.observe(sequence.produced)
        elif self._is_long(len(sequence.tokens)) != sequence.is_long:
            self._pause(sequence)  # it comes back as a long one, and all of its KV is computed again
        elif len(sequence.tokens) >= sequence.segment_end and not self._scheduler.renew(sequence):
            self._pause(sequence)

    def _pause(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence.id)
        self._stats.paused += 1
        self._emit(sequence.id, Paused())

    # What fails.

    def _put_back(self, batch: ForwardPass) -> None:
        """A recurrent model's pass cannot be repeated, since some layers have moved on. Its sequences start over."""
        self._launched = None
        if self._can_rewind:
            return
        rows = sum(rows for _, rows in batch.chunks)
        self._batch_limit.halve(rows)
        for sequence, _ in batch.chunks:
            if rows == 1 or sequence.handoff is Handoff.SEND:
                self._fail(out_of_memory(), sequence.id)
            else:
                self._pause(sequence)

    def _fail_batch(self, error: Exception, batch: ForwardPass) -> None:
        self._launched = None
        self._fail(error, *(sequence.id for sequence, _ in batch.chunks))

    def _oversized_batch(self) -> list[int]:
        return [sequence.id for sequence, rows in self._schedule() for _ in range(rows)]

    def _fail(self, error: Exception, *request_ids: int) -> None:
        """Outside a pass, running out of memory is not retried. The client is told to send the request again."""
        super()._fail(out_of_memory() if is_out_of_memory(error) else error, *request_ids)
