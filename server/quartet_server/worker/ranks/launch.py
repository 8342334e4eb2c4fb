"""Starting and ending the processes of one replica: a rank for each tensor-parallel shard."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass

from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime import heap, resources
from quartet_server.wire.frames import frame
from quartet_server.wire.rank_messages import Setup

READ_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class RankProcess:
    """A running rank, and this process's end of the socket to it."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    fetches: socket.socket
    """Connections from other pods' ranks are passed to it on this."""


@contextlib.asynccontextmanager
async def launch(settings: WorkerSettings, replica: int) -> AsyncIterator[list[RankProcess]]:
    """Starts a replica's ranks side by side, the leader first. Leaving the block kills them, and waits for that."""
    ranks: list[RankProcess] = []
    try:
        with contextlib.ExitStack() as inherited:
            rendezvous = inherited.enter_context(tempfile.TemporaryFile()).fileno()  # no name, so no crash leaves it
            for rank, peers in enumerate(_connect_peers(settings.tensor_parallel, inherited)):
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                ours.setblocking(False)
                setup = Setup(settings.model_dump_json(), peers, rendezvous, inherited.enter_context(theirs).fileno())
                ranks.append(await _start(settings, replica, rank, setup, ours))
        yield ranks
    finally:
        for started in ranks:
            started.writer.transport.abort()
            started.fetches.close()
            with contextlib.suppress(ProcessLookupError):
                started.process.kill()
        await asyncio.gather(*(started.process.wait() for started in ranks))


def _connect_peers(rank_count: int, inherited: contextlib.ExitStack) -> list[list[int]]:
    """Joins the leader to each follower by a socket pair, and returns the file descriptors that each rank inherits."""
    leader_peers = []
    follower_peers = []
    for _ in range(rank_count - 1):
        leader_end, follower_end = socket.socketpair()
        leader_peers.append(inherited.enter_context(leader_end).fileno())
        follower_peers.append([inherited.enter_context(follower_end).fileno()])
    return [leader_peers, *follower_peers]


async def _start(
    settings: WorkerSettings, replica: int, rank: int, setup: Setup, fetches: socket.socket
) -> RankProcess:
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=READ_BUFFER_BYTES)
        writer.write(frame(setup))
        options = {"group": replica, "rank": rank, "fd": theirs.fileno(), "parent": os.getpid()}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "quartet_server.rank", settings.role),
            *(f"--{name}={value}" for name, value in options.items()),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), setup.rendezvous, setup.fetches, *setup.peers],
            env=_environment(settings),
        )
    return RankProcess(process, reader, writer, fetches)


def _environment(settings: WorkerSettings) -> dict[str, str]:
    """A rank's environment. The pod's own variables override all of these but the last."""
    threads = resources.thread_count() // (settings.data_parallel * settings.tensor_parallel)
    return {
        "OMP_NUM_THREADS": str(max(1, threads)),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's threads would otherwise spin on the cores that ours need
        "MALLOC_ARENA_MAX": "1",  # glibc never gives back the end of another thread's heap
        # Large blocks are mapped one by one, or a pass's tensors would leave the heap twice their size.
        # Huge pages make up for the cost of mapping each anew.
        "MALLOC_MMAP_THRESHOLD_": str(heap.RANK_MMAP_BYTES),
        "MALLOC_TRIM_THRESHOLD_": str(heap.RANK_TRIM_BYTES),
        "THP_MEM_ALLOC_ENABLE": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": "lo",  # gloo and NCCL check no token, so nothing outside the pod may reach them
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "HF_HUB_OFFLINE": "1",  # the parent has fetched the files
    }
