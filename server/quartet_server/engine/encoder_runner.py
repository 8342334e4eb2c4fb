"""Batching for one model's visual or audio encoder.

A request passes through three kinds of thread, so that the inference thread runs nothing but passes:

1. A "prepare" thread decodes its file and cuts it into tiles, and emits `Prepared`.
2. The inference thread encodes the tiles, in batches that mix requests.
3. The "store" thread joins the outputs of each unit, and emits them as an `Embedding`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quartet_server.engine.encoder import Encoder, EncoderInputs, Tile
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.runner import BatchingRunner
from quartet_server.wire.engine_events import Emit, RunnerStats, failure
from quartet_server.wire.messages import Encode, MediaRef, Prepared
from quartet_server.wire.rank_messages import StartEncode

PREPARED_BATCHES = 2  # prepared inputs are far larger than their files, so only this many batches are made ahead
PREPARE_THREADS = 2
SMALL_FILE_BYTES = 2 << 20  # a pass waits for a file this small to be prepared, which takes far less than a pass


@dataclass(eq=False)
class _EncodeJob:
    """One request's progress."""

    id: int
    request: Encode
    key: str
    """The start of the keys under which its embeddings are stored."""
    tiles: deque[Tile] = field(default_factory=deque)
    """The tiles that are prepared, and not yet encoded."""
    slots_per_tile: int = 1
    tiles_per_unit: deque[int] = field(default_factory=deque)
    """The number of tiles in each embedding that is still to be emitted."""
    outputs: list[Tensor] = field(default_factory=list)
    """The outputs so far for the next of those embeddings."""


_Batch = list[tuple[_EncodeJob, Tile]]


