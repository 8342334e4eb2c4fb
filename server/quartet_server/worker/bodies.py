"""The memory that files and scoring inputs take in a pod, from their arrival until a rank has dealt with them.

A body's cost is known from its length, before it is read. One for which there is no room stays unread, and so in its
gateway, whose own budget counts it. Small and large bodies wait apart, so a photo is never behind a queue of films.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.wire import messages
from quartet_server.wire.errors import overloaded

BYTES_HELD_PER_BYTE: dict[type, int] = {
    messages.Encode: 3,  # the message, the frame that takes it to the rank, and the rank's copy
    messages.Score: 16,  # each id becomes a Python integer, here and in the rank
}
"""The calls that are counted. The others are small, and may wait on further calls, which could then deadlock."""

SMALL_COST = 12 << 20
# The shares of the pod's memory budget for bodies up to that cost, and for the others.
SMALL_SHARE = 0.04
LARGE_SHARE = 0.05


class ByteQueue:
    """Lends out bytes in order of arrival. A borrower that wants more than all of them gets to be the only one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lent = 0
        self._waiters: deque[tuple[int, asyncio.Event]] = deque()

    @asynccontextmanager
    async def borrow(self, size: int) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiters.append((size, granted))
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._lent -= size
            else:
                self._waiters.remove((size, granted))
            self._grant()

    def _grant(self) -> None:
        while self._waiters:
            size, granted = self._waiters[0]
            if self._lent and self._lent + size > self._capacity:
                return
            self._waiters.popleft()
            self._lent += size
            granted.set()


class BodyBudget:
    """The room for bodies in a pod that has this memory budget."""

    def __init__(self, budget: int) -> None:
        self._small = ByteQueue(int(budget * SMALL_SHARE))
        self._large = ByteQueue(int(budget * LARGE_SHARE))

    async def reserve(self, request_type: type, length: int, scope: AsyncExitStack) -> None:
        """Waits until there is room for a body of this length, and keeps that room until `scope` is closed."""
        if request_type not in BYTES_HELD_PER_BYTE:
            return
        cost = length * BYTES_HELD_PER_BYTE[request_type]
        queue = self._small if cost <= SMALL_COST else self._large
        try:
            async with asyncio.timeout(MAX_QUEUE_SECONDS):
                await scope.enter_async_context(queue.borrow(cost))
        except TimeoutError:
            raise overloaded(f"The request waited {MAX_QUEUE_SECONDS} seconds for room in a worker.") from None
