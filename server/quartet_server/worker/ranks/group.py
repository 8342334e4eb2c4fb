"""One data-parallel replica, as the pod's HTTP process sees it: a tensor-parallel group of ranks that is kept running.

Logs, metrics and process titles call a replica a "group".
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Literal, NoReturn

import msgspec

from quartet_server.contract.backoff import Backoff
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime.process import CrashedError, RefusedError
from quartet_server.wire.affinity import AffinityIndex
from quartet_server.wire.engine_events import RunnerStats
from quartet_server.wire.errors import ServingError, crashed_worker
from quartet_server.wire.frames import frame, read_frame
from quartet_server.wire.messages import Failure, Paused
from quartet_server.wire.rank_messages import (
    Accelerator,
    Barrier,
    Command,
    Done,
    Loaded,
    Notice,
    OutOfMemory,
    Ping,
    Pong,
    PoolSize,
    Refused,
    Retry,
    UnloadAdapter,
)
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.ranks.isolation import IsolationGate
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.ranks.launch import Rank, launch
from quartet_server.worker.ranks.loaded_adapters import LoadedAdapters
from quartet_server.worker.ranks.processes import RankProcesses

log = logging.getLogger(__name__)

START_SECONDS = 300
"""The time that ranks have to import torch and find each other. Downloads are this process's work, and do not count."""
PING_SECONDS = 2
MOST_FAILURES = 4
"""If a replica fails this many times in a row, the last time while idle, the pod exits and Kubernetes restarts it."""
STEADY_SECONDS = 60
"""A replica that has run for this long begins its count of failures anew."""
RESTART_BACKOFF = Backoff(first_seconds=1, longest_seconds=8)

Relieve = Callable[[Literal["release", "evict"]], Awaitable[None]]
"""Frees memory by the given remedy, for a step that has run out of it."""

_decoder = msgspec.msgpack.Decoder(Notice)
_RESTARTING = Failure(503, "A worker's rank ended while it had this request. Send it again.", "worker_lost")
_DISPLACED = Failure(503, "The worker needed its ranks for another request. Send this one again.", "displaced")


class _StoppedError(Exception):
    """The ranks were told to stop."""


