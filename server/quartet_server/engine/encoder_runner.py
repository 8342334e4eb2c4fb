"""Batching for one model's visual or audio encoder.

A request passes through three kinds of thread, so that the inference thread runs nothing but passes:

1. The rank's decoding pool reads its file's header. Later it decodes the file into tiles, and emits `Prepared`.
2. The inference thread encodes the tiles, in batches that mix requests.
3. The "store" thread joins the outputs of each unit, and emits them as an `Embedding`.

Passes are shared among claimants by weighted fair queueing. Each file gets the virtual time at which it would be done
if all claimants were served at the same rate, and the earliest goes first. So files of one size go in order, a short
one passes a long one or another request's many, and the long one's time still comes.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quartet_server.engine.caller_shares import tile_weight
from quartet_server.engine.encoder import Encoder, EncoderInputs, Tile
from quartet_server.engine.kvcache import transfer
from quartet_server.engine.runner import BatchingRunner
from quartet_server.media.pool import THREADS_PER_LANE, DecodingPool, Task, most_task_bytes, process_pool
from quartet_server.media.preparation import KeepGoing, Preparation, ReleasedError, header_cost
from quartet_server.wire.claim import Caller
from quartet_server.wire.engine_events import Emit, RunnerStats, failure
from quartet_server.wire.messages import MediaRef, Prepared
from quartet_server.wire.modalities import MediaKind
from quartet_server.wire.rank_messages import StartEncode

PREPARED_BATCHES = 2  # prepared inputs are far larger than their files, so only this many batches are made ahead


@dataclass(eq=False)
class _EncodeJob:
    """One request's progress."""

    id: int
    key: str
    """The start of the keys under which its embeddings are stored."""
    claimant: str
    caller: Caller
    kind: MediaKind
    room: int
    """The memory of the decoding pool, as the worker gave it with this request."""
    planned: Preparation[EncoderInputs] | None = None
    """What is to be done with its file, while that waits to be handed to the pool."""
    task: Task | None = None
    """The pool's task that works on its file, or that holds its tiles."""
    decoding: bool = False
    """Its file has been handed to the pool to be decoded, and has not come back."""
    tiles: deque[Tile] = field(default_factory=deque)
    """The tiles that are prepared, and not yet encoded."""
    slots_per_tile: int = 1
    finish_time: float = 0.0
    """The virtual time by which its tiles are ordered."""
    tiles_per_unit: deque[int] = field(default_factory=deque)
    """The number of tiles in each embedding that is still to be emitted. It is empty until the file is prepared."""
    outputs: list[Tensor] = field(default_factory=list)
    """The outputs so far for the next of those embeddings."""

    @property
    def ready_slots(self) -> int:
        return len(self.tiles) * self.slots_per_tile

    @property
    def comes_soon(self) -> bool:
        """Whether a thread is at work on its file, and will take far less than a pass."""
        return self.task is not None and self.task.running and self.task.small and not self.tiles_per_unit


_Batch = list[tuple[_EncodeJob, Tile]]


