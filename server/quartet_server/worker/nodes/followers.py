"""The other pods of a group, as its leader sees them. A pod that is alone has none, and then nothing here waits."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from quartet_server.contract.report import DeviceReport, FollowerReport, WorkerReport
from quartet_server.contract.settings import FolderSource, RemoteSource, WorkerSettings
from quartet_server.runtime.process import CrashedError
from quartet_server.storage.errors import SourceError
from quartet_server.storage.progress import DownloadProgress
from quartet_server.wire.client import WorkerClient, WorkerLostError
from quartet_server.wire.frames import read_frame
from quartet_server.wire.nodes import Fetched, FetchFiles, Fetching, Meeting, StartRank, open_call
from quartet_server.worker.nodes.place import GroupPlace

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5

_fetch_decoder = msgspec.msgpack.Decoder(Fetching | Fetched)


@dataclass(frozen=True)
class RemoteRank:
    """A rank in another pod, which runs for as long as this connection lasts."""

    pod: str
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def end(self) -> str:
        """Whoever reads from the rank closes the writer when nothing more can come."""
        with contextlib.suppress(OSError):
            await asyncio.shield(self.writer.wait_closed())
        return f"has ended in pod {self.pod}, or that pod was lost"

    def kill(self) -> None:
        self.writer.transport.abort()


class FollowerPods:
    """Each is known by its node, which is its number within the group."""

    def __init__(self, settings: WorkerSettings, place: GroupPlace, client: WorkerClient, token: str) -> None:
        self._rank_settings = settings.model_copy(update={"models": []}).model_dump_json()
        self._place = place
        self._client = client
        self._token = token
        self._reports: dict[int, WorkerReport | None] = dict.fromkeys(range(1, settings.nodes))
        self._polled = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._reports)

    def address_of(self, node: int) -> str:
        return self._place.addresses[node]

    @property
    def hosts(self) -> list[DeviceReport]:
        """The memory of each pod that answers."""
        return [report.device.model_copy(update={"node": node}) for node, report in self._reports.items() if report]

    @property
    def draining(self) -> bool:
        return any(report and report.draining for report in self._reports.values())

    @property
    def all_answer(self) -> bool:
        return all(self._reports.values())

    async def watch(self) -> None:
        while self:
            await self.refresh()
            await asyncio.sleep(POLL_SECONDS)

    async def refresh(self) -> None:
        """Reads every pod's report anew."""
        if self:
            await asyncio.gather(*map(self._read_report, self._reports))
            self._polled.set()
            self._polled.clear()

    async def until(self, holds: Callable[[], bool]) -> None:
        """Waits for fresh reports after which the condition holds."""
        while self:
            await self._polled.wait()
            if holds():
                return

    async def until_assembled(self) -> None:
        if not self.all_answer:
            absent = ", ".join(self.address_of(node) for node, report in self._reports.items() if not report)
            log.info("Waiting for the other pods of the group: %s.", absent)
        await self.until(lambda: self.all_answer and not self.draining)

    async def start_rank(self, node: int, replica: int, rank: int, meeting: Meeting) -> RemoteRank:
        pod = self.address_of(node)
        call = StartRank(self._place.pod_index + node, self._place.version, self._rank_settings, replica, rank, meeting)
        try:
            return RemoteRank(pod, *await open_call(pod, self._token, call))
        except OSError as error:
            raise CrashedError(f"Pod {pod} did not take rank {rank} of group {replica}: {error}") from None

    async def fetch(
        self,
        source: RemoteSource | FolderSource,
        commit: str | None,
        prefixes: dict[str, list[str]] | None = None,
        is_adapter: bool = False,
        on_progress: Callable[[int, DownloadProgress], None] = lambda *_: None,
    ) -> None:
        """Has every pod download a commit's files, unless it has them. They are then at the same path as here."""
        if self and isinstance(source, RemoteSource):
            call = FetchFiles(source.model_copy(update={"revision": commit}).model_dump_json(), prefixes, is_adapter)
            fetches = (self._fetch_in(node, call, on_progress) for node in self._reports)
            for result in await asyncio.gather(*fetches, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _fetch_in(
        self, node: int, call: FetchFiles, on_progress: Callable[[int, DownloadProgress], None]
    ) -> None:
        pod = self.address_of(node)
        try:
            reader, writer = await open_call(pod, self._token, call)
            with contextlib.closing(writer):
                while isinstance(reply := _fetch_decoder.decode(await read_frame(reader)), Fetching):
                    on_progress(node, DownloadProgress(reply.arrived, reply.total))
        except (OSError, asyncio.IncompleteReadError) as error:
            raise WorkerLostError(pod) from error
        if reply.error:
            raise SourceError(f"In pod {pod}: {reply.error}", "passing" if reply.error_is_passing else "lasting")

    async def _read_report(self, node: int) -> None:
        """A pod of another version is waiting to be replaced, and a stale address may by now be another pod's."""
        expected = FollowerReport(pod_index=self._place.pod_index + node, version=self._place.version)
        try:
            report = await self._client.report(self.address_of(node))
        except WorkerLostError:
            self._reports[node] = None
        else:
            self._reports[node] = report if report.follower == expected else None
