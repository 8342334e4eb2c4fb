"""A session's WebSocket: reading it at a bounded pace, writing to it, and closing it with a reason."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from starlette.websockets import WebSocket, WebSocketDisconnect

from quartet_server.gateway.http.auth import present_policy_of
from quartet_server.gateway.realtime.outbox import Outbox, error_object
from quartet_server.gateway.realtime.work import SessionContext
from quartet_server.wire.errors import ServingError

BYTES_PER_SECOND = 512 << 10
"""The pace at which a client is read, which is eight times that of speech. It may be ahead by `BURST_SECONDS`."""
BURST_SECONDS = 40
EVENT_BYTES = 1 << 10
"""What an event counts as, besides its length."""
TURN_SECONDS = 60
"""A gateway that is stopping waits at most this long for a turn to finish."""
FLUSH_SECONDS = 10
CHECK_SECONDS = 0.25

_NORMAL = 1000
_POLICY_VIOLATION = 1008
_SERVER_ERROR = 1011
_SERVICE_RESTART = 1012

_log = logging.getLogger(__name__)


class Closing(NamedTuple):
    """Why the gateway ends a session."""

    close_code: int
    reason: str
    """At most 123 bytes."""
    error_code: str | None
    """With None, no `error` event comes first."""
    status: int = 200
    """For the metrics and the log."""


class Party(Protocol):
    """What is on the gateway's side of a connection: a session, or the way to one in another resource."""

    active_at: float

    @property
    def is_busy(self) -> bool: ...

    @property
    def is_mid_turn(self) -> bool: ...

    async def take(self, message: str | bytes) -> None:
        """Acts on one of the client's messages."""

    def close(self) -> None:
        """Ends what is under way, and tells the client so."""


async def converse(
    websocket: WebSocket,
    party: Party,
    outbox: Outbox,
    context: SessionContext,
    stopping: asyncio.Event,
    *others: Callable[[], Awaitable[Closing]],
) -> int:
    """Runs until the client leaves, a limit is reached, or one of the `others` returns. Returns a status."""
    writing = asyncio.ensure_future(_write(websocket, outbox))
    waits = [_read(websocket, party, outbox), _watch(websocket, party, context, stopping), *(wait() for wait in others)]
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        (first, *_), _ = await asyncio.wait([writing, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        party.close()
        closing = _closing_of(first)
        if closing is None:
            return 200
        if closing.error_code:
            error = ServingError(max(closing.status, 400), closing.reason, code=closing.error_code)
            outbox.emit("error", error=error_object(error))
        with contextlib.suppress(TimeoutError, WebSocketDisconnect, RuntimeError):  # the client may leave meanwhile
            async with asyncio.timeout(FLUSH_SECONDS):
                await outbox.room(most_bytes=0)
                await websocket.close(closing.close_code, closing.reason)
        return closing.status
    finally:
        remaining = [writing, *tasks, *context.tasks]
        for task in remaining:
            task.cancel()
        await asyncio.gather(*remaining, return_exceptions=True)


def _closing_of(task: asyncio.Future[Closing | None]) -> Closing | None:
    if task.exception():
        _log.error("A Realtime session failed", exc_info=task.exception())
        return Closing(_SERVER_ERROR, "The gateway failed. Its log has the cause.", "server_error", 500)
    return task.result()


async def _write(websocket: WebSocket, outbox: Outbox) -> Closing | None:
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # uvicorn raises the latter once it has sent a close
        await outbox.send_all(websocket.send_text)
    return None


async def _read(websocket: WebSocket, party: Party, outbox: Outbox) -> Closing | None:
    """A client that sends too fast, or does not read, is not read either, and TCP then holds it back."""
    paid_until = 0.0
    while True:
        await outbox.room()
        received = await websocket.receive()
        if received["type"] == "websocket.disconnect":
            return None
        message = received.get("text") or received.get("bytes") or ""
        del received
        now = time.monotonic()
        paid_until = max(paid_until, now) + (EVENT_BYTES + len(message)) / BYTES_PER_SECOND
        await party.take(message)
        del message
        await asyncio.sleep(paid_until - now - BURST_SECONDS)  # even with no wait, this lets other tasks run


async def _watch(websocket: WebSocket, party: Party, context: SessionContext, stopping: asyncio.Event) -> Closing:
    limits = context.services.limiter.limits
    began_at = time.monotonic()
    stopping_since = None
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        now = time.monotonic()
        policy = present_policy_of(websocket)
        if policy is None or not policy.may_use(context.alias or context.model):
            return Closing(_POLICY_VIOLATION, "The API key may no longer use this model.", "invalid_api_key", 401)
        context.policy = policy
        if now - began_at >= limits.session_seconds:
            reason = f"The session has reached its limit of {limits.session_seconds} seconds."
            return Closing(_NORMAL, reason, "session_expired")
        if not party.is_busy and now - party.active_at >= limits.session_idle_seconds:
            return Closing(
                _NORMAL, f"The session was idle for {limits.session_idle_seconds} seconds.", "session_expired"
            )
        if stopping.is_set():
            stopping_since = stopping_since or now
            if not party.is_mid_turn or now - stopping_since >= TURN_SECONDS:
                return Closing(_SERVICE_RESTART, "The gateway is stopping. Connect again.", None)
