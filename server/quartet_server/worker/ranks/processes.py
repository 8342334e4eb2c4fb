"""The rank processes that one pod runs, for itself or for its group's leader."""

import asyncio
import contextlib
import os
import socket
import sys
from dataclasses import dataclass

import msgspec

from quartet_server.contract.settings import LOOPBACK_COLLECTIVES, WorkerSettings
from quartet_server.runtime import heap, resources
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.frames import frame
from quartet_server.wire.nodes import READ_BUFFER_BYTES, Join, Meeting
from quartet_server.wire.rank_messages import InOnePod, Setup

BLAME_SECONDS = 0.1
"""A rank fails when another is killed. Its exit is reported this much later, so that the killed one is named."""


@dataclass(frozen=True)
class RankProcess:
    """A running rank, and this process's end of the socket to it."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    fetches: socket.socket
    meeting: InOnePod | Meeting

    def pass_connection(self, call: Fetch | Join, connection: socket.socket) -> None:
        """Gives the rank a copy of another pod's connection. If the rank cannot take it, the caller sees it closed."""
        with contextlib.suppress(OSError):
            socket.send_fds(self.fetches, [msgspec.msgpack.encode(call)], [connection.fileno()])

    async def end(self) -> str:
        """Waits for the rank to end, and says how, as the rest of a sentence."""
        code = await self.process.wait()
        if code >= 0:
            await asyncio.sleep(BLAME_SECONDS)
        return f"was ended by signal {-code}" if code < 0 else "failed"

    def kill(self) -> None:
        self.writer.transport.abort()
        self.fetches.close()
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class RankProcesses:
    """Knows each process by its replica and rank."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], RankProcess] = {}

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._latest.values() if rank.process.returncode is None]

    def find(self, replica: int, rank: int) -> RankProcess | None:
        return self._latest.get((replica, rank))

    def awaiting(self, join: Join) -> RankProcess | None:
        """Returns the rank 0 that a call to join is for."""
        for (_, rank), process in self._latest.items():
            if rank == 0 and isinstance(process.meeting, Meeting) and process.meeting.launch == join.launch:
                return process
        return None

    async def start(
        self, settings: WorkerSettings, replica: int, rank: int, meeting: InOnePod | Meeting
    ) -> RankProcess:
        """Starts a rank, once the one that had its place, and so its GPU, has gone."""
        earlier = self._latest.get((replica, rank))
        if earlier:
            earlier.kill()
            await earlier.process.wait()
        fetches, their_fetches = socket.socketpair(type=socket.SOCK_SEQPACKET)
        fetches.setblocking(False)
        ours, theirs = socket.socketpair()
        with theirs, their_fetches:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=READ_BUFFER_BYTES)
            writer.write(frame(Setup(settings.model_dump_json(), meeting, their_fetches.fileno())))
            options = {"group": replica, "rank": rank, "fd": theirs.fileno(), "parent": os.getpid()}
            inherited = [meeting.rendezvous, *meeting.peers] if isinstance(meeting, InOnePod) else []
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "quartet_server.rank", settings.role),
                *(f"--{name}={value}" for name, value in options.items()),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), their_fetches.fileno(), *inherited],
                env=_environment(settings),
            )
        started = self._latest[replica, rank] = RankProcess(process, reader, writer, fetches, meeting)
        return started


def _environment(settings: WorkerSettings) -> dict[str, str]:
    """A rank's environment. The pod's own variables override all of these but the last."""
    threads = resources.thread_count() // settings.ranks_per_pod
    # gloo and NCCL check no token, so they listen beyond the pod only if they must.
    interfaces = LOOPBACK_COLLECTIVES if settings.nodes == 1 else {}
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
        **interfaces,
        **os.environ,
        "HF_HUB_OFFLINE": "1",  # the parent has fetched the files
    }
