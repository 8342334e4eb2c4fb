"""Continuous batching for one model: the prefill stage, the decode stage, or both."""

from collections.abc import Set

import torch
from torch import Tensor

from quartet_server.engine import handoff
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.events import Admitted, Emit, Route, Tally, failure
from quartet_server.engine.handoff import BadHandoffError
from quartet_server.engine.sampling import Draw, sample
from quartet_server.engine.scheduler import Chunk, Scheduler
from quartet_server.engine.sequence import Sequence
from quartet_server.kernels.backend import KvPool
from quartet_server.kernels.batch import Batch, Span
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Embedding, FinishReason, Generation, KvChunk, Tokens


class Generator:
    """All of its methods run on the inference thread. What goes wrong with a request is emitted, for it alone."""

    def __init__(self, decoder: Decoder, pool: KvPool, end_tokens: Set[int], max_running: int, emit: Emit) -> None:
        self._decoder = decoder
        self._pool = pool
        self._end_tokens = end_tokens
        self._emit = emit
        self._scheduler = Scheduler(
            pool.pages, pool.page_size, max_running, decoder.backend.step_tokens, decoder.memory_tokens
        )
        self._tally = Tally(kv_pages=pool.pages)
        self.context = min(decoder.context, self._scheduler.longest)

    @property
    def tally(self) -> Tally:
        self._tally.kv_pages_reserved = self._scheduler.allocator.reserved
        return self._tally

    def start(self, request_id: int, generation: Generation, route: Route) -> None:
        try:
            self._check(generation)
        except ServingError as error:
            self._fail(error, request_id)
        else:
            max_length = min(len(generation.prompt) + generation.max_tokens, self.context)
            self._scheduler.add(Sequence(request_id, generation, route, max_length))

    def feed(self, request_id: int, item: Embedding | KvChunk | Tokens) -> None:
        """Give an admitted request the next thing that it needs from another pod."""
        if (sequence := self._scheduler.running.get(request_id)) is None:
            return
        try:
            if sequence.fed or isinstance(item, Embedding) == (sequence.route is Route.RECEIVE):
                raise BadHandoffError(f"{type(item).__name__} came out of turn")
            if isinstance(item, Embedding):
                self._take_embedding(sequence, item)
            elif isinstance(item, KvChunk):
                self._take_kv(sequence, item)
            else:
                self._take_first_token(sequence, item)
        except Exception as error:
            self._fail(error, request_id)

    def cancel(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def admit(self) -> None:
        for sequence in self._scheduler.admit():
            self._emit(sequence.id, Admitted())

    def step(self) -> bool:
        """Run one forward pass, if there is anything to run."""
        if not (chunks := self._scheduler.plan()):
            return False
        try:
            self._run(chunks)
        except Exception as error:
            self._fail(error, *(sequence.id for sequence, _ in chunks))
        return True

    def _check(self, generation: Generation) -> None:
        prompt = generation.prompt
        if len(prompt) >= self.context:
            message = f"The prompt has {len(prompt)} tokens, and the context holds {self.context} with the answer."
            raise ServingError(400, message, code="context_length_exceeded")
        if not prompt or generation.max_tokens < 1:
            raise ServingError(400, "A generation needs a prompt, and room for one token.")
        if min(prompt) < 0 or max(prompt) >= self._decoder.vocabulary:
            raise ServingError(400, "The prompt holds a token that the model has no embedding for.")
        if self._decoder.memory_tokens and len(generation.media) != 1:
            raise ServingError(400, "A transcription needs exactly one window of audio.")

    def _run(self, chunks: list[Chunk]) -> None:
        logits = self._decoder.forward(self._step(chunks), self._pool).float()
        self._tally.steps += 1
        for sequence, rows in chunks:
            if sequence.route is Route.SEND:
                kv = self._pool.export(self._batch([Chunk(sequence, rows)]))
                self._emit(sequence.id, handoff.pack_kv(sequence.computed, *kv))
            if sequence.computed < sequence.prompt_length:
                self._tally.prefill_tokens += rows
            sequence.computed += rows
        if due := [sequence for sequence, _ in chunks if not sequence.pending]:
            for sequence, row in zip(due, logits, strict=True):
                self._decoder.constrain(sequence.tokens, row)
            tokens = sample(logits, [Draw(s.generation.sampling, s.tokens, s.prompt_length) for s in due])
            self._tally.generated_tokens += len(due)
            for sequence, token in zip(due, tokens, strict=True):
                self._append(sequence, token)

    def _batch(self, chunks: list[Chunk]) -> Batch:
        own = self._scheduler.memory_pages
        spans = [Span(s.reservation.pages[own:], rows, s.computed + rows) for s, rows in chunks]
        return Batch(spans, self._pool.page_size)

    def _memory(self, chunks: list[Chunk]) -> Batch:
        pages, tokens = self._scheduler.memory_pages, self._decoder.memory_tokens
        return Batch([Span(s.reservation.pages[:pages], rows, tokens) for s, rows in chunks], self._pool.page_size)

    def _step(self, chunks: list[Chunk]) -> Step:
        ids: list[int] = []
        keep: list[int] = []
        media_rows: list[int] = []
        embeddings: list[Tensor] = []
        for sequence, rows in chunks:
            tokens = sequence.tokens[sequence.computed : sequence.computed + rows]
            if sequence.embeddings and (marker := self._decoder.media_token) is not None:
                here = [len(ids) + row for row, token in enumerate(tokens) if token == marker]
                before = sequence.tokens[: sequence.computed].count(marker)
                media_rows += here
                embeddings.append(sequence.embeddings[0][before : before + len(here)])
            ids += tokens
            if rows == sequence.pending:
                keep.append(len(ids) - 1)
        batch, device = self._batch(chunks), self._decoder.backend.device
        return Step(
            ids=torch.tensor(ids, device=device),
            positions=torch.from_numpy(batch.positions).to(device),
            batch=batch,
            keep=torch.tensor(keep, dtype=torch.int64, device=device),
            media=(torch.tensor(media_rows, device=device), torch.cat(embeddings).to(device)) if media_rows else None,
            memory=self._memory(chunks) if self._decoder.memory_tokens else None,
        )

    def _append(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        sequence.embeddings.clear()  # from here on, a media token is one that the model wrote
        finish: FinishReason | None = None
        if token in self._end_tokens and not sequence.generation.ignore_eos:
            finish = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            finish = "length"
        self._emit(sequence.id, Tokens([token], finish))
        if finish or sequence.route is Route.SEND:
            self._scheduler.remove(sequence.id)

    def _take_embedding(self, sequence: Sequence, item: Embedding) -> None:
        decoder = self._decoder
        sequence.embeddings.append(handoff.unpack_embedding(item, decoder.width))
        if len(sequence.embeddings) < len(sequence.generation.media):
            return
        joined = torch.cat(sequence.embeddings)
        places = decoder.memory_tokens or sum(token == decoder.media_token for token in sequence.tokens)
        if len(joined) != places:
            raise BadHandoffError(f"the prompt has places for {places} embedding rows, and {len(joined)} came")
        if decoder.memory_tokens:
            self._scheduler.make_room(sequence, 0)
            memory = self._memory([Chunk(sequence, places)])
            decoder.remember(joined.to(decoder.backend.device, decoder.backend.dtype), self._pool, memory)
        sequence.embeddings = [] if decoder.memory_tokens else [joined]
        sequence.fed = True

    def _take_kv(self, sequence: Sequence, chunk: KvChunk) -> None:
        keys, values = handoff.unpack_kv(chunk, self._pool.shape)
        rows = keys.shape[1]
        if chunk.start != sequence.computed or not 0 < rows <= sequence.pending:
            raise BadHandoffError(f"{rows} tokens from {chunk.start} on came after {sequence.computed}")
        self._scheduler.make_room(sequence, sequence.computed + rows)
        self._pool.restore(self._batch([Chunk(sequence, rows)]), keys, values)
        sequence.computed += rows

    def _take_first_token(self, sequence: Sequence, tokens: Tokens) -> None:
        if sequence.pending:
            raise BadHandoffError(f"it ended after {sequence.computed} of {sequence.prompt_length} tokens")
        if len(tokens.ids) != 1 or not 0 <= tokens.ids[0] < self._decoder.vocabulary:
            raise BadHandoffError("it did not end with one token")
        sequence.fed = True
        self._append(sequence, tokens.ids[0])

    def _fail(self, error: Exception, *request_ids: int) -> None:
        event = failure(error)
        for request_id in request_ids:
            self._scheduler.remove(request_id)
            self._emit(request_id, event)
