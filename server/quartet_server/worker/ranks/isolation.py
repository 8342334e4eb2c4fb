"""Finding the request that crashes a replica's ranks.

When ranks die, any request in them may be the cause, so the gateway sends each one again to be *isolated*: it has a
replica to itself for a short trial. If the ranks die during that trial, the cause is known, and that request fails. The
others have then lost only time.

Trials take turns with each other and with ordinary requests, in their order of arrival.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import Barrier, Done
from quartet_server.worker.ranks.group import DataParallelReplica

TRIAL_REPLIES = 4
"""A stream's trial ends after this many replies. It resumes where it was lost, so a crash would come again by then."""


class IsolationGate:
    """Keeps all other requests out of one replica while a request is isolated in it."""

    def __init__(self, replica: DataParallelReplica) -> None:
        self._replica = replica
        self._turn = asyncio.Lock()

    @property
    def closed(self) -> bool:
        return self._turn.locked()

    async def wait_until_open(self) -> None:
        """Returns once the trials that were asked for earlier are over, which is nearly always at once."""
        async with self._turn:
            pass

    @contextlib.asynccontextmanager
    async def isolating(self, claimant: str) -> AsyncIterator[None]:
        """Sends the other claimants' work back to its callers, and lets no new work in until the block is left."""
        async with self._turn:
            if self._replica.displace_all_but(claimant):
                await self._finish_running_step()
            yield

    async def _finish_running_step(self) -> None:
        """Waits for the step that the displaced work may still be in, so that a crash there is blamed on nobody."""
        with contextlib.suppress(ServingError), self._replica.job() as job:  # the caller will see that the ranks died
            job.send(Barrier(job.id))
            await job.next(Done)
