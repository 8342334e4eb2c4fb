"""The gateway's memory budget, and each request's account with it. docs/limits.md states the rules."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

from quartet_server.contract.eviction import size_text
from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.settings import MEMORY_LIMIT_VARIABLE
from quartet_server.runtime.resources import memory_budget
from quartet_server.wire.errors import ServingError, overloaded

DEFAULT_MEMORY_BYTES = 1 << 30
"""What a gateway with no memory limit keeps within."""
WAITING_BYTES = 1 << 19
"""What the connection of a request that waits for memory may have buffered."""


def request_capacity(largest_request: int, environment: Mapping[str, str] = os.environ) -> int:
    """The bytes that requests may hold together: half of the gateway's memory.

    The other half is for the process, its tokenizers and its connections. A gateway that has no limit makes room for
    two of the largest requests that its settings allow.
    """
    available = memory_budget(environment=environment)
    if environment.get(MEMORY_LIMIT_VARIABLE):
        return available // 2
    return min(available // 2, max(DEFAULT_MEMORY_BYTES // 2, 2 * largest_request))


def fits(capacity: int, held_by_others: int, size: int) -> bool:
    """Tells whether a request may hold `size` bytes in all.

    It must leave four times as much free, or else a quarter of the capacity. So however many requests of one size
    there are, smaller ones find room.
    """
    return held_by_others + size + min(4 * size, capacity // 4) <= capacity


class MemoryBudget:
    """The bytes that the open requests of one gateway hold. It is used only on the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.waiting = 0
        """How many requests wait for room."""
        self.freed = asyncio.Event()

    @contextmanager
    def account(self) -> Iterator["MemoryAccount"]:
        """Opens a request's account. All that it holds is released when the block is left."""
        account = MemoryAccount(self)
        try:
            yield account
        finally:
            account.close()


class MemoryAccount:
    """What one request holds. Memory is charged before it is taken."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.held = 0

    @property
    def most(self) -> int:
        """The most that one request can hold, in a gateway that has no other."""
        return self._budget.capacity - self._budget.capacity // 4

    def charge(self, size: int, what: str, param: str | None = None) -> None:
        """Counts `size` more bytes. Raises a 400 if they could never fit, and a 429 if they do not fit now.

        `what` names them at the start of a sentence, such as "The log-probabilities".
        """
        if not self.has_room(size):
            self.check(size, what, param)
            raise self._overloaded()
        self.held += size
        self._budget.used += size

    def check(self, size: int, what: str, param: str | None = None, status: int = 400) -> None:
        """Raises if `size` more bytes could never fit, whatever other requests hold."""
        if self.held + size > self.most:
            message = (
                f"{what} would bring this request to {size_text(self.held + size)} of the gateway's memory, and the "
                f"limit is {size_text(self.most)}. Ask for less, or raise gateway.resources.limits.memory."
            )
            raise ServingError(status, message, code="request_too_large", param=param)

    def release(self, size: int) -> None:
        size = min(size, self.held)
        self.held -= size
        self._budget.used -= size
        if self._budget.waiting:
            self._budget.freed.set()
            self._budget.freed.clear()

    def close(self) -> None:
        """Releases everything. What a task that outlives its request charges later is kept out of the budget."""
        self.release(self.held)
        self._budget = MemoryBudget(self._budget.capacity)

    @contextmanager
    def holding(self, size: int, what: str, param: str | None = None) -> Iterator[None]:
        """Charges `size` bytes for as long as the block lasts."""
        self.charge(size, what, param)
        try:
            yield
        finally:
            self.release(size)

    @asynccontextmanager
    async def borrowing(self, size: int, what: str, param: str | None = None) -> AsyncIterator[None]:
        """Like `holding`, but waits for room. It is for work that soon gives the memory back."""
        self.check(size, what, param)
        await self.wait_for_room(size)
        with self.holding(size, what, param):
            yield

    async def wait_for_room(self, size: int) -> None:
        """Waits until `size` more bytes would fit, and takes none. Raises a 429 if too many wait, or for too long.

        A request that grows in steps waits before each for all that it still needs. The last one to have grown can then
        always finish, so requests never wait for each other in a circle, and one that stalls holds only what it has.
        """
        budget = self._budget
        if self.has_room(size):
            return
        if budget.waiting * WAITING_BYTES > budget.capacity // 4:
            raise self._overloaded()
        budget.waiting += 1
        try:
            async with asyncio.timeout(MAX_QUEUE_SECONDS):
                while not self.has_room(size):
                    await budget.freed.wait()
        except TimeoutError:
            raise self._overloaded() from None
        finally:
            budget.waiting -= 1

    def has_room(self, size: int) -> bool:
        """Tells whether `size` more bytes would fit now."""
        return fits(self._budget.capacity, self._budget.used - self.held, self.held + size)

    def _overloaded(self) -> ServingError:
        message = f"Other requests fill the {size_text(self._budget.capacity)} that the gateway has for them."
        return overloaded(message)
