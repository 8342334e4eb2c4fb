"""A follower pod: it runs the ranks that its group's leader asks for, and fetches their files. It decides nothing."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Coroutine

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import TypeAdapter

from quartet_server.contract.report import REPORT_PATH, DeviceReport, FollowerReport, WorkerReport
from quartet_server.contract.settings import HubSource, StoreSource, WorkerSettings
from quartet_server.runtime import resources
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.progress import DownloadProgress
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.fetch import Fetch, reply_head
from quartet_server.wire.frames import frame
from quartet_server.wire.nodes import READ_BUFFER_BYTES, Fetched, FetchFiles, Fetching, Join, StartRank, streams_of
from quartet_server.worker.detaching import Detached, answer_join, detach, read_call
from quartet_server.worker.nodes.place import GroupPlace
from quartet_server.worker.ranks.preparation import downloads
from quartet_server.worker.ranks.processes import RankProcesses

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 1

_sources: TypeAdapter[HubSource | StoreSource] = TypeAdapter(HubSource | StoreSource)


class Follower:
    def __init__(self, settings: WorkerSettings, place: GroupPlace, client: WorkerClient) -> None:
        self._role = settings.role
        self._place = place
        self._client = client
        self._identity = FollowerReport(pod_index=place.pod_index, version=place.version)
        self._processes = RankProcesses()
        self._meter = resources.MemoryMeter()
        self._leases: set[asyncio.Task[None]] = set()
        self._fetched: set[bytes] = set()
        """The calls for files that have succeeded. A commit's files never change."""
        self._draining = False

    async def is_ready(self) -> bool:
        """A group is ready as one."""
        return bool(self._processes.pids) and await self._client.is_ready(self._place.addresses[0])

    async def drain(self) -> None:
        """The leader learns of this from the report, finishes its requests, and then lets go of the ranks."""
        self._draining = True
        while self._leases:
            await asyncio.wait(self._leases)

    def stop(self) -> None:
        for lease in self._leases:
            lease.cancel()

    def add_routes(self, private: APIRouter) -> None:
        private.get(REPORT_PATH)(self._report)
        private.post(StartRank.PATH)(self._start_rank)
        private.post(FetchFiles.PATH)(self._fetch_files)
        private.post(Join.PATH)(self._join)
        private.post(Fetch.PATH)(self._fetch_kv)

    async def _report(self) -> Response:
        used = self._meter.used(os.getpid(), *self._processes.pids)
        report = WorkerReport(
            pod=socket.gethostname(),
            role=self._role,
            stages=[],
            draining=self._draining,
            devices=[DeviceReport(device="cpu", budget_bytes=self._meter.budget(used), used_bytes=used)],
            models={},
            follower=self._identity,
        )
        return Response(report.model_dump_json(), media_type="application/json")

    async def _start_rank(self, request: Request) -> Response:
        call = await read_call(request, StartRank)
        if self._draining or FollowerReport(pod_index=call.pod_index, version=call.version) != self._identity:
            raise HTTPException(409, "This pod is stopping, or is not the one that was meant.")
        self._hold(self._run_rank(call, detach(request)))
        return Detached()

    async def _fetch_files(self, request: Request) -> Response:
        call = await read_call(request, FetchFiles)
        self._hold(self._download(call, detach(request)))
        return Detached()

    async def _join(self, request: Request) -> Response:
        return await answer_join(self._processes, request)

    async def _fetch_kv(self, request: Request) -> Response:
        fetch = await read_call(request, Fetch, Fetch.MOST_BYTES)
        rank = self._processes.find(fetch.replica, fetch.rank)
        if rank is None:
            raise HTTPException(404, "This pod runs no such rank.")
        with detach(request) as connection:
            rank.pass_connection(fetch, connection)
        return Detached()

    def _hold(self, work: Coroutine[None, None, None]) -> None:
        lease = asyncio.create_task(work)
        self._leases.add(lease)
        lease.add_done_callback(self._leases.discard)

    async def _run_rank(self, call: StartRank, connection: socket.socket) -> None:
        """Passes bytes between the leader and the rank until either ends."""
        reader, writer = await streams_of(connection)
        with contextlib.closing(writer):
            settings = WorkerSettings.model_validate_json(call.settings)
            rank = await self._processes.start(settings, call.replica, call.rank, call.meeting)
            writer.write(reply_head())
            try:
                has_failed = await _until_first_ends(_copy(reader, rank.writer), _copy(rank.reader, writer)) == 1
            finally:
                rank.kill()
        cause = await rank.end()
        if has_failed:
            log.error("Rank %d of %s group %d %s.", call.rank, self._role, call.replica, cause)

    async def _download(self, call: FetchFiles, connection: socket.socket) -> None:
        reader, writer = await streams_of(connection)
        writer.write(reply_head())
        progress = DownloadProgress()

        def note(latest: DownloadProgress) -> None:
            nonlocal progress
            progress = latest

        async def report() -> None:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                writer.write(frame(Fetching(*progress)))

        async def fetch() -> None:
            writer.write(frame(await self._fetch(call, note)))

        async def leader_leaves() -> None:
            with contextlib.suppress(OSError):
                await reader.read()

        with contextlib.closing(writer):
            await _until_first_ends(fetch(), report(), leader_leaves())

    async def _fetch(self, call: FetchFiles, on_progress: Callable[[DownloadProgress], object]) -> Fetched:
        key = msgspec.msgpack.encode(call)
        if key in self._fetched:
            return Fetched()
        thread, hub = downloads()
        download = Download(_sources.validate_json(call.source), hub, on_progress)
        try:
            if call.is_adapter:
                await thread.run(download.fetch_adapter())
            else:
                await thread.run(download.fetch_small_files())
                await thread.run(download.fetch_weights(call.prefixes))
        except SourceError as error:
            return Fetched(error.message, error.outlook == "passing")
        self._fetched.add(key)
        return Fetched()


async def _until_first_ends(*works: Coroutine[None, None, None]) -> int:
    """Runs these side by side, cancels the others when one has ended, and returns which that was."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        (first, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    first.result()
    return tasks.index(first)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(READ_BUFFER_BYTES):
            writer.write(data)
            await writer.drain()
