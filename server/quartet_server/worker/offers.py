"""The bytes that this pod has offered to other pods' ranks. They never pass through the event loop."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request, Response

from quartet_server.wire.fetch import STALL_SECONDS, Connection, Fetch, MovedError
from quartet_server.wire.messages import Embedding, KvOffer
from quartet_server.worker.detaching import Detached, detach, read_call
from quartet_server.worker.nodes.followers import RemoteRank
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
        fetch = await read_call(request, Fetch, Fetch.MOST_BYTES)
        replica = self._replica_by_ticket.get(fetch.ticket)
        if replica:
            rank = replica.rank(fetch.rank)
            if isinstance(rank, RemoteRank):
                headers = {MovedError.POD_HEADER: rank.pod, MovedError.REPLICA_HEADER: str(replica.index)}
                return Response(status_code=MovedError.STATUS, headers=headers)
            with detach(request) as connection:
                if rank:
                    rank.pass_connection(fetch, connection)
            return Detached()
        embedding = self._find_embedding(fetch.ticket)
        if embedding:
            self._threads.submit(_send, detach(request), embedding.tensors)
            return Detached()
        return Response("Nothing is on offer under this ticket.", 404)


def _send(connected: socket.socket, data: bytes) -> None:
    with connected, contextlib.suppress(OSError):  # the caller will see that its bytes are cut short
        connection = Connection(connected, STALL_SECONDS)
        connection.send_reply_head({"content-length": len(data)})
        connection.send(data)
