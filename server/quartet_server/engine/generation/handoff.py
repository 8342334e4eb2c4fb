"""A generator's side of disaggregated serving: sending a prompt's KV, and storing what other stages have computed.

A prefill pod sends a prompt's KV in chunks, as it computes them, and then the first token. The decode pod stores the
chunks in its own pages, whose size may differ, and goes on from that token.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from quartet_server.engine.generation.batching import BatchBuilder
from quartet_server.engine.generation.scheduler import Chunk
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.kvcache.transfer import BadHandoffError
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.transfer import download
from quartet_server.wire.engine_events import Emit, Handoff
from quartet_server.wire.messages import Embedding, KvChunk, Tokens


class _KvDownload(NamedTuple):
    """A chunk of KV on its way from the device to the host."""

    request_id: int
    start: int
    """The index of its first token."""
    wait_for_keys: Callable[[], Tensor]
    wait_for_values: Callable[[], Tensor]


class KvSender:
    """Emits the KV of sequences that are computed for a decode pod."""

    def __init__(self, model: ModelRunner, batches: BatchBuilder, emit: Emit, copies_in_background: bool) -> None:
        self._model = model
        self._batches = batches
        self._emit = emit
        self._copies_in_background = copies_in_background
        backend = model.decoder.backend
        self._chunk_tokens = backend.step_tokens
        if not backend.asynchronous:
            self._chunk_tokens = min(backend.step_tokens, transfer.chunk_tokens(model.kv_spec.token_bytes))
        self._downloads: list[_KvDownload] = []

    def send(self, sequence: Sequence) -> None:
        """Sends the KV that a sequence has and its decode pod lacks. The last chunk may wait for the next `flush`."""
        while sequence.sent < sequence.computed:
            start = sequence.sent
            sequence.sent = min(sequence.computed, start + self._chunk_tokens)
            keys, values = self._model.export(self._batches.token_range(sequence, start, sequence.sent))
            self._downloads.append(_KvDownload(sequence.id, start, download(keys), download(values)))
            # If more of the prompt is still to be computed, the last chunk is copied during that step.
            can_wait = self._copies_in_background and sequence.sent == sequence.computed and sequence.pending
            if not can_wait:
                self.flush()

    def flush(self) -> None:
        """Waits for each chunk that is leaving the device, and emits it."""
        while self._downloads:
            chunk = self._downloads.pop(0)
            self._emit(chunk.request_id, transfer.pack_kv(chunk.start, chunk.wait_for_keys(), chunk.wait_for_values()))

    def cancel(self, request_id: int) -> None:
        self._downloads = [chunk for chunk in self._downloads if chunk.request_id != request_id]


class HandoffReceiver:
    """Stores what was computed elsewhere for an admitted sequence. What does not fit raises `BadHandoffError`."""

    def __init__(self, model: ModelRunner, batches: BatchBuilder) -> None:
        self._model = model
        self._decoder = model.decoder
        self._batches = batches

    def store_preset_kv(self, sequence: Sequence) -> None:
        """Stores the KV that a sequence came with, if any, less what the prefix cache already had."""
        if sequence.preset_kv is None:
            return
        keys, values = sequence.preset_kv
        sequence.preset_kv = None
        start = sequence.computed
        end = keys.shape[1]
        if start < end:
            batch = self._batches.token_range(sequence, start, end)
            self._model.restore(batch, kv=(keys[:, start:], values[:, start:]))
            sequence.computed = end

    def store_embedding(self, sequence: Sequence, message: Embedding) -> None:
        """Takes the embedding of the next missing media: as cross-attention KV, or to replace the prompt's tokens."""
        index = sequence.missing_media.pop(0)
        ref = sequence.generation.media[index]
        embedding = transfer.unpack_embedding(message, self._decoder.media_width)
        if len(embedding) != ref.rows:
            raise BadHandoffError(f"the prompt has places for {ref.rows} embedding rows, and {len(embedding)} came")
        if ref.token is None:
            self._model.store_cross_attention_kv(embedding, self._batches.cross_attention([Chunk(sequence, ref.rows)]))
        else:
            sequence.media_embeddings[index] = embedding

    def store_kv(self, sequence: Sequence, chunk: KvChunk) -> None:
        """Stores a prefill pod's next chunk, which must begin where the sequence's KV ends."""
        keys, values = transfer.unpack_kv(chunk, self._decoder.kv_shape)
        rows = keys.shape[1]
        if chunk.start != sequence.computed or not 0 < rows <= sequence.pending:
            raise BadHandoffError(f"{rows} tokens from {chunk.start} on came after {sequence.computed}")
        self._model.restore(self._batches.token_range(sequence, chunk.start, chunk.start + rows), kv=(keys, values))
        sequence.computed += rows

    def complete(self, sequence: Sequence, first_token: Tokens) -> None:
        """Ends a hand-off, which must have brought all the KV and one token. The sequence is then an ordinary one."""
        if sequence.pending:
            raise BadHandoffError(f"it ended after {sequence.computed} of {len(sequence.tokens)} tokens")
        if len(first_token.ids) != 1 or not 0 <= first_token.ids[0] < self._decoder.vocabulary:
            raise BadHandoffError("it did not end with one token")
        sequence.handoff = Handoff.NONE
        sequence.cached = first_token.cached