class EncoderRunner(BatchingRunner[StartEncode, _Batch, None]):
    """Emits `Prepared` for a request, then one `Embedding` for each of its units.

    `step` belongs to the inference thread. Any thread may call the rest, and `emit` and `wake` are called from several.
    """

    takes_commands_on_listener = True  # so that files are prepared, and dropped when cancelled, during a long pass

    def __init__(self, encoder: Encoder, max_batch: int, wake: Callable[[], None], emit: Emit) -> None:
        super().__init__(emit, RunnerStats())
        self._encoder = encoder
        self._max_batch = max_batch
        self._wake = wake
        self._prepare_threads = ThreadPoolExecutor(PREPARE_THREADS, thread_name_prefix="prepare")
        self._store_thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._lock = threading.Lock()
        self._waiting: dict[int, _EncodeJob] = {}
        self._active: dict[int, _EncodeJob] = {}
        """The jobs that are being prepared, or that have tiles left to encode."""
        self._preparing_since: dict[_EncodeJob, float] = {}
        """When each job that is being prepared began. A cancelled job stays until its thread is free."""
        self._storing_since: deque[float] = deque()
        """When each embedding that is not yet emitted was handed to the store thread."""
        self._out_of_memory_ids: list[int] = []
        """The request of each tile in the batch that last ran out of memory."""

    def submit(self, command: StartEncode) -> None:
        with self._lock:
            self._waiting[command.id] = _EncodeJob(command.id, command.request, command.key)
            self._prepare_more()

    def cancel(self, request_id: int) -> None:
        with self._lock:
            self._waiting.pop(request_id, None)
            self._active.pop(request_id, None)
            self._prepare_more()

    def busy_seconds(self) -> float:
        with self._lock:
            now = time.monotonic()
            return now - min([now, *self._preparing_since.values(), *self._storing_since])

    def step(self) -> bool:
        batch = self._take_batch()
        if not batch:
            return False
        self._attempt(batch)
        return True

    def _ready_slots(self) -> int:
        """Counts the batch slots that the prepared tiles would fill. The caller holds the lock."""
        return sum(len(job.tiles) * job.slots_per_tile for job in self._active.values())

    def _prepare_more(self) -> None:
        """Hands waiting jobs to free threads, unless enough is prepared already. The caller holds the lock."""
        while (
            self._waiting
            and len(self._preparing_since) < PREPARE_THREADS
            and self._ready_slots() < PREPARED_BATCHES * self._max_batch
        ):
            oldest_id = next(iter(self._waiting))
            job = self._waiting.pop(oldest_id)
            self._active[job.id] = job
            self._preparing_since[job] = time.monotonic()
            self._prepare_threads.submit(self._prepare, job)

    def _prepare(self, job: _EncodeJob) -> None:
        """Cuts a job's file into tiles, on a prepare thread."""
        units = []
        try:
            inputs = self._encoder.prepare(job.request)
            self._emit(job.id, _prepared_event(job.key, inputs))
            units = inputs.units
        except Exception as error:
            self._emit(job.id, failure(error))
        with self._lock:
            job.tiles.extend(tile for unit in units for tile in unit.tiles)
            job.slots_per_tile = max((unit.batch_slots for unit in units), default=1)
            job.tiles_per_unit.extend(len(unit.tiles) for unit in units)
            del self._preparing_since[job]
            if not units:
                self._active.pop(job.id, None)
            self._prepare_more()
        self._wake()

    def _take_batch(self) -> _Batch:
        """Takes as many prepared tiles as fit, oldest first. It takes none while a fuller batch is about to come."""
        batch: _Batch = []
        with self._lock:
            more_soon = any(len(job.request.data) <= SMALL_FILE_BYTES for job in self._preparing_since)
            if more_soon and self._ready_slots() < self._max_batch:
                return batch
            free_slots = self._max_batch
            for job in self._active.values():
                while job.tiles:
                    fits = job.slots_per_tile <= free_slots and len(batch) < self._batch_limit.size
                    if batch and not fits:  # the first tile is taken whatever its size
                        break
                    batch.append((job, job.tiles.popleft()))
                    free_slots -= job.slots_per_tile
            self._prepare_more()
        return batch

    def _run(self, batch: _Batch) -> None:
        outputs = self._encoder.encode([tile for _, tile in batch])
        self._stats.steps += 1
        for (job, _), output in zip(batch, outputs, strict=True):
            self._collect_output(job, output)

    def _put_back(self, batch: _Batch) -> None:
        with self._lock:
            self._out_of_memory_ids = [job.id for job, _ in batch]
            for job, tile in reversed(batch):
                job.tiles.appendleft(tile)

    def _fail_batch(self, error: Exception, batch: _Batch) -> None:
        self._fail(error, *{job.id for job, _ in batch})

    def _oversized_batch(self) -> list[int]:
        request_ids = self._out_of_memory_ids
        self._out_of_memory_ids = []
        return request_ids

    def _collect_output(self, job: _EncodeJob, output: Tensor) -> None:
        """Keeps a tile's output. If that completes an embedding, the embedding goes to the store thread."""
        job.outputs.append(output)
        if len(job.outputs) < job.tiles_per_unit[0]:
            return
        job.tiles_per_unit.popleft()
        with self._lock:
            self._storing_since.append(time.monotonic())
            if not job.tiles_per_unit and job.id in self._active:
                del self._active[job.id]
                self._stats.encoded_items += 1
        self._store_thread.submit(self._store, job, job.outputs)
        job.outputs = []

    def _store(self, job: _EncodeJob, outputs: list[Tensor]) -> None:
        """Emits one embedding, on the store thread."""
        try:
            self._emit(job.id, transfer.pack_embedding(torch.cat(outputs)))
        except Exception as error:
            self._fail(error, job.id)
        with self._lock:
            self._storing_since.popleft()


def _prepared_event(key: str, inputs: EncoderInputs) -> Prepared:
    media = [MediaRef(f"{key}-{index}", unit.rows, inputs.token, unit.grid) for index, unit in enumerate(inputs.units)]
    return Prepared(media, inputs.placeholder, inputs.seconds, list(inputs.spans), inputs.rest)
