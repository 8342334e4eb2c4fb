"""How a rank fetches the bytes that another pod has offered, so that they cross no process on the way.

The rank posts a `Fetch` to that pod's one port, with the deployment's token. The worker there checks the token, and
gives up the connection: to the rank that has the KV, or to a thread that sends an embedding. So this needs no port of
its own, and is plain HTTP to any proxy. The reply's body is the bytes themselves, whose layout follows from the offer.

A connection has no deadline while it waits for a prompt to be computed. The call that brought the offer is its lease.
"""

import contextlib
import http.client
import io
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import ClassVar, Protocol

import msgspec
from msgspec import Struct

from quartet_server.wire.errors import ServingError

CONNECT_SECONDS = 5
STALL_SECONDS = 30
"""An offer is withdrawn once its caller has taken none of it for this long."""
_MOST_HEAD_BYTES = 8 << 10
_END_OF_HEAD = b"\r\n\r\n"


class Posted(Protocol):
    """A message that is posted to a worker, which then gives up the connection."""

    PATH: ClassVar[str]


class Fetch(Struct, frozen=True):
    """Asks for what a `KvOffer` or an `EmbeddingOffer` names. Only KV has the fields after the ticket."""

    PATH: ClassVar[str] = "/v1/fetch"
    MOST_BYTES: ClassVar[int] = 4 << 10
    ticket: str
    rank: int = 0
    heads: list[tuple[int, int]] = []
    """For each kind of layer, the first of the heads that are wanted from that rank, and the end of them."""
    state: bool = False
    """Whether the recurrent state is wanted too."""
    nixl: bool = False
    """Whether the caller would rather read the bytes through NIXL."""
    replica: int = 0
    """Only a follower pod needs to be told this, which its leader has said in a `MovedError`."""


class MovedError(ConnectionError):
    """The rank runs in another pod of the group, which must be asked itself."""

    POD_HEADER = "x-quartet-pod"
    REPLICA_HEADER = "x-quartet-replica"
    STATUS = 421

    def __init__(self, headers: http.client.HTTPMessage) -> None:
        self.pod = headers[self.POD_HEADER]
        self.replica = int(headers[self.REPLICA_HEADER])
        super().__init__(f"the rank is in pod {self.pod}.")


class CutError(ServingError):
    """The bytes did not all come. Another attempt may succeed."""

    def __init__(self, pod: str, cause: Exception | str) -> None:
        super().__init__(503, f"What pod {pod} computed for this request did not arrive: {cause}", code="worker_lost")


class Connection:
    """One end of a fetch. Each call blocks, and takes the GIL only once, however many packets it waits for."""

    def __init__(self, connected: socket.socket, stall_seconds: int = 0) -> None:
        self.socket = connected
        connected.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", stall_seconds, 0))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data: bytes | bytearray | memoryview) -> None:
        self.socket.sendall(data)

    def receive_into(self, buffer: memoryview) -> None:
        """Fills the buffer, or raises `OSError`."""
        while buffer:
            count = self.socket.recv_into(buffer, flags=socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("the connection was closed.")
            buffer = buffer[count:]

    def receive(self, count: int) -> bytearray:
        data = bytearray(count)
        self.receive_into(memoryview(data))
        return data

    def interrupt(self) -> None:
        """Makes the calls that another thread is blocked in fail, and all later ones."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def send_request(self, pod: str, token: str, call: Posted) -> None:
        body = msgspec.msgpack.encode(call)
        headers = {"host": pod, "authorization": f"Bearer {token}", "content-length": len(body)}
        self.send(_head(f"POST {call.PATH} HTTP/1.1", headers) + body)

    def send_reply_head(self, headers: Mapping[str, object]) -> None:
        self.send(reply_head(headers))

    def receive_reply_head(self) -> http.client.HTTPMessage:
        """Reads up to the body, and no further. Raises `OSError` unless the reply is a 200."""
        head = bytearray()
        while not head.endswith(_END_OF_HEAD):
            if len(head) > _MOST_HEAD_BYTES:
                raise ConnectionError("the reply is not HTTP.")
            waiting = self.socket.recv(_MOST_HEAD_BYTES, socket.MSG_PEEK)
            end = (head + waiting).find(_END_OF_HEAD)
            head += self.receive(max(len(waiting), 1) if end < 0 else end + len(_END_OF_HEAD) - len(head))
        status, _, headers = bytes(head).partition(b"\r\n")
        if status.split()[1:2] == [b"%d" % MovedError.STATUS]:
            raise MovedError(http.client.parse_headers(io.BytesIO(headers)))
        if status.split()[1:2] != [b"200"]:
            raise ConnectionError(f"the reply was {status.decode(errors='replace')}.")
        return http.client.parse_headers(io.BytesIO(headers))


@contextlib.contextmanager
def connect(pod: str, stall_seconds: int = 0) -> Iterator[Connection]:
    """Opens a connection to the worker at this `host:port`."""
    host, _, port = pod.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS) as connected:
        yield Connection(connected, stall_seconds)


def reply_head(headers: Mapping[str, object] = {}) -> bytes:
    return _head("HTTP/1.1 200 OK", {**headers, "connection": "close"})


def _head(first_line: str, headers: Mapping[str, object]) -> bytes:
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers.items())]).encode() + _END_OF_HEAD
