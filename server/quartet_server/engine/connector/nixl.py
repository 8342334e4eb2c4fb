"""The NIXL transport, which moves blocks between GPUs by RDMA or NVLink where there is one.

NIXL's ports know no token, and a transfer outlives the connection that asked for it. So no page is ever registered
with it, but only a few *slots* in each rank, and nobody writes to another's: the receiver reads. The fetch's connection
carries the turns.

| The sender                                    | The receiver                                                    |
|-----------------------------------------------|-----------------------------------------------------------------|
| Says who it is.                               |                                                                 |
| Fills a slot, and sends its address.          | Reads it into a slot of its own, and answers `_READ`.           |
| Frees the slot. After the last one, sends 0.  | Knows by that 0 that no slot was reused while it was read.      |

If a read fails, the receiver answers `_USE_TCP`. If stalled readers hold all of the sender's slots, it sends `_NO_SLOT`
for an address. Either way, that block and the rest then come on the connection itself.
"""

import contextlib
import importlib
import logging
import os
import queue
import secrets
import select
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from quartet_server.engine.connector.transports import TcpTransport
from quartet_server.kernels.transfer import beside_steps
from quartet_server.wire.fetch import Connection
from quartet_server.wire.frames import HEADER_BYTES, frame

log = logging.getLogger(__name__)

SLOTS = 8
SLOT_SECONDS = 1
"""How long either end waits for a slot."""
READ_SECONDS = 5
"""A read that takes longer has failed. A policy that drops NIXL's packets gives no other sign."""
RETRY_SECONDS = 60
"""After a failure, a rank asks for TCP for this long."""
POLL_SECONDS = 0.0001
"""NIXL moves nothing unless it is polled, and its own thread for that would keep a core busy even when idle."""
MOST_PEERS = 1024

_READ = b"r"
_USE_TCP = b"t"
_ADDRESS_BYTES = 8
_NO_SLOT = 1


class NixlUnavailableError(Exception):
    """The message says why NIXL cannot be used in this rank, and what to change."""


class _Peer(msgspec.Struct, frozen=True):
    metadata: bytes
    memory: str
    device: int


class NixlAgent:
    """One rank's agent, and its slots. They lie on the same device as the KV pools."""

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self.device = device
        self.slot_bytes = slot_bytes
        self.problem: str | None = None
        """Why the last read failed, until one has succeeded."""
        self._failed_at = -float(RETRY_SECONDS)
        self._memory_type = "VRAM" if device.type == "cuda" else "DRAM"
        self._index = device.index or 0
        self._arena = torch.zeros(SLOTS, slot_bytes, dtype=torch.uint8, device=device)
        self._free: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for slot in self._arena:
            self._free.put(slot)
        self._lock = threading.Lock()
        self._reclaiming = threading.Lock()
        self._peers: OrderedDict[bytes, Any] = OrderedDict()
        self._unfinished: list[tuple[Any, Tensor]] = []
        """The reads that were given up, each with the slot that it may yet write."""
        try:
            self._agent = _start_agent()
            self._agent.register_memory(
                [(self._arena.data_ptr(), self._arena.nbytes, self._index, "")], self._memory_type
            )
            self.introduction = frame(_Peer(self._agent.get_agent_metadata(), self._memory_type, self._index))
        except ImportError as error:
            remedy = "Build the server's image with --build-arg NIXL=1, or install quartet[nixl]."
            raise NixlUnavailableError(
                f"kvTransport is nixl, but NIXL cannot be imported ({error}). {remedy}"
            ) from error
        except Exception as error:
            remedy = "Check the UCX_TLS and UCX_NET_DEVICES variables, or set kvTransport: tcp."
            raise NixlUnavailableError(f"kvTransport is nixl, but NIXL cannot start ({error!r}). {remedy}") from error

    @property
    def is_usable(self) -> bool:
        """Whether to ask for NIXL in the next fetch."""
        with self._reclaiming:
            self._reclaim_slots()
        return time.monotonic() - self._failed_at >= RETRY_SECONDS and len(self._unfinished) < SLOTS // 2

    def take_slot(self, seconds: float) -> Tensor | None:
        try:
            return self._free.get(timeout=seconds)
        except queue.Empty:
            return None

    def free_slot(self, slot: Tensor) -> None:
        self._free.put(slot)

    def serve_until_readable(self, connection: Connection) -> None:
        """Lets the other side read, which over TCP takes this side's help, until it has answered."""
        waiting = select.poll()
        waiting.register(connection.socket, select.POLLIN)
        while not waiting.poll(0):
            with self._lock:
                self._agent.get_new_notifs()
            time.sleep(POLL_SECONDS)

    def read(self, pod: str, peer: _Peer, address: int, size: int) -> Tensor | None:
        """Returns a slot that holds the peer's block, for the caller to free. A failure is noted, and gives None."""
        slot = self.take_slot(SLOT_SECONDS)
        if slot is None:
            return None
        try:
            with self._lock:
                ours = self._agent.get_xfer_descs([(slot.data_ptr(), size, self._index)], self._memory_type)
                theirs = self._agent.get_xfer_descs([(address, size, peer.device)], peer.memory)
                transfer = self._agent.initialize_xfer("READ", ours, theirs, self._name_of(peer))
                self._agent.transfer(transfer)
            deadline = time.monotonic() + READ_SECONDS
            while not self._has_ended(transfer):
                if time.monotonic() > deadline:
                    with self._reclaiming:
                        self._unfinished.append((transfer, slot))
                    slot = None
                    raise TimeoutError(f"no answer in {READ_SECONDS} seconds")
                time.sleep(POLL_SECONDS)
        except Exception as error:  # NIXL's own errors have no common class
            if slot is not None:
                self.free_slot(slot)
            self._note_failure(pod, peer, error)
            return None
        self.problem = None
        return slot

    def _has_ended(self, transfer: Any) -> bool:
        """Raises if the transfer has failed, which also ends it."""
        with self._lock:
            state = self._agent.check_xfer_state(transfer)
            if state != "PROC":
                transfer.release()
        if state == "ERR":
            raise ConnectionError("the transfer failed")
        return bool(state == "DONE")

    def _reclaim_slots(self) -> None:
        for transfer, slot in list(self._unfinished):
            with contextlib.suppress(Exception):
                if not self._has_ended(transfer):
                    continue
            self._unfinished = [entry for entry in self._unfinished if entry[0] is not transfer]
            self.free_slot(slot)

    def _name_of(self, peer: _Peer) -> Any:
        if peer.metadata not in self._peers:
            self._peers[peer.metadata] = self._agent.add_remote_agent(peer.metadata)
            if len(self._peers) > MOST_PEERS:
                self._agent.remove_remote_agent(self._peers.popitem(last=False)[1])
        self._peers.move_to_end(peer.metadata)
        return self._peers[peer.metadata]

    def _note_failure(self, pod: str, peer: _Peer, error: Exception) -> None:
        with self._lock:
            self._peers.pop(peer.metadata, None)  # NIXL forgets a peer that it has lost
        self._failed_at = time.monotonic()
        self.problem = (
            f"KV could not be read from {pod} through NIXL ({error}), so it comes by TCP. Check that NIXL's ports are "
            "open between the pods, and the UCX_TLS and UCX_NET_DEVICES variables."
        )
        log.warning("%s", self.problem)


