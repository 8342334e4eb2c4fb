"""The events that are on their way to a client."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import msgspec

from quartet_server.gateway.realtime.history import new_id
from quartet_server.wire.errors import ServingError

MOST_WAITING_BYTES = 256 << 10


def error_object(error: ServingError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "rate_limit_error" if error.status == 429 else None
    return {"type": kind or "invalid_request_error", "code": error.code, "message": error.message, "param": error.param}


class Outbox:
    """Adding an event never waits, so a change of the session and its events happen as one.

    Whatever makes events waits for `room` between two changes. So a client that does not read is given no more work.
    """

    def __init__(self) -> None:
        self._waiting: deque[str] = deque()
        self._waiting_bytes = 0
        self._changed = asyncio.Event()

    def emit(self, kind: str, /, **fields: object) -> None:
        self.put(msgspec.json.encode({"type": kind, "event_id": new_id("event"), **fields}).decode())

    def put(self, text: str) -> None:
        self._waiting.append(text)
        self._waiting_bytes += len(text)
        self._announce()

    async def room(self, most_bytes: int = MOST_WAITING_BYTES) -> None:
        while self._waiting_bytes > most_bytes:
            await self._changed.wait()

    async def send_all(self, send: Callable[[str], Awaitable[None]]) -> NoReturn:
        while True:
            while not self._waiting:
                await self._changed.wait()
            await send(self._waiting[0])
            self._waiting_bytes -= len(self._waiting.popleft())
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
