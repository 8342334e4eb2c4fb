"""The bytes that this pod has offered to other pods' ranks. They never pass through the event loop."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from quartet_server.runtime.connections import DETACH
from quartet_server.wire.fetch import STALL_SECONDS, Connection, Fetch
from quartet_server.wire.messages import Embedding, KvOffer
from quartet_server.worker.ranks.group import DataParallelReplica

LEAST_OFFERED_BYTES = 256 << 10
"""A smaller embedding is sent in the reply to its `Pull`, which is quicker than a second connection."""
EMBEDDING_THREADS = 16


class Offers:
    """Answers each `Fetch`. An embedding's ticket is its key, by which `find_embedding` looks it up."""

    def __init__(self, find_embedding: Callable[[str], Embedding | None]) -> None:
        self._find_embedding = find_embedding
        self._replica_by_ticket: dict[str, DataParallelReplica] = {}
        self._threads = ThreadPoolExecutor(EMBEDDING_THREADS, thread_name_prefix="embedding")

    @contextlib.contextmanager
    def offering(self, offer: KvOffer, replica: DataParallelReplica) -> Iterator[None]:
        """Has the fetches of a prompt's KV go to this replica's ranks."""
        self._replica_by_ticket[offer.ticket] = replica
        try:
            yield
        finally:
            del self._replica_by_ticket[offer.ticket]

    async def answer(self, request: Request) -> Response:
        if not 0 < int(request.headers.get("content-length", 0)) <= Fetch.MOST_BYTES:
            return Response(f"A fetch states its length, which is at most {Fetch.MOST_BYTES} bytes.", 413)
        try:
            fetch = msgspec.msgpack.decode(await request.body(), type=Fetch)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ClientDisconnect):
            return Response("The body is not a fetch.", 400)
        detach = request.scope["state"][DETACH]
        replica = self._replica_by_ticket.get(fetch.ticket)
        if replica:
            with detach() as connection:
                replica.pass_connection(fetch, connection)
            return _Detached()
        embedding = self._find_embedding(fetch.ticket)
        if embedding:
            self._threads.submit(_send, detach(), embedding.tensors)
            return _Detached()
        return Response("Nothing is on offer under this ticket.", 404)


class _Detached(Response):
    """Sends nothing, and only waits for the server to notice that the connection is no longer its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass


def _send(connected: socket.socket, data: bytes) -> None:
    with connected, contextlib.suppress(OSError):  # the caller will see that its bytes are cut short
        connection = Connection(connected, STALL_SECONDS)
        connection.send_reply_head({"content-length": len(data)})
        connection.send(data)
