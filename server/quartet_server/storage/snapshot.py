"""A model's folder at one commit of a repository, and the steps that fill it."""

import contextlib
import logging
from collections.abc import Collection
from functools import partial
from pathlib import PurePosixPath
from typing import Self

from quartet_server.contract.eviction import size_text
from quartet_server.contract.settings import RemoteSource
from quartet_server.storage import gguf_format, selection
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import MOST_TRIES, FileClient, Hub, RevisionNotFoundError
from quartet_server.storage.hub_cache import Listing, RepositoryCache
from quartet_server.storage.outlines import COMMIT, read_outline
from quartet_server.storage.permissions import free_bytes
from quartet_server.storage.progress import ProgressMeter
from quartet_server.storage.safetensors_format import (
    INDEX_FILE,
    SINGLE_FILE,
    DamagedFileError,
    parse_index,
    shards_holding,
)
from quartet_server.storage.sources import cache_of, client_of, name_of
from quartet_server.storage.transfer import NoRangesError, Transfer, fetch_each

log = logging.getLogger(__name__)


class Snapshot:
    """A model's files on its server and in the cache. They are named by their paths in the model's own folder."""

    def __init__(
        self, source: RemoteSource, client: FileClient, cache: RepositoryCache, commit: str, listing: Listing
    ) -> None:
        self.source = source
        self.commit = commit
        self.path = cache.snapshot(commit) / source.path
        """The model's folder, or its GGUF or ONNX file."""
        self._cache = cache
        self._client = client
        self._listing = listing
        self._is_voice = source.path.endswith(".onnx")
        self._gguf_files = gguf_format.split_names(self.path.name) if source.path.endswith(gguf_format.SUFFIX) else []
        self._folder = self.path.parent if self._is_voice or self._gguf_files else self.path
        self._inner_folder = PurePosixPath(self._folder.relative_to(cache.snapshot(commit)))
        self._files = {
            str(PurePosixPath(path).relative_to(self._inner_folder)): file
            for path, file in listing.items()
            if self._inner_folder in PurePosixPath(path).parents
        }

    @classmethod
    async def find(cls, source: RemoteSource, hub: Hub, meter: ProgressMeter) -> Self:
        """Finds the source's commit and its files. If its server fails, the commit that was last fetched is used."""
        cache = cache_of(source, hub)
        client = client_of(source, hub, meter)
        cached = cls._last_fetched(source, client, cache)
        tries = 1 if cached else MOST_TRIES
        try:
            commit = source.revision or ""
            if not COMMIT.fullmatch(commit):
                commit = await client.commit(tries)
            listing = cache.listing(commit)
            if listing is None:
                listing = await client.listing(commit, tries)
                cache.record_listing(commit, listing)
        except SourceError as error:
            if cached is None or isinstance(error, RevisionNotFoundError):
                raise
            if not hub.offline:
                log.warning("%s is taken from the cache, since %s", name_of(source), error.message)
            return cached
        return cls(source, client, cache, commit, listing)

    @classmethod
    def _last_fetched(cls, source: RemoteSource, client: FileClient, cache: RepositoryCache) -> Self | None:
        """Returns what the cache has for the source's revision, if a pod has finished fetching that for its role."""
        commit = cache.commit_of(source.revision or "main")
        if commit is None:
            return None
        listing = cache.listing(commit)
        snapshot = cls(source, client, cache, commit, listing or cache.files_present(commit))
        # `huggingface_hub` records a revision before it fetches any file, and we do so afterwards.
        is_finished = snapshot._has_small_files() if listing and not snapshot._gguf_files else snapshot._is_whole()
        return snapshot if is_finished else None

    async def fetch_small_files(self, meter: ProgressMeter) -> None:
        """Fetches all that the model is judged by."""
        self._cache.sweep(resumable=self._listing.values())
        names = self._small_files()
        absent = next((name for name in (*names, *self._gguf_files) if name not in self._files), None)
        if absent or not self._files:
            raise SourceError(f"the repository has no {self._inner_folder / (absent or '')}.", "final")
        was_whole = self._is_whole()
        templates = [] if self._gguf_files else selection.further_templates(self._files)
        self.expect(names, meter)
        await fetch_each(names, partial(self._fetch, meter, MOST_TRIES))
        try:
            await fetch_each(templates, partial(self._fetch, meter, 1 if was_whole else MOST_TRIES))
        except (SourceError, OSError) as error:
            if not was_whole:
                raise
            # Earlier releases left these out, and the caches that they wrote must open without the hub.
            log.warning("%s is served without its additional_chat_templates: %s", name_of(self.source), error)
        for shard in self._shards():
            path = self._folder / shard
            if shard in self._files and path.is_file() and path.stat().st_size < self._files[shard].size:
                log.warning("%s is cut short, and is fetched again.", path)
                self._cache.discard(self._files[shard], path)
        if self._gguf_files:  # such a model is judged by their headers
            await self.fetch_weights(meter, needed=())

    def needed_shards(self, prefixes: Collection[str]) -> list[str]:
        """Returns the weights' files that hold a tensor under any of the prefixes."""
        shards = self._shards()
        if not shards and not self._has_small_weights():
            raise SourceError(f"there is no {SINGLE_FILE} in it. Other formats are not loaded.", "final")
        absent = next((shard for shard in shards if shard not in self._files), None)
        if absent:
            raise SourceError(f"its {INDEX_FILE} names {absent}, which the repository does not have.", "final")
        if self._gguf_files or SINGLE_FILE in self._files or not shards:
            return shards if prefixes else []
        return sorted(shards_holding(self._index(), tuple(prefixes)))

    def expect(self, names: Collection[str], meter: ProgressMeter) -> None:
        """Counts files as wanted, with what is here of them. Raises if the rest has no room on the disk."""
        lacking = 0
        for name in names:
            file = self._files[name]
            path = self._folder / name
            present = file.size if path.exists() else self._cache.bytes_present(file)
            lacking += file.size - present
            meter.expect(path, file.size)
            meter.note(path, present)
        free = free_bytes(self._cache.root) if lacking else None
        if free is not None and lacking > free:
            raise SourceError(
                f"it needs {size_text(lacking)} more in {self._cache.root}, whose disk is too full, with "
                f"{size_text(free)} free. Make room there, or give hub.cacheClaim a larger claim."
            )

    async def fetch_weights(self, meter: ProgressMeter, needed: Collection[str]) -> None:
        """Fetches the shards that are needed, and the outlines of the others."""

        async def fetch_shard(shard: str) -> None:
            if shard not in needed:
                with contextlib.suppress(NoRangesError):
                    if not self._is_described(shard):
                        await self._transfer(meter, MOST_TRIES, shard).fetch_outline()
                    return
            await self._fetch(meter, MOST_TRIES, shard)

        await fetch_each(self._shards(), fetch_shard)
        self._cache.sweep(resumable=self._listing.values())

    def record_revision(self) -> None:
        """Makes this the commit that the cache gives for the source's revision."""
        self._cache.record_commit(self.source.revision or "main", self.commit)

    def _small_files(self) -> list[str]:
        if self._gguf_files:
            return []
        return selection.voice_files(self.path.name) if self._is_voice else selection.small_files(self._files)

    def _has_voice(self) -> bool:
        return any(name.endswith(".onnx") for name in self._small_files())

    def _has_small_weights(self) -> bool:
        """Tells whether all the weights may be among the small files, as those of modules in subfolders are."""
        in_subfolders = any("/" in name and name.endswith(".safetensors") for name in self._small_files())
        return self._has_voice() or ("modules.json" in self._files and in_subfolders)

    def _shards(self) -> list[str]:
        """The files of the checkpoint's weights. As in transformers, a single file goes before an index."""
        if self._has_voice() or self._gguf_files:
            return self._gguf_files
        if SINGLE_FILE in self._files:
            return [SINGLE_FILE]
        return sorted(set(self._index().values())) if INDEX_FILE in self._files else []

    def _index(self) -> dict[str, str]:
        try:
            return parse_index((self._folder / INDEX_FILE).read_bytes())
        except DamagedFileError as error:
            raise SourceError(f"its {INDEX_FILE} is damaged: {error}.") from error

    def _is_described(self, shard: str) -> bool:
        return (self._folder / shard).exists() or read_outline(self._folder / shard) is not None

    def _has_small_files(self) -> bool:
        try:
            return all((self._folder / name).exists() for name in self._small_files())
        except SourceError:  # a later commit may have mended it
            return False

    def _is_whole(self) -> bool:
        """Tells whether every shard is here, or else its outline."""
        try:
            has_weights = self._has_small_files() and (self._has_small_weights() or bool(self._shards()))
            return has_weights and all(map(self._is_described, self._shards()))
        except SourceError:
            return False

    def _transfer(self, meter: ProgressMeter, tries: int, name: str) -> Transfer:
        url = self._client.file_url(self.commit, str(self._inner_folder / name), self._files[name])
        path = self._folder / name
        return Transfer(self._client, self._cache, url, self._files[name], path, partial(meter.note, path), tries)

    async def _fetch(self, meter: ProgressMeter, tries: int, name: str) -> None:
        meter.expect(self._folder / name, self._files[name].size)
        await self._transfer(meter, tries, name).fetch()


class AdapterSnapshot(Snapshot):
    """The two files of a LoRA adapter. Its repository may hold a whole model too, which is left alone."""

    def _small_files(self) -> list[str]:
        return [selection.ADAPTER_CONFIG, selection.ADAPTER_WEIGHTS]

    def _has_small_weights(self) -> bool:
        return True

    def _shards(self) -> list[str]:
        return []
