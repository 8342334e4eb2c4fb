"""A generator's side of disaggregated serving: offering a prompt's KV, and taking in what other stages have computed.

A prefill pod offers a prompt's KV when it admits the prompt, and sends the first token once it has that. Meanwhile the
`connector` moves the KV. The decode pod goes on when it has both. Layers with a window are sent only for the tokens
that the answer will see, and a recurrent state once, at the end.

With a pod of a release that has no connector, the KV goes in chunks through both workers instead. Such a pod shares a
fingerprint only for a plain cache.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from quartet_server.engine.generation.batching import BatchBuilder
from quartet_server.engine.generation.scheduler import Chunk
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.kvcache.transfer import BadHandoffError
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.wire.engine_events import Emit, FedItem, Handoff, Offered
from quartet_server.wire.errors import ServingError
from quartet_server.wire.fetch import STALL_SECONDS, CutError
from quartet_server.wire.messages import Embedding, EmbeddingOffer, KvChunk, KvOffer, Tokens

FOLLOWER_POLL_SECONDS = 0.002
"""How often the leader asks whether the other ranks have their KV, once it has its own."""


class HandoffSender:
    """Lets decode pods have the KV of the sequences that are computed for them."""

    def __init__(self, model: ModelRunner, batches: BatchBuilder, emit: Emit) -> None:
        self._model = model
        self._batches = batches
        self._emit = emit

    def offer(self, sequence: Sequence) -> None:
        connector = self._model.connector
        offer = connector.make_offer(sequence.generation.weights, range(sequence.sent, len(sequence.tokens)))
        connector.publish(sequence.id, offer)
        self._emit(sequence.id, offer)

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Lets go of the KV that a sequence has after a step with this many of its rows."""
        if sequence.takes_offer:
            is_first_step = sequence.computed - rows == sequence.cached  # until then it may be displaced
            pages = self._batches.pages_of(sequence) if is_first_step else None
            self._model.connector.advance(sequence.id, sequence.computed, pages)
            return
        pages = self._batches.pages_of(sequence)
        chunk_tokens = transfer.chunk_tokens(self._model.kv_spec.token_bytes)
        while sequence.sent < sequence.computed:
            start = sequence.sent
            sequence.sent = min(sequence.computed, start + chunk_tokens)
            self._emit(sequence.id, transfer.pack_kv(start, self._model.export(pages, start, sequence.sent)))

    def stalled(self, running: dict[int, Sequence]) -> Iterator[tuple[int, ServingError]]:
        """Yields the computed prompts whose decode pods have stopped taking them, and that only hold pages here."""
        for request_id, outgoing in list(self._model.connector.outgoing.items()):
            is_computed = request_id in running and not running[request_id].pending
            if is_computed and time.monotonic() - outgoing.moved_at > STALL_SECONDS:
                message = (
                    f"A decode pod took none of a prompt's KV for {STALL_SECONDS} seconds. Send the request again."
                )
                yield request_id, ServingError(503, message, code="worker_lost")


@dataclass
class _Arriving:
    """A sequence whose KV the connector fetches."""

    sequence: Sequence
    pod: str
    first_token: Tokens | None = None