class DataParallelReplica:
    """Runs jobs on one set of ranks, and restarts the ranks when one of them dies or they fall silent.

    All commands go to the leading rank, and all events come from it.
    """

    def __init__(self, index: int, settings: WorkerSettings, processes: RankProcesses, followers: FollowerPods) -> None:
        self.index = index
        self.restarts = 0
        self.jobs: dict[int, Job] = {}
        self.up = asyncio.Event()
        self.gate = IsolationGate()
        self.accelerators: list[Accelerator] = []
        """The GPUs as the ranks last reported them. This outlasts a restart, so the pod's devices stay the same."""
        self._settings = settings
        self._processes = processes
        self._followers = followers
        self._should_stop = asyncio.Event()
        self._job_ids = itertools.count()
        self._reset()

    def _reset(self) -> None:
        """Sets all that belongs to one life of the ranks to how it is before they start."""
        self.up.clear()
        self.loaded: dict[str, Loaded] = {}
        self.pools: dict[str, PoolSize] = {}
        self.adapters: dict[str, LoadedAdapters] = {}
        self.host_copies: set[str] = set()
        """The models that these ranks have parked, and still have the copy of."""
        self.runner_stats: dict[str, dict[str, RunnerStats]] = {}
        """The latest stats, by model and part."""
        self.affinity = AffinityIndex()
        self._ranks: list[Rank] = []
        self._silent_seconds = 0.0
        self._awaiting_pong = False

    @property
    def started(self) -> bool:
        return self.up.is_set()

    def rank(self, number: int) -> Rank | None:
        return self._ranks[number] if 0 <= number < len(self._ranks) else None

    def stop(self) -> None:
        """Ends the present ranks, which is no failure. New ones start once every pod of the group can take its own."""
        self._should_stop.set()

    def adapters_of(self, model: str) -> LoadedAdapters:
        if model not in self.adapters:
            send = self._sender()
            self.adapters[model] = LoadedAdapters(lambda fingerprint: send(UnloadAdapter(model, fingerprint)))
        return self.adapters[model]

    def graph_bytes(self, model: str) -> int:
        """The memory that the model's CUDA graphs take."""
        return sum(stats.graph_bytes for stats in self.runner_stats.get(model, {}).values())

    def pause_generations(self, job_ids: Collection[int]) -> None:
        """Ends these generations with `Paused`, after the tokens that they have. The gateway sends them again."""
        for job in list(self.jobs.values()):
            if job.stage is Role.DECODE and job.id in job_ids:
                self._send_back(job)

    async def displace_all_but(self, claimant: str) -> None:
        """Sends the work of all other requests back to the gateway.

        It then waits for the step that their work may still be in, so that a crash there is blamed on nobody.
        """
        others = [job for job in self.jobs.values() if job.model and job.claimant != claimant]
        for job in others:
            self._send_back(job)
        if others:
            with contextlib.suppress(ServingError), self.job() as barrier:  # the caller will see that the ranks died
                barrier.send(Barrier(barrier.id))
                await barrier.next(Done)

    def _send_back(self, job: Job) -> None:
        """Ends a job in the ranks now, however long its handler takes, in a way that costs its request no attempt."""
        del self.jobs[job.id]
        job.close()
        job.put(Paused() if job.stage is Role.DECODE else _DISPLACED)

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """Opens a job. Leaving the block frees all that the job holds in the ranks."""
        if not self.started:
            raise _RESTARTING.error()
        job = Job(next(self._job_ids), self._sender())
        self.jobs[job.id] = job
        try:
            yield job
        finally:
            self.jobs.pop(job.id, None)
            job.close()

    def _sender(self) -> Callable[[Command], None]:
        """A function that sends to the present ranks only, so that those that replace them hear of no older job."""
        writer = self._ranks[0].writer

        def send(command: Command) -> None:
            if not writer.is_closing():
                writer.write(frame(command))

        return send

    async def run(self, on_start: Callable[[], None], relieve: Relieve) -> NoReturn:
        """Starts the ranks, and restarts them when one fails. Raises, to end the pod, once that stops helping."""
        failures = 0
        while True:
            await self._followers.until_assembled()
            launched_at = time.monotonic()
            self._should_stop.clear()
            async with contextlib.AsyncExitStack() as running:
                try:
                    ranks = launch(self._settings, self.index, self._processes, self._followers)
                    self._ranks = await running.enter_async_context(ranks)
                    await self._watch(on_start, relieve)
                except _StoppedError:
                    failures = 1
                except CrashedError as error:
                    was_steady = self.started and time.monotonic() - launched_at > STEADY_SECONDS
                    failures = 1 if was_steady else failures + 1
                    # A request may be the cause, and is sent again. That must not end the pod's other replicas.
                    had_requests = any(job.model for job in self.jobs.values())
                    if failures >= MOST_FAILURES and not had_requests:
                        raise CrashedError(f"{error} The group has failed {failures} times in a row.") from None
                    log.error("%s Restarting the group.", error)
                finally:
                    self._fail_jobs()
                    self._reset()
            self.restarts += 1
            await asyncio.sleep(restart_delay(failures))

    def _fail_jobs(self) -> None:
        """Tells each job that its ranks have died, and an isolated one that it is the cause."""
        # A load or a profile, which has no claimant, is not displaced for a trial, and could be the cause as well.
        claimants = {job.claimant for job in self.jobs.values()}
        for job in self.jobs.values():
            if job.stage is None:
                job.put(_RESTARTING)
            elif job.isolated and len(claimants) == 1:
                log.error('A request for model "%s" crashed the ranks while it was alone in %s.', job.model, job.stage)
                job.put(Failure.of(crashed_worker(job.stage)))
            else:
                job.put(Failure(503, _RESTARTING.message, "rank_lost", job.stage))
        self.jobs = {}

    async def _watch(self, on_start: Callable[[], None], relieve: Relieve) -> None:
        """Serves the running ranks until one of the watchers finds that they have failed, and raises its error."""
        out_of_memory: asyncio.Queue[OutOfMemory] = asyncio.Queue()
        watchers = [
            self._watch_for_stall(),
            self._watch_for_stop(),
            self._listen(on_start, out_of_memory),
            self._answer_out_of_memory(out_of_memory, relieve),
            *(self._watch_for_refusal(follower) for follower in self._ranks[1:]),
            *(self._watch_for_exit(rank) for rank in range(len(self._ranks))),
        ]
        tasks = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _watch_for_refusal(self, follower: Rank) -> None:
        """That it cannot run is all that a follower ever says. Its GPU may lack what the leader's has."""
        with _reading(follower):
            raise RefusedError(msgspec.msgpack.decode(await read_frame(follower.reader), type=Refused).reason)

    async def _watch_for_exit(self, rank: int) -> NoReturn:
        cause = await self._ranks[rank].end()
        raise CrashedError(f"Rank {rank} of {self._settings.role} group {self.index} {cause}.")

    async def _watch_for_stop(self) -> NoReturn:
        await self._should_stop.wait()
        raise _StoppedError

    async def _watch_for_stall(self) -> NoReturn:
        """Pings the ranks, and raises when they have been silent for too long.

        Silence is counted in turns of this loop and not by the clock, so that a pause of this process is not blamed on
        the ranks.
        """
        send = self._sender()
        interval = min(PING_SECONDS, self._settings.stall_seconds / 4)
        while True:
            if not self._awaiting_pong:
                send(Ping())
                self._awaiting_pong = True
            self._silent_seconds += interval
            await asyncio.sleep(interval)
            limit = self._longest_silence()
            if self._silent_seconds > limit:
                complaint = "has not answered for" if self.started else "has not started within"
                raise CrashedError(f"{self._settings.role} group {self.index} {complaint} {limit:g} seconds.")

    def _longest_silence(self) -> float:
        if not self.started:
            return START_SECONDS
        return self._settings.stall_seconds + sum(job.extra_stall_seconds for job in self.jobs.values())

    async def _answer_out_of_memory(self, notices: asyncio.Queue[OutOfMemory], relieve: Relieve) -> NoReturn:
        """Frees memory for each step that has run out of it, and has the step tried again.

        This is a task of its own because freeing waits for events that `_listen` has to deliver.
        """
        send = self._sender()
        while True:
            notice = await notices.get()
            log.warning(
                'The %s of model "%s" ran out of memory. Trying to %s.', notice.part, notice.model, notice.remedy
            )
            await relieve(notice.remedy)
            send(Retry(notice.model, notice.part))

    async def _listen(self, on_start: Callable[[], None], out_of_memory: asyncio.Queue[OutOfMemory]) -> None:
        """Reads all that the leading rank sends, and hands each event to its job."""
        reader = self._ranks[0].reader
        with _reading(self._ranks[0]):
            while True:
                notice = _decoder.decode(await read_frame(reader))
                if isinstance(notice, Refused):
                    raise RefusedError(notice.reason)
                if isinstance(notice, Pong):
                    self._note_pong(notice, on_start)
                    continue
                if isinstance(notice, OutOfMemory):
                    out_of_memory.put_nowait(notice)
                    continue
                if notice.runner_stats is not None:
                    self.runner_stats = notice.runner_stats
                    self._silent_seconds = 0  # stats come from the inference thread, which is therefore not stuck
                for job_id, event in notice.events:
                    job = self.jobs.get(job_id)
                    if job:
                        job.put(event)

    def _note_pong(self, pong: Pong, on_start: Callable[[], None]) -> None:
        self.accelerators = pong.accelerators
        self._silent_seconds = 0
        self._awaiting_pong = False
        if not self.started:
            self.up.set()
            on_start()


@contextlib.contextmanager
def _reading(rank: Rank) -> Iterator[None]:
    """Takes the end of a rank's stream quietly, since `_watch_for_exit` will say why it came."""
    try:
        yield
    except (asyncio.IncompleteReadError, OSError):
        rank.writer.transport.abort()


def restart_delay(failures: int) -> float:
    """The seconds before a restart: 0, 1, 3 and then 7. The backoff is shifted so that the first is immediate."""
    return RESTART_BACKOFF.after(failures) - RESTART_BACKOFF.first_seconds