class EncoderRunner(BatchingRunner[StartEncode, _Batch, None]):
    """Emits `Prepared` for a request, then one `Embedding` for each of its units.

    `step` belongs to the inference thread. Any thread may call the rest, and `emit` and `wake` are called from several.
    """

    takes_commands_on_listener = True  # so that files are prepared, and dropped when cancelled, during a long pass

    def __init__(
        self, encoder: Encoder, max_batch: int, wake: Callable[[], None], emit: Emit, pool: DecodingPool | None = None
    ) -> None:
        super().__init__(emit, RunnerStats())
        self._encoder = encoder
        self._max_batch = max_batch
        self._wake = wake
        self._pool = pool or process_pool()
        self._store_thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._lock = threading.Lock()
        self._jobs: dict[int, _EncodeJob] = {}
        """The jobs that have not had their last pass, in the order of their coming."""
        self._virtual_time = 0.0
        """The slots that one claimant would have had, if all with tiles had always been served at the same rate."""
        self._waited_in_vain = False
        """Since the last pass a file has given no tiles. A flood of such files must not keep the next one waiting."""
        self._storing_since: deque[float] = deque()
        """When each embedding that is not yet emitted was handed to the store thread."""
        self._out_of_memory_ids: list[int] = []
        """The request of each tile in the batch that last ran out of memory."""

    def submit(self, command: StartEncode) -> None:
        request = command.request
        claimant = command.claimant or f"job {command.id}"
        job = _EncodeJob(command.id, command.key, claimant, command.caller, request.kind, command.decoding_bytes)
        plan = partial(self._encoder.plan, request, most_task_bytes(job.room))
        with self._lock:
            self._jobs[job.id] = job
            self._hand_to_pool(job, Preparation(header_cost(request.data), plan))

    def cancel(self, request_id: int) -> None:
        with self._lock:
            if request_id in self._jobs:
                self._drop(self._jobs[request_id])
                self._prepare_more()

    def busy_seconds(self) -> float:
        decoding_seconds = self._pool.stalled_seconds()
        with self._lock:
            return max(decoding_seconds, time.monotonic() - self._storing_since[0] if self._storing_since else 0.0)

    def step(self) -> bool:
        with self._lock:
            batch = self._take_batch()
        if not batch:
            return False
        self._attempt(batch)
        return True

    # Preparing files. All but `_prepare` are called with the lock held.

    def _hand_to_pool(self, job: _EncodeJob, preparation: Preparation[EncoderInputs]) -> None:
        work = partial(self._prepare, job, preparation)
        job.task = self._pool.submit(job.kind, job.claimant, preparation.cost, job.room, work)

    def _prepare_more(self) -> None:
        """Has planned files decoded, unless enough is prepared already. Small and large ones are counted apart."""
        most_slots = PREPARED_BATCHES * self._max_batch
        for small in (True, False):
            ahead = [job for job in self._jobs.values() if job.task and job.task.small == small]
            decoding = Counter(job.claimant for job in ahead if job.decoding)
            slots = decoding.copy()
            for job in ahead:
                if job.tiles:
                    slots[job.claimant] += job.ready_slots
            for job in self._jobs.values():
                if not job.planned or job.planned.cost.small != small or decoding[job.claimant] >= THREADS_PER_LANE:
                    continue
                # A claimant's first file does not wait for the tiles of others, or it could not pass them.
                ahead_of_it = slots.total() if job.claimant in slots else len(slots)
                if ahead_of_it < most_slots:
                    decoding[job.claimant] += 1
                    slots[job.claimant] += 1
                    job.decoding = True
                    self._hand_to_pool(job, job.planned)
                    job.planned = None

    def _prepare(self, job: _EncodeJob, preparation: Preparation[EncoderInputs], keep_going: KeepGoing) -> int:
        """Takes a job's file one stage on, on a thread of the pool. Returns the bytes of the tiles, if it made any."""
        outcome: EncoderInputs | Preparation[EncoderInputs] = EncoderInputs([])
        try:
            outcome = preparation.run(keep_going)
            if isinstance(outcome, EncoderInputs):
                self._emit(job.id, _prepared_event(job.key, outcome))
        except ReleasedError:
            pass
        except Exception as error:
            self._emit(job.id, failure(error))
        with self._lock:
            job.decoding = False
            if self._jobs.get(job.id) is not job:  # it was cancelled
                pass
            elif isinstance(outcome, Preparation):
                job.planned = outcome
                job.task = None
            elif outcome.units:
                self._queue_tiles(job, outcome)
            else:
                self._waited_in_vain = True
                self._drop(job)
            held_bytes = sum(tensor.nbytes for tile in job.tiles for tensor in tile.values())
            self._prepare_more()
        self._wake()
        return held_bytes

    def _queue_tiles(self, job: _EncodeJob, inputs: EncoderInputs) -> None:
        job.tiles.extend(tile for unit in inputs.units for tile in unit.tiles)
        job.slots_per_tile = max(unit.batch_slots for unit in inputs.units)
        job.tiles_per_unit.extend(len(unit.tiles) for unit in inputs.units)
        own_times = (other.finish_time for other in self._jobs.values() if other.claimant == job.claimant)
        callers = {other.claimant: other.caller for other in self._jobs.values()}
        weight = tile_weight(list(callers.values()), job.caller)
        job.finish_time = max(self._virtual_time, *own_times) + weight * job.ready_slots

    def _drop(self, job: _EncodeJob) -> None:
        del self._jobs[job.id]
        job.tiles.clear()
        if job.task:
            self._pool.release(job.task)

    # Passes.

    def _take_batch(self) -> _Batch:
        """Takes as many prepared tiles as fit, but none while a fuller batch is about to come. The lock is held."""
        batch: _Batch = []
        ready = sorted(
            (job for job in self._jobs.values() if job.tiles), key=lambda job: (-job.caller.priority, job.finish_time)
        )
        more_soon = not self._waited_in_vain and any(job.comes_soon for job in self._jobs.values())
        if not ready or (more_soon and sum(job.ready_slots for job in ready) < self._max_batch):
            return batch
        free_slots = self._max_batch
        only_short = True
        for job in ready:
            is_short = job.ready_slots <= self._max_batch
            if batch and only_short and not is_short:  # filling the pass would slow those that it completes
                break
            only_short = only_short and is_short and not job.outputs
            while job.tiles:
                fits = job.slots_per_tile <= free_slots and len(batch) < self._batch_limit.size
                if batch and not fits:  # the first tile is taken whatever its size
                    break
                batch.append((job, job.tiles.popleft()))
                free_slots -= job.slots_per_tile
        self._virtual_time += (self._max_batch - free_slots) / len({job.claimant for job in ready})
        self._waited_in_vain = False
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
            if not job.tiles_per_unit and job.id in self._jobs:
                self._drop(job)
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
    media = [
        MediaRef(f"{key}-{index}", unit.rows, inputs.token, unit.grid, two_way=unit.two_way)
        for index, unit in enumerate(inputs.units)
    ]
    return Prepared(media, inputs.placeholder, inputs.seconds, list(inputs.spans), inputs.rest)
