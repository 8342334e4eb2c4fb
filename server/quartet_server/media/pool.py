"""The threads and the memory with which one rank decodes files, for all of its models.

Each kind of media has a lane for small files and one for large, with threads of its own. The lanes share one amount of
memory, the *room*. A task holds its planned peak while it runs, and then the size of its result until it is released.
"""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import get_args

from quartet_server.media.preparation import Cost, KeepGoing, ReleasedError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.modalities import MediaKind

THREADS_PER_LANE = 2
LEAST_ROOM_BYTES = 192 << 20
"""Enough for an ordinary photo or a clip of a transcription, so even the fullest pod decodes those."""
LARGE_SHARE = 0.75
"""The share of the room that one task, or all large ones together, may take. The rest is kept for small ones."""
MAX_DECODING_SECONDS = 300
"""The most processor time that one task may take."""

Work = Callable[[KeepGoing], int]
"""Runs on a thread of the pool, raises nothing, and returns the bytes that its result goes on holding."""


@dataclass(eq=False)
class Task:
    """One piece of work, from its arrival until its memory is free."""

    kind: MediaKind
    claimant: str
    small: bool
    size: int
    """The bytes that it needs, or that it holds once it has started."""
    work: Work | None = None
    turn: int = 0
    """Its place in the queue. It goes to the back whenever another task of its claimant starts in its lane."""
    running: bool = False
    released: bool = False
    progressed_at: float = 0.0

    @property
    def lane(self) -> tuple[MediaKind, bool]:
        return self.kind, self.small


def most_task_bytes(room: int) -> int:
    """The most memory that one file may be planned to take."""
    return int(LARGE_SHARE * max(room, LEAST_ROOM_BYTES))


def next_task(waiting: Iterable[Task], started: list[Task], room: int) -> Task | None:
    """Chooses the waiting task that starts now, if any can. `started` are those that run, or whose results are held.

    The first task that lacks only memory has it set aside, or smaller ones could pass it for ever. Those behind it
    still start if they are small, and it would fit beside them once the large tasks have ended.
    """
    threads = Counter(task.lane for task in started if task.running)
    served = {task.claimant for task in started}
    small_bytes = sum(task.size for task in started if task.small)
    large_bytes = sum(task.size for task in started if not task.small)
    set_aside: int | None = None
    for task in sorted(waiting, key=lambda task: task.turn):
        if threads[task.lane] >= THREADS_PER_LANE:
            continue
        fits = small_bytes + large_bytes + task.size <= room
        fits_lane = task.small or large_bytes + task.size <= LARGE_SHARE * room
        may_pass = set_aside is None or (task.small and small_bytes + task.size + set_aside <= room)
        if not started or (fits and fits_lane and may_pass):  # the room may have shrunk since the task was planned
            return task
        if set_aside is None and task.claimant not in served:
            set_aside = task.size
    return None


class DecodingPool:
    """Runs tasks as `next_task` chooses them. Any thread may call it, and it holds no lock while work runs."""

    def __init__(self) -> None:
        lanes = 2 * len(get_args(MediaKind))
        self._threads = ThreadPoolExecutor(lanes * THREADS_PER_LANE, thread_name_prefix="prepare")
        self._lock = threading.Lock()
        self._turns = itertools.count()
        self._room = LEAST_ROOM_BYTES
        self._waiting: list[Task] = []
        self._started: list[Task] = []

    def submit(self, kind: MediaKind, claimant: str, cost: Cost, room: int, work: Work) -> Task:
        """Queues work. `room` is the latest word on how much memory the pool has."""
        with self._lock:
            task = Task(kind, claimant, cost.small, cost.peak_bytes, work, next(self._turns))
            self._room = max(room, LEAST_ROOM_BYTES)
            self._waiting.append(task)
            self._start_more()
        return task

    def release(self, task: Task) -> None:
        """Drops a task that waits, stops one that runs, and frees the memory of one that has ended."""
        with self._lock:
            task.released = True
            if not task.running:
                self._remove(task)
                self._start_more()

    def stalled_seconds(self) -> float:
        """Returns the longest that a running task has gone without a sign of progress."""
        with self._lock:
            return max((time.monotonic() - task.progressed_at for task in self._started if task.running), default=0.0)

    def _start_more(self) -> None:
        while (task := next_task(self._waiting, self._started, self._room)) is not None:
            self._waiting.remove(task)
            self._started.append(task)
            for other in self._waiting:
                if other.claimant == task.claimant and other.lane == task.lane:
                    other.turn = next(self._turns)
            task.running = True
            task.progressed_at = time.monotonic()
            self._threads.submit(self._run, task)

    def _run(self, task: Task) -> None:
        assert task.work is not None
        held_bytes = 0
        try:
            held_bytes = task.work(functools.partial(_keep_going, task, time.thread_time() + MAX_DECODING_SECONDS))
        finally:
            with self._lock:
                task.work = None
                task.running = False
                task.size = held_bytes
                if task.released or not held_bytes:
                    self._remove(task)
                self._start_more()

    def _remove(self, task: Task) -> None:
        task.work = None  # it refers to a model, which may be about to be unloaded
        for tasks in (self._waiting, self._started):
            if task in tasks:
                tasks.remove(task)


@functools.cache
def process_pool() -> DecodingPool:
    """The one pool of this process, whose memory is what it shares out."""
    return DecodingPool()


def _keep_going(task: Task, deadline: float) -> None:
    if task.released:
        raise ReleasedError
    if time.thread_time() > deadline:
        message = f"Decoding the file has taken the limit of {MAX_DECODING_SECONDS} seconds. Send a simpler one."
        raise ServingError(400, message, code=f"invalid_{task.kind}")
    task.progressed_at = time.monotonic()
