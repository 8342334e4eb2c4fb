"""Turning a model's source into a folder on this pod, in two steps, so that the model can be judged between them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from quartet_server.contract.settings import FolderSource, HubSource, RemoteSource
from quartet_server.storage import gguf_format
from quartet_server.storage.companions import codec_source
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import Hub
from quartet_server.storage.outlines import read_outline
from quartet_server.storage.permissions import explain_read_error
from quartet_server.storage.progress import DownloadProgress, ProgressMeter
from quartet_server.storage.snapshot import AdapterSnapshot, Snapshot
from quartet_server.storage.sources import cache_of, errors_naming, is_immutable, name_of

log = logging.getLogger(__name__)


class Download:
    """One try at fetching a model, with the codec that a talker names. Every failure is a `SourceError`."""

    def __init__(
        self, source: RemoteSource | FolderSource, hub: Hub, on_progress: Callable[[DownloadProgress], object]
    ) -> None:
        self.commit: str | None = None
        """The commit that a remote source was found to be."""
        self._source = source
        self._hub = hub
        self._meter = ProgressMeter(on_progress)
        self._snapshots: list[Snapshot] = []

    @property
    def is_final(self) -> bool:
        """Tells whether the source is sure to stay as it was found. A folder or a bucket may yet get its files."""
        return isinstance(self._source, RemoteSource) and is_immutable(self._source)

    async def fetch_small_files(self) -> Path:
        """Fetches all but the weights, and returns the model's folder, or its GGUF or ONNX file."""
        if isinstance(self._source, RemoteSource):
            snapshot = await self._begin(self._source)
            self.commit = snapshot.commit
            path = snapshot.path
        else:
            path = Path(self._source.path)
        codec = await asyncio.to_thread(_check_folder, path)
        if codec:
            codec_snapshot = await self._begin(HubSource(repo=codec))
            codec_snapshot.record_revision()  # by which the ranks find it
        return path

    async def fetch_adapter(self) -> Path:
        """Fetches a LoRA adapter whole, in place of all other steps, and returns its folder."""
        if not isinstance(self._source, RemoteSource):
            return Path(self._source.path)
        snapshot = await self._begin(self._source, AdapterSnapshot)
        self.commit = snapshot.commit
        await self.finish()
        return snapshot.path

    async def fetch_weights(self, prefixes: Mapping[str, Collection[str]] | None = None) -> None:
        """Fetches the shards with tensors under the prefixes, which are given by checkpoint's folder, or else all."""
        needed = {}
        for snapshot in self._snapshots:
            with errors_naming(snapshot.source, self._hub.cache):
                own_prefixes = [""] if prefixes is None else prefixes.get(str(snapshot.path), [])
                needed[snapshot] = snapshot.needed_shards(own_prefixes)
                snapshot.expect(needed[snapshot], self._meter)
        self._meter.close_list()
        for snapshot, shards in needed.items():
            with errors_naming(snapshot.source, self._hub.cache):
                await snapshot.fetch_weights(self._meter, shards)

    async def finish(self) -> None:
        """Records the commit in the cache. Until now a pod that cannot reach the hub was better off with the last."""
        for snapshot in self._snapshots:
            snapshot.record_revision()

    def discard_partial_files(self) -> None:
        """Removes what has arrived of unfinished files, unless some pod has gone on with them."""
        for snapshot in self._snapshots:
            cache_of(snapshot.source, self._hub).sweep()

    async def _begin(self, source: RemoteSource, kind: type[Snapshot] = Snapshot) -> Snapshot:
        log.info("Fetching %s.", name_of(source))
        with errors_naming(source, self._hub.cache):
            snapshot = await kind.find(source, self._hub, self._meter)
            self._snapshots.append(snapshot)
            await snapshot.fetch_small_files(self._meter)
        return snapshot


def fetch(source: RemoteSource | FolderSource, hub: Hub | None = None) -> Path:
    """Fetches a whole model, for all roles, and returns its path. It blocks, and is for scripts."""

    async def fetch_all() -> Path:
        download = Download(source, hub or Hub(), lambda _: None)
        path = await download.fetch_small_files()
        await download.fetch_weights()
        await download.finish()
        return path

    return asyncio.run(fetch_all())


def _check_folder(path: Path) -> str | None:
    """Checks that the model's folder is there, and returns the repository of its codec if it names one."""
    try:
        if path.suffix == ".onnx" and path.is_file():
            return None
        if path.suffix == gguf_format.SUFFIX and not path.is_dir():
            if path.is_file() or read_outline(path):
                return None
            raise SourceError(f"There is no file {path}.")
        if not path.is_dir():
            raise SourceError(f"There is no folder {path}.")
        codec = codec_source(path)
    except OSError as error:
        raise SourceError(explain_read_error(error)) from error
    except (ValueError, AttributeError, TypeError) as error:
        raise SourceError(f"The processor's configuration in {path} is damaged: {error}") from error
    return codec if isinstance(codec, str) else None
