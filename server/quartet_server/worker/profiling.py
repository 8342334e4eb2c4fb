"""Running `torch.profiler` on every rank of the pod at once."""

import asyncio
import contextlib
import socket

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Profile, Traces
from quartet_server.wire.rank_messages import Done, StartProfile, StopProfile
from quartet_server.worker.admission import SendReply
from quartet_server.worker.ranks.group import DataParallelReplica

EXPORT_SECONDS = 300
"""How long a rank may take to write its trace before it counts as stalled."""


class Profiler:
    """Takes one profile of the pod at a time."""

    def __init__(self, replicas: list[DataParallelReplica]) -> None:
        self._replicas = replicas
        self._profiling = asyncio.Lock()

    async def profile(self, request: Profile, send: SendReply) -> None:
        """Profiles the replicas that are up for `request.seconds`, and replies with a trace for each rank."""
        if self._profiling.locked():
            raise ServingError(409, f"{socket.gethostname()} is being profiled already.", code="profile_running")
        files = {}
        async with self._profiling, contextlib.AsyncExitStack() as stack:
            jobs = {replica.index: stack.enter_context(replica.job()) for replica in self._replicas if replica.started}
            for job in jobs.values():
                job.extra_stall_seconds = EXPORT_SECONDS
                job.send(StartProfile(job.id))
            for job in jobs.values():
                await job.next(Done)
            await asyncio.sleep(request.seconds)
            for job in jobs.values():
                job.send(StopProfile(job.id))
            for index, job in jobs.items():
                traces = await job.next(Traces)
                for name, trace in traces.files.items():
                    files[f"group{index}-{name}"] = trace
        await send(Traces(files))
