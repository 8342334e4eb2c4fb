"""Making sure that a refusal reaches a client that is still sending its body."""

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quartet_server.gateway.http.uploads import HURRIED_PATIENCE_SECONDS, Uploads, lag_after
from quartet_server.wire.errors import ServingError

LONGEST_SECONDS = 300
TIMED_OUT_SECONDS = 1
"""A client that has been refused for being slow gets only this long."""


class LingeringMiddleware:
    """Reads and drops what is left of a body after an early response, and then closes the connection.

    Closing a socket with unread bytes resets it. Most clients read nothing until they have sent everything, so they
    would see the reset and never the response.
    """

    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app = app
        self._uploads = uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
            await self._app(scope, receive, send)
            return
        request = _RequestWithBody(receive, send)
        await self._app(scope, request.receive, request.send)
        await request.linger(self._uploads)


class _RequestWithBody:
    """Follows one request's messages, to hold its response's end back if the body has not all been read."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._unread = True
        self._early_status: int | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if self._unread and message["type"] == "http.response.start":
            self._early_status = message["status"]
            message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
        elif self._early_status:
            message = {**message, "more_body": True}  # its Content-Length tells the client that it is whole
        return self._send(message)

    async def linger(self, uploads: Uploads) -> None:
        """Ends an early response, once the body has ended. The rest of it counts as an upload, and must keep pace."""
        if not self._early_status:
            return
        clock = asyncio.get_running_loop().time
        began = clock()
        lag = 0.0
        with contextlib.suppress(TimeoutError, ServingError, ClientDisconnect):
            async with asyncio.timeout(TIMED_OUT_SECONDS if self._early_status == 408 else LONGEST_SECONDS):
                while self._unread and not (uploads.stopping and clock() - began > HURRIED_PATIENCE_SECONDS):
                    asked = clock()
                    chunk, _ = await uploads.next_chunk(self.receive, lag, hurried=True)
                    lag = lag_after(lag, clock() - asked, len(chunk), received_bytes=0)
        await self._send({"type": "http.response.body"})
