"""Fetches and checks each listed adapter, so that a wrong one shows before any request names it."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from quartet_server.contract.eviction import size_text
from quartet_server.contract.report import AdapterReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, RemoteSource, WorkerAdapter, WorkerSettings
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import LOAD_SECONDS, AdapterProfile, InspectAdapter, Unsupported
from quartet_server.worker.ranks.data_parallel import DataParallelRanks
from quartet_server.worker.ranks.preparation import downloads
from quartet_server.worker.residency.controller import MOST_ERROR_CHARACTERS, PREPARE_BACKOFF
from quartet_server.worker.residency.entry import ModelEntry

log = logging.getLogger(__name__)

MOST_DOWNLOADS = 4
FOLDER_POLL_SECONDS = 5
"""A volume sends no event when its files are replaced, so they are looked at this often."""
READING_COPIES = 3
"""While a rank reads an adapter, the host holds it as bytes, as tensors, and packed."""

_Stamp = Sequence[tuple[int, int, int]]
"""The size, the inode and the time of change of each of an adapter's files. It is empty if one is missing."""


class CheckedAdapter(NamedTuple):
    """An adapter whose files are here and fit its model."""

    fingerprint: str
    folder: Path
    file_bytes: int
    source: RemoteSource | FolderSource
    commit: str | None


@dataclass(eq=False)
class _Entry:
    settings: WorkerAdapter
    commit: str | None = None
    checked: CheckedAdapter | None = None
    error: str | None = None
    stamp: _Stamp | None = None
    """A folder's, from before it was checked."""

    def is_named_by(self, settings: WorkerAdapter) -> bool:
        """One that is still being fetched is compared with the pinned commit when its download ends."""
        return settings.source == self.settings.source and (not self.commit or settings.commit in (None, self.commit))

    async def look(self) -> _Stamp | None:
        source = self.settings.source
        return None if isinstance(source, RemoteSource) else await asyncio.to_thread(_stamp_of, Path(source.path))

    async def has_changed(self) -> bool:
        return await self.look() != self.stamp


