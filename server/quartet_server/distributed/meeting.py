"""How the ranks of a replica that spans pods find each other.

torch's own `TCPStore` would listen on a port that no token guards. So the store is in rank 0's memory, and the other
ranks reach it over connections that its pod has taken with the deployment's token.
"""

import contextlib
import datetime
import socket
import threading
from typing import Any

import msgspec
from torch.distributed import HashStore, Store  # type: ignore[attr-defined]

from quartet_server.wire import nodes
from quartet_server.wire.channel import Channel
from quartet_server.wire.fetch import Connection, Fetch
from quartet_server.wire.frames import frame
from quartet_server.wire.nodes import Join, Meeting

Met = tuple[list[Channel], Store]
"""A rank's peers, as `TensorParallelGroup` takes them, and the store for `init_process_group`."""

_STORE_METHODS = ("set", "get", "add", "wait", "check", "compare_set", "delete_key")


def receive_ranks(size: int, worker: socket.socket, timeout: datetime.timedelta) -> Met:
    """As rank 0, waits until the worker has passed on both calls of every other rank."""
    store = HashStore()
    store.set_timeout(timeout)
    peers = {}
    for _ in range(2 * (size - 1)):
        packet, descriptors, _, _ = socket.recv_fds(worker, Fetch.MOST_BYTES, 1)
        if not packet:
            raise ConnectionResetError("The worker has gone.")
        join = msgspec.msgpack.decode(packet, type=Join)
        connection = Connection(socket.socket(fileno=descriptors[0]))
        connection.send_reply_head({})
        channel = Channel(connection.socket.detach())
        if join.purpose == "calls":
            peers[join.rank] = channel
        else:
            threading.Thread(target=_serve_store, args=(store, channel), name="store", daemon=True).start()
    return [peers[rank] for rank in range(1, size)], store


def join_rank_zero(meeting: Meeting, rank: int, token: str) -> Met:
    calls = nodes.dial(meeting.pod, token, Join(meeting.launch, rank, "calls"))
    store = nodes.dial(meeting.pod, token, Join(meeting.launch, rank, "store"))
    return [Channel(calls.detach())], _RemoteStore(Channel(store.detach()))


def _serve_store(store: Store, channel: Channel) -> None:
    methods = {name: getattr(store, name) for name in _STORE_METHODS}
    with contextlib.suppress(ConnectionError):
        while True:
            name, arguments = msgspec.msgpack.decode(channel.receive())
            channel.send(frame(methods[name](*arguments)))


class _RemoteStore(Store):
    """Makes each call on rank 0's store, whose timeout is the one that counts."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._calling = threading.Lock()  # NCCL's watchdog uses the store from a thread of its own

    def _call(self, name: str, *arguments: object) -> Any:
        with self._calling:
            self._channel.send(frame((name, arguments)))
            return msgspec.msgpack.decode(self._channel.receive())

    def set(self, key: str, value: str | bytes) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._call("get", key))

    def add(self, key: str, value: int) -> int:
        return int(self._call("add", key, value))

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        self._call("wait", keys)

    def check(self, keys: list[str]) -> bool:
        return bool(self._call("check", keys))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return bytes(self._call("compare_set", key, expected_value, desired_value))

    def delete_key(self, key: str) -> bool:
        return bool(self._call("delete_key", key))

    def clone(self) -> Store:
        return self
