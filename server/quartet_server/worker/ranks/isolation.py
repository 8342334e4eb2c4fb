"""Finding the request that crashes a replica's ranks.

When ranks die, any request in them may be the cause, so the gateway sends each one again to be *isolated*: it has a
replica to itself for a short trial. If the ranks die during that trial, the cause is known, and that request fails. The
others have then lost only time.

Trials take turns with each other, with ordinary requests and with loads, in their order of arrival. A load could be the
cause of a crash too, and ranks that have just restarted are nearly always loading.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from quartet_server.wire.rank_messages import MOST_HELD_TOKENS

TRIAL_TOKENS = MOST_HELD_TOKENS + 4
"""A stream's trial ends after this many tokens. It resumes where it was lost, so a crash would come again by then."""
LOAD_WAIT_SECONDS = 30
"""A load that has run for this long holds up no more trials. A crash beside it is blamed on nobody."""


class IsolationGate:
    """Keeps all other work out of one replica while a request is isolated in it."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._deadline_by_load: dict[asyncio.Event, float] = {}
        """For each load that is under way, an event that is set at its end, and until when trials wait for that."""

    @property
    def closed(self) -> bool:
        return self._turn.locked()

    async def wait_until_open(self) -> None:
        """Returns once the trials that were asked for earlier are over, which is nearly always at once."""
        async with self._turn:
            pass

    @contextlib.asynccontextmanager
    async def loading(self) -> AsyncIterator[None]:
        """Waits for the earlier trials, and makes later ones wait for the block, in which the ranks read files."""
        await self.wait_until_open()
        ended = asyncio.Event()
        self._deadline_by_load[ended] = asyncio.get_running_loop().time() + LOAD_WAIT_SECONDS
        try:
            yield
        finally:
            del self._deadline_by_load[ended]
            ended.set()

    @contextlib.asynccontextmanager
    async def trial(self) -> AsyncIterator[None]:
        """Waits for the earlier trials and loads, and lets no new work in until the block is left."""
        async with self._turn:
            for ended, deadline in list(self._deadline_by_load.items()):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await ended.wait()
            yield