class AdapterFiles:
    """The listed adapters of the listed models. An adapter's failure is never its model's."""

    def __init__(self, settings: WorkerSettings, ranks: DataParallelRanks, tasks: asyncio.TaskGroup) -> None:
        self._stages = settings.stages
        self._ranks = ranks
        self._tasks = tasks
        self._listed: dict[ModelEntry, dict[str, _Entry]] = {}
        self._keeping: dict[_Entry, asyncio.Task[None]] = {}
        self._downloads = asyncio.Semaphore(MOST_DOWNLOADS)
        self._inspection = asyncio.Lock()  # so that a model's load never waits behind more than one

    def follow(self, models: Mapping[str, ModelEntry]) -> None:
        """Takes the models' present settings."""
        listed: dict[ModelEntry, dict[str, _Entry]] = {model: {} for model in models.values()}
        for model, entries in listed.items():
            for settings in model.settings.adapters:
                entry = self._listed.get(model, {}).get(settings.name)
                if entry is None or not entry.is_named_by(settings):
                    entry = _Entry(settings)
                    self._keeping[entry] = self._tasks.create_task(self._keep_checked(model, entry))
                entry.settings = settings
                entries[settings.name] = entry
        self._listed = listed
        for entry in self._keeping.keys() - {entry for entries in listed.values() for entry in entries.values()}:
            self._keeping.pop(entry).cancel()

    def stop(self) -> None:
        self.follow({})

    async def find(self, model: ModelEntry, fingerprint: str) -> CheckedAdapter:
        """Its error has the gateway wait for the adapter's next version, and send the request again."""
        for entry in self._listed.get(model, {}).values():
            if entry.checked and entry.checked.fingerprint == fingerprint and await entry.has_changed():
                entry.checked = None
            if entry.checked and entry.checked.fingerprint == fingerprint:
                return entry.checked
        raise ServingError(503, "The request's adapter was changed or removed.", code="weights_differ")

    @property
    def all_were_tried(self) -> bool:
        reports = (report for model in self._listed for report in self.reports(model).values() if not model.error)
        return all(report.state != "loading" for report in reports)

    def reports(self, model: ModelEntry) -> dict[str, AdapterReport]:
        if not self._is_concerned(model):
            return {}
        loaded = {key for replica in self._ranks.replicas for key in replica.adapters.get(model.name, ())}
        return {
            name: AdapterReport(
                state="ready" if entry.checked else "failed" if entry.error else "loading",
                error=entry.error,
                fingerprint=entry.checked.fingerprint if entry.checked else None,
                origin=entry.settings.source.origin if isinstance(entry.settings.source, RemoteSource) else "",
                commit=entry.commit if entry.checked else None,
                resident=entry.checked is not None and entry.checked.fingerprint in loaded,
            )
            for name, entry in self._listed.get(model, {}).items()
        }

    def _is_concerned(self, model: ModelEntry) -> bool:
        """Tells whether the pod runs the model's decoder or gives its card, or may yet turn out to."""
        if model.profile is None:
            return Role.PREFILL in self._stages or Role.DECODE in self._stages
        return bool(model.profile.kv or model.profile.card)

    async def _keep_checked(self, model: ModelEntry, entry: _Entry) -> None:
        """Tries until that cannot help. A folder is checked again whenever its files change."""
        source = entry.settings.source
        failures = 0
        while True:
            await model.is_prepared.wait()
            if not self._is_concerned(model):
                return
            entry.stamp = await entry.look()
            if not await self._try(model, entry):
                failures += 1
                await asyncio.sleep(PREPARE_BACKOFF.after(failures))
            elif isinstance(source, RemoteSource):
                return
            else:
                failures = 0
                while (entry.checked or entry.error) and not await entry.has_changed():  # noqa: ASYNC110
                    await asyncio.sleep(FOLDER_POLL_SECONDS)
                entry.checked = entry.error = None

    async def _try(self, model: ModelEntry, entry: _Entry) -> bool:
        """Returns whether the same files would give the same verdict again."""
        entry.commit = None
        try:
            download, folder = await self._fetch(entry)
            file_bytes = sum(size for size, *_ in await asyncio.to_thread(_stamp_of, folder))
            answer = await self._inspect(model, folder, file_bytes)
        except ServingError as error:
            self._fail(entry, error.message)
            return isinstance(error, SourceError) and error.outlook == "final"
        except Exception as error:
            log.exception("An adapter failed.")
            self._fail(entry, f"{type(error).__name__}: {error}")
            return False
        if isinstance(answer, Unsupported):
            self._fail(entry, answer.reason)
            return download.is_final or download.commit is None  # a bucket may yet get other files
        entry.checked = CheckedAdapter(answer.fingerprint, folder, file_bytes, entry.settings.source, entry.commit)
        entry.error = None
        return True

    async def _fetch(self, entry: _Entry) -> tuple[Download, Path]:
        """Fetches the files, at the commit that all pods agree on if there is one."""
        thread, hub = downloads()
        while True:
            source, pinned = entry.settings.source, entry.settings.commit
            if isinstance(source, RemoteSource) and pinned:
                source = source.model_copy(update={"revision": pinned})
            download = Download(source, hub, lambda _: None)
            async with self._downloads:
                folder = await thread.run(download.fetch_adapter())
            if entry.settings.commit in (None, pinned, download.commit):
                entry.commit = download.commit
                return download, folder

    async def _inspect(self, model: ModelEntry, folder: Path, file_bytes: int) -> AdapterProfile | Unsupported:
        replica = self._ranks.replicas[0]
        await model.is_prepared.wait()
        model_folder = str(model.folder)
        async with self._inspection:
            await replica.up.wait()
            host = self._ranks.devices()[0]
            if READING_COPIES * file_bytes > host.budget_bytes - host.used_bytes:
                raise SourceError(f"Reading it takes {size_text(READING_COPIES * file_bytes)}, which the pod lacks.")
            async with replica.gate.loading():
                with replica.job() as job:
                    job.extra_stall_seconds = LOAD_SECONDS
                    job.send(InspectAdapter(job.id, model.settings.model_dump_json(), model_folder, str(folder)))
                    answer: AdapterProfile | Unsupported = await job.next(AdapterProfile, Unsupported)
        return answer

    def _fail(self, entry: _Entry, message: str) -> None:
        entry.error = " ".join(message.split())[:MOST_ERROR_CHARACTERS]
        log.error('Adapter "%s" cannot be used: %s', entry.settings.name, entry.error)


def _stamp_of(folder: Path) -> _Stamp:
    try:
        stats = [(folder / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    except OSError:
        return []
    return [(stat.st_size, stat.st_ino, stat.st_ctime_ns) for stat in stats]
