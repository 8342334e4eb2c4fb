"""The rank, as the pod's HTTP process sees it."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import msgspec

from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.events import Event, Tally
from quartet_server.wire.errors import ServingError
from quartet_server.wire.frames import frame, read_frame
from quartet_server.wire.messages import Failure
from quartet_server.wire.process import CrashedError, RefusedError
from quartet_server.worker import resources
from quartet_server.worker.commands import Close, Command, Loaded, Notice, Refused, Started

E = TypeVar("E", bound=Event | Loaded)

_decoder = msgspec.msgpack.Decoder(Notice)


class Job:
    """One request, or one load, in the rank."""

    def __init__(self, job_id: int, send: Callable[[Command], None]) -> None:
        self.id = job_id
        self.send = send
        self.events: asyncio.Queue[Event | Loaded] = asyncio.Queue()

    async def next(self, *expected: type[E]) -> E:
        event = await self.events.get()
        if isinstance(event, Failure):
            raise event.error()
        if not isinstance(event, expected):
            raise ServingError(500, f"The engine sent {type(event).__name__} out of turn.")
        return event


class Rank:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid = process.pid
        self.device: str | None = None
        self.tallies: dict[str, dict[str, Tally]] = {}
        self.accelerator: tuple[int, int] | None = None
        self._process = process
        self._reader = reader
        self._writer = writer
        self._jobs: dict[int, Job] = {}
        self._ids = itertools.count()

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """Leaving the block frees all that the job holds in the rank."""
        job = Job(next(self._ids), self._send)
        self._jobs[job.id] = job
        try:
            yield job
        finally:
            del self._jobs[job.id]
            self._send(Close(job.id))

    def _send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def listen(self) -> None:
        """Ends only by raising, when the rank has. The pod then exits, and is started afresh."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                notice = _decoder.decode(await read_frame(self._reader))
                if isinstance(notice, Refused):
                    raise RefusedError(notice.reason)
                if isinstance(notice, Started):
                    self.device = notice.device
                    continue
                self.tallies, self.accelerator = notice.tallies, notice.accelerator
                for job_id, event in notice.events:
                    if job := self._jobs.get(job_id):
                        job.events.put_nowait(event)
        code = await self._process.wait()
        raise CrashedError(f"The rank process was ended by signal {-code}." if code < 0 else "The rank process failed.")


def _environment() -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(resources.thread_count()),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's threads would otherwise spin on the cores that ours need
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **os.environ,
        "HF_HUB_OFFLINE": "1",  # the parent has fetched the files
    }


@contextlib.asynccontextmanager
async def start_rank(settings: WorkerSettings) -> AsyncIterator[Rank]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "quartet_server.worker.rank", settings.role, "0", str(theirs.fileno())),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_environment(),
        )
    try:
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
        writer.write(frame(settings.model_dump_json()))
        yield Rank(process, reader, writer)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
