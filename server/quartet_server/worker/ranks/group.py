"""A group of ranks, as the pod's HTTP process sees it: kept running, and watched for death and for silence."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, NoReturn

import msgspec

from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime.process import CrashedError, RefusedError
from quartet_server.wire.affinity import AffinityIndex
from quartet_server.wire.engine_events import RunnerStats
from quartet_server.wire.frames import frame, read_frame
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import (
    Accelerator,
    Close,
    Command,
    Loaded,
    Notice,
    OutOfMemory,
    Ping,
    Pong,
    PoolSize,
    Refused,
    Retry,
)
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.ranks.launch import Rank, launch

log = logging.getLogger(__name__)

START_SECONDS = 300  # to import torch and meet. Downloads are the HTTP process's own work, and do not count.
PING_SECONDS = 2
MOST_FAILURES = 4
STEADY_SECONDS = 60

Relief = Callable[[Literal["release", "evict"]], Awaitable[None]]

_decoder = msgspec.msgpack.Decoder(Notice)
_RESTARTING = Failure(503, "A worker's rank ended while it had this request. Send it again.", "worker_lost")


class DataParallelReplica:
    def __init__(self, index: int, settings: WorkerSettings) -> None:
        self.index = index
        self.restarts = 0
        self.jobs: dict[int, Job] = {}
        self._settings = settings
        self._ids = itertools.count()
        self.up = asyncio.Event()
        self.accelerators: list[Accelerator] = []
        """As last heard, so also while the ranks restart."""
        self._forget()

    def _forget(self) -> None:
        self.up.clear()
        self.loaded: dict[str, Loaded] = {}
        self.pools: dict[str, PoolSize] = {}
        self.runner_stats: dict[str, dict[str, RunnerStats]] = {}
        self.history = AffinityIndex()
        self._ranks: list[Rank] = []
        self._silent = 0.0
        self._pinged = False

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks]

    @property
    def started(self) -> bool:
        return self.up.is_set()

    def graph_bytes(self, model: str) -> int:
        return sum(stats.graph_bytes for stats in self.runner_stats.get(model, {}).values())

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """Leaving the block frees all that the job holds in the ranks."""
        if not self.started:
            raise _RESTARTING.error()
        job = Job(next(self._ids), self._sender())
        self.jobs[job.id] = job
        try:
            yield job
        finally:
            self.jobs.pop(job.id, None)
            job.send(Close(job.id))

    def _sender(self) -> Callable[[Command], None]:
        """Bound to the ranks of today, so that those that replace them hear nothing of older jobs."""
        writer = self._ranks[0].writer
        return lambda command: None if writer.is_closing() else writer.write(frame(command))

    async def run(self, on_start: Callable[[], None], relieve: Relief) -> NoReturn:
        """Restarts the ranks when one fails. It raises, which ends the pod, once that has stopped helping."""
        failures = 0
        while True:
            began = time.monotonic()
            async with launch(self._settings, self.index) as self._ranks:
                try:
                    await self._watch(on_start, relieve)
                except CrashedError as error:
                    steady = self.started and time.monotonic() - began > STEADY_SECONDS
                    failures = 1 if steady else failures + 1
                    # A request may be the cause, and is sent again. That must not end the pod's other groups.
                    if failures >= MOST_FAILURES and not any(job.model for job in self.jobs.values()):
                        raise CrashedError(f"{error} The group has failed {failures} times in a row.") from None
                    log.error("%s Restarting the group.", error)
                finally:
                    for job in self.jobs.values():
                        job.events.put_nowait(_RESTARTING)
                    self.jobs = {}
                    self._forget()
            self.restarts += 1
            await asyncio.sleep(2 ** (min(failures, MOST_FAILURES) - 1) - 1)

    async def _watch(self, on_start: Callable[[], None], relieve: Relief) -> None:
        starved: asyncio.Queue[OutOfMemory] = asyncio.Queue()
        watchers = [self._ping(), self._listen(on_start, starved), self._feed(starved, relieve)]
        watchers += [*map(self._exit, range(len(self._ranks)))]
        tasks = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _exit(self, rank: int) -> NoReturn:
        if (code := await self._ranks[rank].process.wait()) >= 0:
            await asyncio.sleep(0.1)  # a rank fails when another is killed, and that one is the cause
        cause = f"was ended by signal {-code}" if code < 0 else "failed"
        raise CrashedError(f"Rank {rank} of {self._settings.role} group {self.index} {cause}.")

    async def _ping(self) -> NoReturn:
        """It counts its own turns and not the clock, so that a pause of this process is not blamed on the ranks."""
        send, stall = self._sender(), self._settings.stall_seconds
        interval = min(PING_SECONDS, stall / 4)
        while True:
            if not self._pinged:
                send(Ping())
                self._pinged = True
            self._silent += interval
            await asyncio.sleep(interval)
            limit = stall + sum(job.patience for job in self.jobs.values()) if self.started else START_SECONDS
            if self._silent > limit:
                what = "has not answered for" if self.started else "has not started within"
                raise CrashedError(f"{self._settings.role} group {self.index} {what} {limit:g} seconds.")

    async def _feed(self, starved: asyncio.Queue[OutOfMemory], relieve: Relief) -> NoReturn:
        send = self._sender()
        while True:
            notice = await starved.get()
            log.warning(
                'The %s of model "%s" ran out of memory. Trying to %s.', notice.part, notice.model, notice.remedy
            )
            await relieve(notice.remedy)
            send(Retry(notice.model, notice.part))

    async def _listen(self, on_start: Callable[[], None], starved: asyncio.Queue[OutOfMemory]) -> None:
        reader = self._ranks[0].reader
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):  # `_exit` will say why
            while True:
                notice = _decoder.decode(await read_frame(reader))
                if isinstance(notice, Refused):
                    raise RefusedError(notice.reason)
                if isinstance(notice, Pong):
                    self.accelerators, self._silent, self._pinged = notice.accelerators, 0, False
                    if not self.started:
                        self.up.set()
                        on_start()
                    continue
                if isinstance(notice, OutOfMemory):
                    starved.put_nowait(notice)
                    continue
                if notice.runner_stats is not None:  # it comes from the inference thread, which is therefore not stuck
                    self.runner_stats, self._silent = notice.runner_stats, 0
                for job_id, event in notice.events:
                    if job := self.jobs.get(job_id):
                        job.events.put_nowait(event)