def _start_agent() -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    cuda_major = (torch.version.cuda or "13").partition(".")[0]
    nixl = importlib.import_module(f"nixl_cu{cuda_major}")
    config = nixl.nixl_agent_config(enable_prog_thread=False, sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
    return nixl.nixl_agent(secrets.token_hex(8), config)


class NixlSender:
    """A `Sender` whose blocks wait in slots."""

    def __init__(self, connection: Connection, agent: NixlAgent) -> None:
        self._connection = connection
        self._agent = agent
        self._tcp: TcpTransport | None = None
        connection.send(agent.introduction)

    @contextlib.contextmanager
    def sending(self, size: int) -> Iterator[Tensor]:
        agent = self._agent
        slot = None if self._tcp else agent.take_slot(SLOT_SECONDS)
        if slot is None:
            if not self._tcp:
                self._connection.send(_NO_SLOT.to_bytes(_ADDRESS_BYTES))
                self._tcp = TcpTransport(self._connection, agent.device)
            with self._tcp.sending(size) as buffer:
                yield buffer
            return
        try:
            yield slot[:size]
            self._connection.send(slot.data_ptr().to_bytes(_ADDRESS_BYTES))
            agent.serve_until_readable(self._connection)
            if self._connection.receive(1) != _READ:
                self._tcp = TcpTransport(self._connection, agent.device)
                with self._tcp.sending(size) as buffer, beside_steps(agent.device, "hand-offs"):
                    buffer.copy_(slot[:size])
        finally:
            agent.free_slot(slot)

    def finish(self) -> None:
        if not self._tcp:
            self._connection.send(bytes(_ADDRESS_BYTES))


class NixlReceiver:
    """A `Receiver` that reads them from there."""

    def __init__(self, connection: Connection, agent: NixlAgent, pod: str) -> None:
        self._connection = connection
        self._agent = agent
        self._pod = pod
        self._tcp: TcpTransport | None = None
        self._peer = msgspec.msgpack.decode(
            connection.receive(int.from_bytes(connection.receive(HEADER_BYTES))), type=_Peer
        )

    @contextlib.contextmanager
    def receiving(self, size: int) -> Iterator[Tensor]:
        if not self._tcp:
            address = int.from_bytes(self._connection.receive(_ADDRESS_BYTES))
            slot = None if address == _NO_SLOT else self._agent.read(self._pod, self._peer, address, size)
            if slot is not None:
                try:
                    self._connection.send(_READ)
                    yield slot[:size]
                finally:
                    self._agent.free_slot(slot)
                return
            if address != _NO_SLOT:
                self._connection.send(_USE_TCP)
            self._tcp = TcpTransport(self._connection, self._agent.device)
        with self._tcp.receiving(size) as buffer:
            yield buffer

    def finish(self) -> None:
        if not self._tcp and any(self._connection.receive(_ADDRESS_BYTES)):
            raise ConnectionError("more blocks were offered than the prompt has.")
