"""Batching for one model's visual or audio stage. Files are prepared, and embeddings stored, while a pass runs."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quartet_server.engine.encoder import Encoder, Tile
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.oom import StepOutOfMemoryError, Throttle, is_out_of_memory, out_of_memory
from quartet_server.wire.engine_events import Emit, RunnerStats, failure
from quartet_server.wire.messages import Encode, MediaRef, Prepared

PREPARED_BATCHES = 2  # prepared inputs are far larger than their files, so only this many are made ahead
PREPARING_AT_ONCE = 2
QUICK_BYTES = 2 << 20  # a pass waits for a file this small to be prepared, which takes far less than a pass


@dataclass(eq=False)
class _Item:
    id: int
    request: Encode
    key: str
    pieces: deque[Tile] = field(default_factory=deque)
    """Prepared, and not yet encoded."""
    places: int = 1
    unit_sizes: deque[int] = field(default_factory=deque)
    """Of the embeddings still to emit."""
    outputs: list[Tensor] = field(default_factory=list)


class EncoderRunner:
    """Emits `Prepared` for a request, then one `Embedding` for each of its media. A pass mixes requests.

    `step` belongs to the inference thread. Any thread may call the rest, and `emit` and `wake` are called from several.
    """

    def __init__(self, encoder: Encoder, max_batch: int, wake: Callable[[], None], emit: Emit) -> None:
        self._encoder = encoder
        self._max_batch = max_batch
        self._wake = wake
        self._emit = emit
        self._preparers = ThreadPoolExecutor(PREPARING_AT_ONCE, thread_name_prefix="prepare")
        self._storer = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._lock = threading.Lock()
        self._waiting: dict[int, _Item] = {}
        self._begun: dict[int, _Item] = {}
        self._preparing: dict[_Item, float] = {}
        """With the time that each began. A cancelled one stays until its thread is free."""
        self._storing: deque[float] = deque()
        self._throttle = Throttle()
        self._starved: list[_Item] = []
        self.stats = RunnerStats()

    def start(self, request_id: int, request: Encode, key: str) -> None:
        with self._lock:
            self._waiting[request_id] = _Item(request_id, request, key)
            self._prepare_more()

    def cancel(self, request_id: int) -> None:
        with self._lock:
            self._waiting.pop(request_id, None)
            self._begun.pop(request_id, None)
            self._prepare_more()

    def busy_seconds(self) -> float:
        """How long the oldest unfinished work of its threads has taken."""
        with self._lock:
            return time.monotonic() - min([time.monotonic(), *self._preparing.values(), *self._storing])

    def step(self) -> bool:
        """Run one pass, if there is anything to run."""
        if not (batch := self._take_batch()):
            return False
        try:
            outputs = self._encoder.encode([piece for _, piece in batch])
            self.stats.steps += 1
            for (item, _), output in zip(batch, outputs, strict=True):
                self._take_output(item, output)
        except Exception as error:
            if is_out_of_memory(error):
                self._put_back(batch)
                raise StepOutOfMemoryError from None
            self._fail(error, *{item for item, _ in batch})
        else:
            self._throttle.succeeded()
        return True

    def shrink(self) -> bool:
        """Halves the batch that starved. If it was one piece, its request fails, and this returns False."""
        items, self._starved = self._starved, []
        if items and not self._throttle.halve(len(items)):
            self._fail(out_of_memory(), items[0])
        return len(items) > 1

    def _put_back(self, batch: list[tuple[_Item, Tile]]) -> None:
        with self._lock:
            self._starved = [item for item, _ in batch]
            for item, piece in reversed(batch):
                item.pieces.appendleft(piece)

    def _ready_pieces(self) -> int:
        return sum(len(item.pieces) * item.places for item in self._begun.values())

    def _prepare_more(self) -> None:
        while (
            self._waiting
            and len(self._preparing) < PREPARING_AT_ONCE
            and self._ready_pieces() < PREPARED_BATCHES * self._max_batch
        ):
            item = self._waiting.pop(next(iter(self._waiting)))
            self._begun[item.id], self._preparing[item] = item, time.monotonic()
            self._preparers.submit(self._prepare, item)

    def _prepare(self, item: _Item) -> None:
        units = []
        try:
            inputs = self._encoder.prepare(item.request)
            media = [MediaRef(f"{item.key}-{n}", it.rows, inputs.token, it.grid) for n, it in enumerate(inputs.units)]
            self._emit(item.id, Prepared(media, inputs.placeholder, inputs.seconds, list(inputs.spans), inputs.rest))
            units = inputs.units
        except Exception as error:
            self._emit(item.id, failure(error))
        with self._lock:
            item.pieces.extend(piece for unit in units for piece in unit.pieces)
            item.places = max((unit.places for unit in units), default=1)
            item.unit_sizes.extend(len(unit.pieces) for unit in units)
            del self._preparing[item]
            if not units:
                self._begun.pop(item.id, None)
            self._prepare_more()
        self._wake()

    def _take_batch(self) -> list[tuple[_Item, Tile]]:
        batch: list[tuple[_Item, Tile]] = []
        with self._lock:
            coming = any(len(item.request.data) <= QUICK_BYTES for item in self._preparing)
            if coming and self._ready_pieces() < self._max_batch:
                return batch
            room = self._max_batch
            for item in self._begun.values():
                while item.pieces and (not batch or (item.places <= room and len(batch) < self._throttle.limit)):
                    batch.append((item, item.pieces.popleft()))
                    room -= item.places
            self._prepare_more()
        return batch

    def _take_output(self, item: _Item, output: Tensor) -> None:
        item.outputs.append(output)
        if len(item.outputs) < item.unit_sizes[0]:
            return
        item.unit_sizes.popleft()
        with self._lock:
            self._storing.append(time.monotonic())
            if not item.unit_sizes and item.id in self._begun:
                del self._begun[item.id]
                self.stats.encoded_items += 1
        self._storer.submit(self._store, item, item.outputs)
        item.outputs = []

    def _store(self, item: _Item, outputs: list[Tensor]) -> None:
        try:
            self._emit(item.id, transfer.pack_embedding(torch.cat(outputs)))
        except Exception as error:
            self._fail(error, item)
        with self._lock:
            self._storing.popleft()

    def _fail(self, error: Exception, *items: _Item) -> None:
        event = failure(error)
        for item in items:
            self.cancel(item.id)
            self._emit(item.id, event)
