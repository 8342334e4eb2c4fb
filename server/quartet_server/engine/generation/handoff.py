"""A generator's side of disaggregated serving: sending a prompt's KV, and storing what other stages have computed.

A prefill pod sends a prompt's KV in chunks, as it computes them, and then the first token. The decode pod stores the
chunks in its own pages, whose size may differ, and goes on from that token. Layers with a window are
sent only for the tokens that the answer will see. A recurrent state is sent once, after the last chunk.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from quartet_server.engine.generation.batching import BatchBuilder
from quartet_server.engine.generation.scheduler import Chunk
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.kvcache.spec import STATE_DTYPE
from quartet_server.engine.kvcache.transfer import BadHandoffError
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.backend import KvShape
from quartet_server.kernels.transfer import download
from quartet_server.wire.engine_events import Emit, Handoff
from quartet_server.wire.messages import Embedding, KvChunk, Tokens


class _KvDownload(NamedTuple):
    """A chunk of KV on its way from the device to the host."""

    request_id: int
    start: int
    """The index of its first token."""
    tokens: int
    waits_by_kind: dict[int, list[Callable[[], Tensor]]]
    """For each kind of layer, the functions that wait for its keys and for its values."""


def _window_start(model: ModelRunner, sequence: Sequence) -> int:
    """Returns the first token of a prompt for which the layers with a window are handed off."""
    layout = model.kv_spec.layout
    return layout.window_start(len(sequence.tokens), model.page_size) if layout.rings else 0


def _kinds_sent(model: ModelRunner, sequence: Sequence, start: int) -> dict[int, KvShape]:
    """Returns the shape of each kind of layer that is in the chunk which begins at this token."""
    in_window = start >= _window_start(model, sequence)
    return {index: kind.shape for index, kind in enumerate(model.kv_spec.shape.kinds) if in_window or not kind.window}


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
            window_start = _window_start(self._model, sequence)
            end = min(sequence.computed, start + self._chunk_tokens)
            sequence.sent = window_start if start < window_start < end else end
            batches = self._batches.token_range(sequence, start, sequence.sent)
            waits_by_kind = {
                kind: [download(tensor) for tensor in self._model.export(kind, batches)]
                for kind in _kinds_sent(self._model, sequence, start)
            }
            self._downloads.append(_KvDownload(sequence.id, start, sequence.sent - start, waits_by_kind))
            # If more of the prompt is still to be computed, the last chunk is copied during that step.
            can_wait = self._copies_in_background and sequence.sent == sequence.computed and sequence.pending
            if not can_wait:
                self.flush()
        if not sequence.pending:
            self._send_state(sequence)

    def _send_state(self, sequence: Sequence) -> None:
        state_size = self._model.kv_spec.shape.state_size
        part_size = transfer.CHUNK_BYTES // STATE_DTYPE.itemsize
        for start in range(0, state_size, part_size):
            size = min(part_size, state_size - start)
            part = self._model.export_state(self._batches.state_pages(sequence), start, size)
            self._emit(sequence.id, transfer.pack_state(sequence.computed, part))

    def flush(self) -> None:
        """Waits for each chunk that is leaving the device, and emits it."""
        while self._downloads:
            chunk = self._downloads.pop(0)
            kv_by_kind = {kind: (keys(), values()) for kind, (keys, values) in chunk.waits_by_kind.items()}
            self._emit(chunk.request_id, transfer.pack_kv(chunk.start, chunk.tokens, kv_by_kind))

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
            batches = self._batches.token_range(sequence, start, end)
            self._model.restore(0, batches, kv=(keys[:, start:], values[:, start:]))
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
        if not sequence.pending:
            self._store_state(sequence, chunk)
            return
        rows, kv_by_kind = transfer.unpack_kv(chunk, _kinds_sent(self._model, sequence, chunk.start))
        passes_window_start = chunk.start < _window_start(self._model, sequence) < chunk.start + rows
        if chunk.start != sequence.computed or not 0 < rows <= sequence.pending or passes_window_start:
            raise BadHandoffError(f"{rows} tokens from {chunk.start} on came after {sequence.computed}")
        batches = self._batches.token_range(sequence, chunk.start, chunk.start + rows)
        for kind, kv in kv_by_kind.items():
            self._model.restore(kind, batches, kv=kv)
        sequence.computed += rows

    def _store_state(self, sequence: Sequence, chunk: KvChunk) -> None:
        part = transfer.unpack_state(chunk, self._model.kv_spec.shape.state_size - sequence.state_received)
        self._model.restore_state(self._batches.state_pages(sequence), sequence.state_received, part)
        sequence.state_received += len(part)

    def complete(self, sequence: Sequence, first_token: Tokens) -> None:
        """Ends a hand-off, which must have brought all the KV and one token. The sequence is then an ordinary one."""
        if sequence.pending:
            raise BadHandoffError(f"it ended after {sequence.computed} of {len(sequence.tokens)} tokens")
        if sequence.state_received != self._model.kv_spec.shape.state_size:
            raise BadHandoffError("it ended without the whole recurrent state")
        if len(first_token.ids) != 1 or not 0 <= first_token.ids[0] < self._decoder.vocabulary:
            raise BadHandoffError("it did not end with one token")
        sequence.handoff = Handoff.NONE
        sequence.cached = first_token.cached
