"""Starting and ending the processes of one group of ranks."""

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


@dataclass(frozen=True)
class Rank:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


@contextlib.asynccontextmanager
async def launch(settings: WorkerSettings, group: int) -> AsyncIterator[list[Rank]]:
    """They start side by side. Leaving the block kills them, and waits for that."""
    ranks: list[Rank] = []
    try:
        with contextlib.ExitStack() as inherited:
            rendezvous = inherited.enter_context(tempfile.TemporaryFile()).fileno()  # no name, so no crash leaves it
            pairs = [socket.socketpair() for _ in range(settings.tensor_parallel - 1)]
            ends = [[inherited.enter_context(end).fileno() for end in pair] for pair in pairs]
            for rank, peers in enumerate([[leader for leader, _ in ends], *([follower] for _, follower in ends)]):
                setup = Setup(settings.model_dump_json(), peers, rendezvous)
                ranks.append(await _start(settings, group, rank, setup))
        yield ranks
    finally:
        for started in ranks:
            started.writer.transport.abort()
            with contextlib.suppress(ProcessLookupError):
                started.process.kill()
        await asyncio.gather(*(started.process.wait() for started in ranks))


async def _start(settings: WorkerSettings, group: int, rank: int, setup: Setup) -> Rank:
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
        writer.write(frame(setup))
        options = {"group": group, "rank": rank, "fd": theirs.fileno(), "parent": os.getpid()}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "quartet_server.rank", settings.role),
            *(f"--{name}={value}" for name, value in options.items()),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), setup.rendezvous, *setup.peers],
            env=_environment(settings),
        )
    return Rank(process, reader, writer)


def _environment(settings: WorkerSettings) -> dict[str, str]:
    threads = resources.thread_count() // (settings.data_parallel * settings.tensor_parallel)
    return {
        "OMP_NUM_THREADS": str(max(1, threads)),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's threads would otherwise spin on the cores that ours need
        "MALLOC_ARENA_MAX": "1",  # glibc never gives back the end of another thread's heap
        # Or a pass's tensors would leave the heap twice their size. Huge pages make up for mapping each anew.
        "MALLOC_MMAP_THRESHOLD_": str(heap.RANK_MMAP_BYTES),
        "MALLOC_TRIM_THRESHOLD_": str(heap.RANK_TRIM_BYTES),
        "THP_MEM_ALLOC_ENABLE": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": "lo",  # they take no token, so nothing outside the pod may reach them
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "HF_HUB_OFFLINE": "1",  # the parent has fetched the files
    }
