"""A WebSocket connection: uvicorn's, with bounds on what a client can make it hold before the application sees it."""

from typing import Any, ClassVar

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

MAX_MESSAGE_BYTES = 16 << 20
MAX_UNFINISHED_BYTES = 64 << 20
"""What the unfinished messages of all connections may hold together. Past it, the largest loses its connection."""
MAX_UNSENT_BYTES = MAX_MESSAGE_BYTES + (1 << 20)
"""The application waits for a slow client long before this, but the answers to its pings do not."""
PING_SECONDS = 20
CHECK_SECONDS = 5

_FEW_BYTES = 32 << 10
_FRAME_BYTES = 64  # what a message's frame takes in a list, even if it is empty


class WebSocketConnection(WebSocketsSansIOProtocol):
    """It ends when its client has taken nothing of what was sent for `stall_seconds`."""

    stall_seconds: ClassVar[float]
    unfinished: ClassVar[dict["WebSocketConnection", int]]
    """The bytes that have come of each connection's next message, if they are many."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._received = 0
        self._unsent_bytes = 0
        self._taken_at = self.loop.time()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.unfinished.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._received = self._received + len(data) if self.frames else len(self.conn.reader.buffer)
        if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.transport.abort()
        size = self._received + _FRAME_BYTES * len(self.frames)
        if size < _FEW_BYTES:
            self.unfinished.pop(self, None)
            return
        self.unfinished[self] = size
        if sum(self.unfinished.values()) > MAX_UNFINISHED_BYTES:
            largest = max(self.unfinished, key=self.unfinished.__getitem__)
            del self.unfinished[largest]
            largest.transport.abort()

    def resume_writing(self) -> None:
        self._taken_at = self.loop.time()
        super().resume_writing()

    def _check(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes < self._unsent_bytes or not self._unsent_bytes:
            self._taken_at = self.loop.time()
        self._unsent_bytes = unsent_bytes
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        if self.loop.time() - self._taken_at >= self.stall_seconds:
            self.transport.abort()
