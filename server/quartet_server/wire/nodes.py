"""The calls between the pods of a group, over which one replica's ranks are spread.

Each is posted to a pod's one port with the deployment's token, as a `Fetch` is. The reply's head accepts it, and the
connection then carries frames both ways. It is the call's lease: when it closes, the rank or the download ends.
"""

import asyncio
import socket
from typing import ClassVar, Literal

from msgspec import Struct

from quartet_server.wire.fetch import STALL_SECONDS, Posted, connect

MOST_BYTES = 1 << 20
READ_BUFFER_BYTES = 1 << 20

# A node that loses power closes no connection. These make the kernel give up on an idle one after 15 seconds.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}


class Meeting(Struct, frozen=True, tag=True):
    """Where the ranks of one replica find each other if they may be in several pods."""

    launch: str
    """A random name for this life of the ranks, which keeps out those of an earlier one."""
    pod: str
    """The `host:port` of the pod that runs rank 0."""


class StartRank(Struct, frozen=True):
    """Has a follower pod run a rank. The connection becomes that rank's channel to the group's leader."""

    PATH: ClassVar[str] = "/v1/ranks"
    pod_index: int
    version: str
    settings: str
    """The `WorkerSettings`, as JSON."""
    replica: int
    rank: int
    meeting: Meeting


class Join(Struct, frozen=True):
    """A rank's call to its replica's rank 0, for the calls that that broadcasts, or for `torch.distributed`'s store."""

    PATH: ClassVar[str] = "/v1/join"
    launch: str
    rank: int
    purpose: Literal["calls", "store"]


class FetchFiles(Struct, frozen=True):
    """Has a follower pod download what its ranks will read. It answers with `Fetching`s, and last with `Fetched`."""

    PATH: ClassVar[str] = "/v1/files"
    source: str
    """A `HubSource` or a `StoreSource` whose revision is the leader's commit, as JSON."""
    prefixes: dict[str, list[str]] | None = None
    """As in `WeightsNeeded`. None stands for all the weights."""
    is_adapter: bool = False


class Fetching(Struct, frozen=True, tag=True):
    arrived: int
    total: int


class Fetched(Struct, frozen=True, tag=True):
    error: str | None = None
    error_is_passing: bool = False


Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def dial(pod: str, token: str, call: Posted, stall_seconds: int = 0) -> socket.socket:
    """Makes a call, and returns its connection once it has been accepted. It blocks, and raises `OSError`."""
    with connect(pod, stall_seconds) as connection:
        connection.send_request(pod, token, call)
        connection.receive_reply_head()
        return connection.socket.dup()


async def open_call(pod: str, token: str, call: Posted) -> Streams:
    return await streams_of(await asyncio.to_thread(dial, pod, token, call, STALL_SECONDS))


async def streams_of(connected: socket.socket) -> Streams:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connected.setsockopt(socket.IPPROTO_TCP, option, value)
    return await asyncio.open_connection(sock=connected, limit=READ_BUFFER_BYTES)
