"""`torch.profiler`, on every rank of the pod at once."""

import asyncio
import contextlib
import socket

from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Profile, Traces
from quartet_server.wire.rank_messages import Done, StartProfile, StopProfile
from quartet_server.worker.handlers import Send
from quartet_server.worker.ranks.group import DataParallelReplica

EXPORT_SECONDS = 300


class Profiler:
    def __init__(self, groups: list[DataParallelReplica]) -> None:
        self._groups = groups
        self._busy = asyncio.Lock()

    async def profile(self, request: Profile, send: Send) -> None:
        if self._busy.locked():
            raise ServingError(409, f"{socket.gethostname()} is being profiled already.", code="profile_running")
        async with self._busy, contextlib.AsyncExitStack() as stack:
            jobs = {group.index: stack.enter_context(group.job()) for group in self._groups if group.started}
            for job in jobs.values():
                job.patience = EXPORT_SECONDS
                job.send(StartProfile(job.id))
            for job in jobs.values():
                await job.next(Done)
            await asyncio.sleep(request.seconds)
            for job in jobs.values():
                job.send(StopProfile(job.id))
            traces = {index: (await job.next(Traces)).files for index, job in jobs.items()}
        await send(
            Traces({f"group{index}-{name}": it for index, files in traces.items() for name, it in files.items()})
        )
