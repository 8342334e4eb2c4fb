"""A rank's end of all fetches, for all of its models: its offers, its threads, and its choice of transport."""

import logging
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from quartet_server.contract.settings import KvTransport
from quartet_server.engine.connector.blocks import block_bytes
from quartet_server.engine.connector.nixl import NixlAgent, NixlReceiver, NixlSender
from quartet_server.engine.connector.transfers import Incoming, Outgoing
from quartet_server.engine.connector.transports import TcpTransport
from quartet_server.engine.kvcache.transfer import unpack_embedding
from quartet_server.wire.fetch import STALL_SECONDS, Connection, CutError, Fetch, MovedError, connect
from quartet_server.wire.messages import Embedding, EmbeddingOffer

log = logging.getLogger(__name__)

CPU_BLOCK_BYTES = 1 << 20
"""A block this small stays in the core's cache between the socket and the pages."""
GPU_BLOCK_BYTES = 4 << 20
NIXL_BLOCK_BYTES = {"cpu": 2 << 20, "cuda": 16 << 20}
MOST_THREADS = 1 << 14
"""A fetch of KV has a thread to itself. What bounds them is the number of requests that run."""
EMBEDDING_THREADS = 8

_TRANSPORT_HEADER = "x-quartet-transport"


class Endpoint:
    """Raises `NixlUnavailableError` if that transport is asked for and cannot be had."""

    def __init__(self, device: torch.device, token: str = "", transport: KvTransport = "tcp") -> None:
        self._token = token
        self._nixl = NixlAgent(device, NIXL_BLOCK_BYTES[device.type]) if transport == "nixl" else None
        self.block_bytes = GPU_BLOCK_BYTES if device.type == "cuda" else CPU_BLOCK_BYTES
        if self._nixl:
            self.block_bytes = self._nixl.slot_bytes
        self._offers: dict[str, Outgoing] = {}
        self._offers_changed = threading.Condition()
        self._threads = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="hand-off")
        self._embedding_threads = ThreadPoolExecutor(EMBEDDING_THREADS, thread_name_prefix="embedding")

    @property
    def problem(self) -> str | None:
        """Why KV does not come by the transport that the spec names, if it does not."""
        return self._nixl.problem if self._nixl else None

    # Sending

    def publish(self, outgoing: Outgoing) -> None:
        with self._offers_changed:
            self._offers[outgoing.offer.ticket] = outgoing
            self._offers_changed.notify_all()

    def withdraw(self, ticket: str) -> None:
        self._offers.pop(ticket, None)

    def listen(self, worker: socket.socket) -> NoReturn:
        """Serves each connection that the worker passes on."""
        while True:
            request, descriptors, _, _ = socket.recv_fds(worker, Fetch.MOST_BYTES, 1)
            if not request:
                raise ConnectionResetError("The worker has gone.")
            for descriptor in descriptors:
                self.serve(socket.socket(fileno=descriptor), msgspec.msgpack.decode(request, type=Fetch))

    def serve(self, connected: socket.socket, fetch: Fetch) -> None:
        """Answers a fetch in the background, and then closes its connection."""
        self._threads.submit(self._answer, connected, fetch)

    def _answer(self, connected: socket.socket, fetch: Fetch) -> None:
        try:
            with connected, torch.inference_mode():
                self._send(Connection(connected), fetch)
        except OSError:
            pass  # the caller has left, or will see that its bytes are cut short
        except Exception:
            log.exception("A prompt's KV could not be sent.")

    def _send(self, connection: Connection, fetch: Fetch) -> None:
        with self._offers_changed:  # a follower may hear of an offer after its first fetch has come
            outgoing = self._offers_changed.wait_for(lambda: self._offers.get(fetch.ticket), STALL_SECONDS)
        if outgoing is None:
            return
        blocks = outgoing.blocks(fetch)
        with outgoing.using(connection):
            if fetch.nixl and self._nixl:
                connection.send_reply_head({_TRANSPORT_HEADER: "nixl"})
                outgoing.send(fetch, blocks, NixlSender(connection, self._nixl))
            else:
                connection.send_reply_head({"content-length": sum(map(block_bytes, blocks))})
                outgoing.send(fetch, blocks, TcpTransport(connection, outgoing.device))

    # Fetching

    def fetch_kv(self, pod: str, incoming: Incoming, fetch: Fetch) -> Future[None]:
        """Fills pages in the background, from one rank of a prefill pod."""
        return self._threads.submit(self._receive, pod, incoming, fetch)

    def _receive(self, pod: str, incoming: Incoming, fetch: Fetch) -> None:
        try:
            self._receive_from(pod, incoming, fetch)
        except MovedError as moved:
            self._receive_from(moved.pod, incoming, replace(fetch, replica=moved.replica))

    def _receive_from(self, pod: str, incoming: Incoming, fetch: Fetch) -> None:
        nixl = self._nixl
        asks_for_nixl = nixl is not None and incoming.offer.block_bytes <= nixl.slot_bytes and nixl.is_usable
        with connect(pod) as connection, incoming.using(connection), torch.inference_mode():
            connection.send_request(pod, self._token, replace(fetch, nixl=asks_for_nixl))
            headers = connection.receive_reply_head()
            if nixl and headers[_TRANSPORT_HEADER] == "nixl":
                incoming.receive(fetch, NixlReceiver(connection, nixl, pod))
                return
            size = sum(map(block_bytes, incoming.blocks(fetch)))
            if headers["content-length"] != str(size):
                raise ConnectionError(f"{size} bytes were due, and {headers['content-length']} were announced.")
            incoming.receive(fetch, TcpTransport(connection, incoming.device))

    def fetch_embedding(self, pod: str, offer: EmbeddingOffer, width: int) -> Future[Tensor]:
        """Fetches and unpacks an embedding in the background."""

        def fetch() -> Tensor:
            try:
                with connect(pod, STALL_SECONDS) as connection:
                    connection.send_request(pod, self._token, Fetch(offer.ticket))
                    connection.receive_reply_head()
                    data = bytes(connection.receive(offer.size))
            except OSError as error:
                raise CutError(pod, error) from error
            return unpack_embedding(Embedding(data), width)

        return self._embedding_threads.submit(fetch)