class HandoffReceiver:
    """Takes in what was computed elsewhere for admitted sequences. What does not fit raises `BadHandoffError`.

    `wake` makes the rank's loop call `collect`.
    """

    def __init__(self, model: ModelRunner, batches: BatchBuilder, wake: Callable[[], None]) -> None:
        self._model = model
        self._decoder = model.decoder
        self._batches = batches
        self._wake = wake
        self._arriving: dict[int, _Arriving] = {}
        self._embeddings: defaultdict[int, deque[Future[Tensor]]] = defaultdict(deque)
        """For each sequence, the embeddings that it has been fed and has not yet taken, in order."""
        self._poll: threading.Timer | None = None

    @property
    def waiting_ids(self) -> list[int]:
        """The requests for which something is being fetched."""
        return [*self._arriving, *self._embeddings]

    def store_preset_kv(self, sequence: Sequence) -> None:
        """Stores the KV that a sequence came with, if any, less what the prefix cache already had."""
        if sequence.preset_kv is None:
            return
        block = torch.stack(sequence.preset_kv, dim=1)
        sequence.preset_kv = None
        if sequence.computed < block.shape[2]:
            self._model.restore(self._batches.pages_of(sequence), sequence.computed, block[:, :, sequence.computed :])
            sequence.computed = block.shape[2]

    def feed(self, sequence: Sequence, item: FedItem) -> Tokens | None:
        """Takes an item. Like `collect`, it returns the first token if that has ended a hand-off."""
        wants_media = len(self._embeddings.get(sequence.id, ())) < len(sequence.missing_media)
        wants_kv = sequence.handoff is Handoff.RECEIVE and sequence.id not in self._arriving
        match item:
            case Embedding() if wants_media:
                unpacked: Future[Tensor] = Future()
                unpacked.set_result(transfer.unpack_embedding(item, self._decoder.media_width))
                self._embeddings[sequence.id].append(unpacked)
            case Offered(pod, EmbeddingOffer() as offer) if wants_media:
                fetching = self._model.connector.endpoint.fetch_embedding(pod, offer, self._decoder.media_width)
                wake = self._wake
                fetching.add_done_callback(lambda _: wake())
                self._embeddings[sequence.id].append(fetching)
            case Offered(pod, KvOffer() as offer) if wants_kv:
                self._fetch_kv(sequence, pod, offer)
            case KvChunk() if wants_kv:
                self._store_chunk(sequence, item)
            case Tokens() if sequence.id in self._arriving:
                self._arriving[sequence.id].first_token = item
            case Tokens() if wants_kv:
                return self._complete(sequence, item)
            case _:
                raise BadHandoffError(f"{type(item).__name__} came out of turn")
        return self.collect(sequence)

    def collect(self, sequence: Sequence) -> Tokens | None:
        """Takes what has been fetched for a sequence. If a hand-off has ended with that, returns its first token."""
        if sequence.id in self._embeddings:
            embeddings = self._embeddings[sequence.id]
            while embeddings and embeddings[0].done():
                self._store_embedding(sequence, embeddings.popleft().result())
            if not embeddings:
                del self._embeddings[sequence.id]
        return self._collect_kv(self._arriving[sequence.id]) if sequence.id in self._arriving else None

    def end_transfers(self, request_id: int) -> None:
        """Stops all that moves a request's bytes, in or out. No thread then touches its pages."""
        if request_id in self._model.connector:
            self._model.connector.close(request_id)
        self._arriving.pop(request_id, None)
        for fetching in self._embeddings.pop(request_id, ()):
            fetching.cancel()

    def _store_embedding(self, sequence: Sequence, embedding: Tensor) -> None:
        """Takes the embedding of the next missing media: as cross-attention KV, or to replace the prompt's tokens."""
        index = sequence.missing_media.pop(0)
        ref = sequence.generation.media[index]
        if len(embedding) != ref.rows:
            raise BadHandoffError(f"the prompt has places for {ref.rows} embedding rows, and {len(embedding)} came")
        if ref.token is None:
            self._model.store_cross_attention_kv(embedding, self._batches.cross_attention([Chunk(sequence, ref.rows)]))
        else:
            sequence.media_embeddings[index] = embedding

    def _fetch_kv(self, sequence: Sequence, pod: str, offer: KvOffer) -> None:
        connector = self._model.connector
        connector.check_offer(offer, sequence.generation.weights, range(sequence.computed, len(sequence.tokens)))
        connector.fetch(sequence.id, pod, offer, self._batches.pages_of(sequence), on_end=self._wake)
        self._arriving[sequence.id] = _Arriving(sequence, pod)

    def _collect_kv(self, arriving: _Arriving) -> Tokens | None:
        """A cut is reported only once the first token is here. A prefill pod's own failure says more."""
        connector = self._model.connector
        sequence = arriving.sequence
        sequence.sent = connector.incoming[sequence.id].arrived
        if arriving.first_token is None or not connector.has_fetched(sequence.id):
            return None
        errors = connector.errors(sequence.id)
        if errors is None:
            self._ask_again_soon()
            return None
        if errors:
            raise CutError(arriving.pod, errors[0])
        connector.close(sequence.id)
        del self._arriving[sequence.id]
        sequence.computed = len(sequence.tokens)
        return self._complete(sequence, arriving.first_token)

    def _ask_again_soon(self) -> None:
        if self._poll:
            self._poll.cancel()
        self._poll = threading.Timer(FOLLOWER_POLL_SECONDS, self._wake)
        self._poll.start()

    def _store_chunk(self, sequence: Sequence, chunk: KvChunk) -> None:
        """Stores a prefill pod's next chunk, which must begin where the sequence's KV ends."""
        shape = self._model.kv_spec.shape
        if not shape.is_plain:
            raise BadHandoffError("this model's cache cannot come in chunks")
        block = transfer.unpack_kv(chunk, shape.kinds[0].shape)
        rows = block.shape[2]
        if chunk.start != sequence.computed or not 0 < rows <= sequence.pending:
            raise BadHandoffError(f"{rows} tokens from {chunk.start} on came after {sequence.computed}")
        self._model.restore(self._batches.pages_of(sequence), chunk.start, block)
        sequence.computed += rows

    def _complete(self, sequence: Sequence, first_token: Tokens) -> Tokens:
        """Ends a hand-off, which must have brought all the KV and one token. The sequence is then an ordinary one."""
        if sequence.pending:
            raise BadHandoffError(f"it ended after {sequence.computed} of {len(sequence.tokens)} tokens")
        if len(first_token.ids) != 1 or not 0 <= first_token.ids[0] < self._decoder.vocabulary:
            raise BadHandoffError("it did not end with one token")
        sequence.handoff = Handoff.NONE
        sequence.cached = first_token.cached
        return first_token
