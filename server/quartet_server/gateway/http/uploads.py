"""How long the gateway waits for a client to send its body."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from quartet_server.wire.errors import ServingError

PATIENCE_SECONDS = 30
"""How far an upload may fall behind the slowest pace. So this is also its longest silence."""
HURRIED_PATIENCE_SECONDS = 5
"""The same, while the gateway is stopping, or other requests wait for memory."""
SLOWEST_BYTES_PER_SECOND = 500
LONGEST_SECONDS = 3600
"""The more that an upload holds, the faster it must go on: at a pace that would have brought it so far in this time."""


def lag_after(lag: float, waited: float, chunk_bytes: int, received_bytes: int) -> float:
    """How many seconds an upload is behind, after one more chunk. Being early earns no right to be late."""
    slowest = max(SLOWEST_BYTES_PER_SECOND, received_bytes / LONGEST_SECONDS)
    return max(0.0, lag + waited - chunk_bytes / slowest)


class Uploads:
    """The uploads that wait for their clients. When there are too many, the one that has been silent longest ends."""

    def __init__(self, most: int) -> None:
        self.stopping = False
        self._most = most
        self._behind_since: dict[asyncio.Timeout, float] = {}
        """Each wait's deadline, in the order in which the waits began, and when its upload was last on time."""

    async def next_chunk(self, receive: Receive, lag: float, hurried: bool) -> tuple[bytes, bool]:
        """Returns more of a body that is `lag` seconds behind, and whether yet more follows. Raises a 408 if late."""
        now = asyncio.get_running_loop().time()
        if len(self._behind_since) >= self._most:
            oldest = next(iter(self._behind_since))
            del self._behind_since[oldest]
            _bring_forward(oldest, now)
        patience = HURRIED_PATIENCE_SECONDS if hurried or self.stopping else PATIENCE_SECONDS
        deadline = asyncio.timeout_at(now - lag + patience)
        try:
            async with deadline:
                self._behind_since[deadline] = now - lag
                message = await receive()
        except TimeoutError:
            raise _too_slow() from None
        finally:
            self._behind_since.pop(deadline, None)
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b""), message.get("more_body", False)

    def hurry(self) -> None:
        """Shortens the waits that have begun."""
        for deadline, behind_since in self._behind_since.items():
            _bring_forward(deadline, behind_since + HURRIED_PATIENCE_SECONDS)

    def stop(self) -> None:
        """Shortens all waits from now on, so that no stalled client keeps the process alive."""
        self.stopping = True
        self.hurry()


def _bring_forward(deadline: asyncio.Timeout, when: float) -> None:
    current = deadline.when()
    if current is not None and when < current and not deadline.expired():
        deadline.reschedule(when)


def _too_slow() -> ServingError:
    message = (
        f"The body came too slowly. It must keep up {SLOWEST_BYTES_PER_SECOND} bytes a second, and may pause for "
        f"{PATIENCE_SECONDS} seconds, or less while the gateway is full or stopping."
    )
    return ServingError(408, message, code="request_timeout")
