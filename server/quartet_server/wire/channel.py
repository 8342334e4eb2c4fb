"""Frames over a blocking socket, between a rank and its worker or another rank."""

import socket
import threading

from quartet_server.wire.frames import HEADER_BYTES


class Channel:
    """One end of a socket. Any thread may send on it, but only one may receive."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._stream = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, framed: bytes | bytearray) -> None:
        with self._sending:
            self._socket.sendall(framed)

    def receive(self) -> bytes:
        """Blocks until the next frame has come, and returns its message's bytes."""
        return self._read(int.from_bytes(self._read(HEADER_BYTES)))

    def _read(self, count: int) -> bytes:
        data = self._stream.read(count)
        if len(data) < count:
            raise ConnectionResetError("The process at the other end has gone.")
        return data
