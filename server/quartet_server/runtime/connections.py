"""The HTTP server of a gateway or a worker: uvicorn, with bounds on what a connection makes it wait for or hold.

uvicorn times only the idle gap between two requests, and reads headers of any size.
"""

import contextlib
import json
import os
import resource
import socket
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quartet_server.runtime.websocket_connections import MAX_MESSAGE_BYTES, PING_SECONDS, WebSocketConnection

KEEP_ALIVE_SECONDS = 620  # Google's load balancer keeps an idle connection for 600, and must be the one to close it
HEADER_SECONDS = 30
"""A request's headers must be whole this long after its first byte, or after its connection was opened."""
STALL_SECONDS = 60
"""A connection ends when its peer has taken none of a response, or sent none of a body, for this long."""
STOPPING_STALL_SECONDS = 10
CHECK_SECONDS = 5

DETACH = "quartet.detach"
"""The key, in a request's state, of a function that takes the connection from the server and returns its socket."""

MAX_HEADER_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED_REQUESTS = 32
MAX_IDLE_BYTES = 64 << 20
"""What the connections that have no request may hold together. Past it, the one that has waited longest is closed."""
_CONNECTION_BYTES = 8 << 10
_HEADER_ENTRY_BYTES = 160
_KERNEL_UNSENT_BYTES = 128 << 10
"""Left to itself, the kernel takes megabytes of a response at a time, and a slow reader would seem to have stalled."""


def share_of_open_files() -> int:
    """The most connections that one kind of stalled client may hold, so that others can always be accepted."""
    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return most_files // 4


class HttpServer(uvicorn.Server):
    """Serves an application. Signals are left to the caller."""

    def __init__(self, app: ASGIApp, stall_seconds: float = STALL_SECONDS) -> None:
        shared = {"idle": _IdleConnections(), "stall_seconds": stall_seconds}
        config = uvicorn.Config(
            app,
            http=type("Connection", (_Connection,), shared),  # uvicorn takes a class, and passes it nothing of ours
            ws=type("Connection", (WebSocketConnection,), {"unfinished": {}, "stall_seconds": stall_seconds}),
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=PING_SECONDS,
            ws_ping_timeout=None,  # an answer is not read while a client that floods is being held back
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            with contextlib.suppress(OSError):  # gVisor has no such option
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
        await super().startup(sockets)

    def retire(self) -> None:
        """Begins to stop. Each response closes its connection, so that its client's next request finds another pod."""
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)


class _IdleConnections:
    """The connections that wait for a request or for the rest of its headers, oldest first, with what each holds."""

    def __init__(self) -> None:
        self._sizes: dict[_Connection, int] = {}
        self._total = 0
        self._most = share_of_open_files()

    def count(self, connection: "_Connection", size: int) -> None:
        self._total += size - self._sizes.get(connection, 0)
        self._sizes[connection] = size
        while self._total > MAX_IDLE_BYTES or len(self._sizes) > self._most:
            oldest = next(iter(self._sizes))
            self.remove(oldest)
            oldest.transport.close()

    def remove(self, connection: "_Connection") -> None:
        self._total -= self._sizes.pop(connection, 0)


class _Connection(HttpToolsProtocol):
    """One connection. A timer looks at it every `CHECK_SECONDS`, so that sending a token costs nothing more."""

    idle: _IdleConnections
    stall_seconds: float

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        now = self.loop.time()
        self._headers_since: float | None = now
        """When the wait for a request's headers began, if it is on."""
        self._header_bytes = 0
        """The bytes that have come since the last whole headers or piece of a body. Trailers count here too."""
        self._in_body = False
        self._heard_at = now
        self._taken_at = now
        self._unsent_bytes = 0
        self._too_large = False
        self._refused_at: float | None = None
        """When an error was sent. What comes after that is dropped, since closing on it would reset the connection."""
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        self.idle.count(self, _CONNECTION_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep this object until it fired
        self.idle.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused_at is not None:
            return
        self._heard_at = self.loop.time()
        if self._headers_since is None and not self._in_body:
            self._headers_since = self._heard_at
        self._header_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing() or self._refused_at is not None:
            return
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif self._headers_since is not None and not self._is_answering:
            entries_bytes = _HEADER_ENTRY_BYTES * len(self.headers or ())
            self.idle.count(self, _CONNECTION_BYTES + self._header_bytes + entries_bytes)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._headers_since = self._headers_since or self._heard_at
        self.scope["state"][DETACH] = self._detach

    def _detach(self) -> socket.socket:
        """To the application, the caller has then left. Closing one descriptor does not end the connection."""
        detached = socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno()))
        self.transport.abort()
        with contextlib.suppress(OSError):
            detached.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)  # the system's default
        return detached

    def handle_websocket_upgrade(self) -> None:
        """The connection has another protocol from here on, with bounds of its own."""
        self._timer.cancel()
        self._headers_since = None
        self.idle.remove(self)
        super().handle_websocket_upgrade()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._stop_parsing_if(len(self.headers) >= MAX_HEADERS)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        self._stop_parsing_if(size > MAX_HEADER_BYTES or len(self.pipeline) >= MAX_PIPELINED_REQUESTS)
        self._headers_since = None
        self._header_bytes = 0
        self._in_body = True
        self.idle.remove(self)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        if not self._is_answering:  # it was answered early, and its body has since stopped uvicorn's keep-alive timer
            self._headers_since = self._heard_at
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering and not self.transport.is_closing():
            self.idle.count(self, _CONNECTION_BYTES)

    def resume_writing(self) -> None:
        self._taken_at = self.loop.time()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this for whatever stops the parser."""
        if self._too_large:
            self._refuse_headers()
        else:
            super().send_400_response(msg)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _stop_parsing_if(self, too_large: bool) -> None:
        if too_large:
            self._too_large = True
            raise OverflowError

    def _check(self) -> None:
        now = self.loop.time()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes < self._unsent_bytes or not self._unsent_bytes:
            self._taken_at = now
        self._unsent_bytes = unsent_bytes
        if not self._in_body or self.flow.read_paused:  # nothing is awaited, or the delay is ours
            self._heard_at = now
        if self._headers_since is not None and self._is_answering:  # a client may send ahead while it waits for us
            self._headers_since = now

        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        stall_seconds = STOPPING_STALL_SECONDS if self.server_state.lame_duck else self.stall_seconds
        if now - min(self._taken_at, self._heard_at) >= stall_seconds:
            self.transport.abort()
        elif self._refused_at is not None:
            if now - self._refused_at >= CHECK_SECONDS:
                self.transport.abort()
        elif self._headers_since is not None and now - self._headers_since >= HEADER_SECONDS:
            self._refuse(408, "request_timeout", f"The headers did not come within {HEADER_SECONDS} seconds.")

    def _refuse_headers(self) -> None:
        self._refuse(431, None, f"The headers are past the limit of {MAX_HEADERS}, or of {MAX_HEADER_BYTES >> 10} KiB.")

    def _refuse(self, status: int, code: str | None, message: str) -> None:
        """Ends the connection, with an error if a request has begun and no response is under way."""
        if self._is_answering:
            self.transport.abort()
            return
        if self.headers is None or self.transport.is_closing():
            self.transport.close()
            return
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        body = json.dumps({"error": error})
        lines = [
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            "connection: close",
        ]
        self.transport.write("\r\n".join([*lines, "", body]).encode())
        self.transport.write_eof()
        self._refused_at = self.loop.time()
        self.idle.count(self, _CONNECTION_BYTES + self._header_bytes)
