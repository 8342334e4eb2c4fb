"""Bringing one remote file into the cache: whole, or as an outline."""

import asyncio
import contextlib
import errno
import hashlib
import os
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from quartet_server.storage import gguf_format
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import MOST_TRIES, FileClient
from quartet_server.storage.hub_cache import RemoteFile, RepositoryCache
from quartet_server.storage.outlines import Outline
from quartet_server.storage.safetensors_format import LENGTH_BYTES, DamagedFileError, header_length, parse_header

FILES_AT_ONCE = 8
LOCK_POLL_SECONDS = 0.25  # a lock on a shared volume sends no event
LOCK_SILENCE_SECONDS = 120
"""How long a pod waits for a file that another pod has locked, and that does not grow."""

_LONGEST_REQUEST_BYTES = 16 << 30  # the hub's CDN sends at most 50 GB in one answer
_HASH_BLOCK_BYTES = 1 << 20


class NoRangesError(Exception):
    """The server sends only whole files, so no outline can be had from it."""


@dataclass
class Transfer:
    """One file on its way to `path`, in a snapshot. `on_progress` is told how many of its bytes are here."""

    client: FileClient
    cache: RepositoryCache
    url: str
    file: RemoteFile
    path: Path
    on_progress: Callable[[int], object]
    tries: int = MOST_TRIES

    async def fetch(self) -> None:
        """Downloads the file, goes on with a part that any pod has left, or waits for the pod that is at it."""
        present = -1
        grew_at = time.monotonic()
        while not self.path.exists():
            self.client.require_online()
            with self.cache.try_lock(self.file) as locked:
                if locked:
                    await self._fetch_locked()
                    break
            before = present
            present = self.cache.bytes_present(self.file)
            self.on_progress(present)
            if present != before:
                grew_at = time.monotonic()
            elif time.monotonic() - grew_at > LOCK_SILENCE_SECONDS:
                raise SourceError(f"another pod has locked {self.path.name} in the cache, and is stalled.", "passing")
            await asyncio.sleep(LOCK_POLL_SECONDS)
        self.on_progress(self.file.size)

    async def fetch_outline(self) -> None:
        """Reads a shard's header and a sample of each tensor, by ranges, and records them."""
        is_gguf = self.path.suffix == gguf_format.SUFFIX
        try:
            outline = await (self._gguf_outline() if is_gguf else self._safetensors_outline())
        except DamagedFileError as error:
            raise SourceError(f"{self.path.name} is damaged: {error}.") from error
        self.cache.record_outline(self.path, outline)

    async def _safetensors_outline(self) -> Outline:
        size = self.file.size
        length = header_length(await self._read(range(min(size, LENGTH_BYTES))), size)
        header = await self._read(range(LENGTH_BYTES, LENGTH_BYTES + length))
        samples = {name: await self._read(tensor.sample) for name, tensor in parse_header(header, size).items()}
        return Outline(size, header, samples)

    async def _gguf_outline(self) -> Outline:
        size = self.file.size
        opening = b""
        while (header := await asyncio.to_thread(gguf_format.parse_gguf_header, opening, size)) is None:
            opening += await self._read(gguf_format.next_span(opening, size))
        return Outline(size, header.data, {})

    async def _fetch_locked(self) -> None:
        if self.path.exists():  # the pod that had the lock has just finished
            return
        blob = self.cache.blob_path(self.file)
        partial = self.cache.partial_path(self.file)
        if not blob.exists():
            blob.parent.mkdir(parents=True, exist_ok=True)
            try:
                await self._fill(partial)
            except (OSError, SourceError) as error:
                if not _is_worth_resuming(error):
                    partial.unlink(missing_ok=True)
                raise
            partial.replace(blob)
        self.cache.link(self.file, self.path)

    async def _fill(self, partial: Path) -> None:
        """Makes the partial file whole. If its hash is then wrong, the fault may lie in the part that was resumed."""
        for _ in range(2):
            with contextlib.closing(_PartialFile(partial)) as file:
                while file.size < self.file.size:
                    await self.client.persist(
                        lambda silence: self._extend(file, silence), tries=self.tries, arrived=lambda: file.size
                    )
                if await asyncio.to_thread(file.matches, self.file):
                    return
                file.clear()
        raise SourceError(f"{self.path.name} has arrived twice with another SHA-256 than {self.client.NAME} lists.")

    def _extend(self, file: "_PartialFile", silence_seconds: float) -> None:
        """Makes one request, for the bytes that come next."""
        span = range(file.size, min(self.file.size, file.size + _LONGEST_REQUEST_BYTES))
        is_whole = len(span) == self.file.size
        with self.client.open_file(self.url, None if is_whole else span, silence_seconds) as response:
            position = span.start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for block in response.iter_bytes():
                if position + len(block) > self.file.size:
                    raise SourceError(f"{self.path.name} is longer than {self.client.NAME} lists it.")
                file.write(position, block)
                position += len(block)
                self.on_progress(file.size)
        if position < span.stop:
            raise SourceError(f"{self.path.name} was cut short.", "passing")

    async def _read(self, span: range) -> bytes:
        def attempt(silence_seconds: float) -> bytes:
            with self.client.open_file(self.url, span, silence_seconds) as response:
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise NoRangesError
                data = response.read()
            if len(data) != len(span):
                raise SourceError(f"{self.path.name} was cut short.", "passing")
            return data

        return await self.client.persist(attempt) if span else b""


async def fetch_each(names: Collection[str], fetch: Callable[[str], Awaitable[None]]) -> None:
    """Fetches several files at once. The first error ends them all, and is raised."""
    waiting = iter(names)

    async def fetch_waiting() -> None:
        for name in waiting:
            await fetch(name)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(FILES_AT_ONCE, len(names))):
                tasks.create_task(fetch_waiting())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _is_worth_resuming(error: OSError | SourceError) -> bool:
    """After a lasting error the bytes are of no use, and on a full disk other models and pods need their room."""
    if isinstance(error, SourceError):
        return error.outlook == "passing"
    return error.errno not in (errno.ENOSPC, errno.EDQUOT)


class _PartialFile:
    """A file that is written from its start to its end, so that its size tells where to resume.

    Closing it ends the thread that is writing or hashing it, at its next block. That is how a download is cancelled.
    """

    def __init__(self, path: Path) -> None:
        # It is written by position, not appended to. On a volume whose locks do not reach across nodes, two pods then
        # write the same bytes to the same places.
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        self._in_use = threading.Lock()  # a descriptor that was closed meanwhile might by then be another file's
        self.size = self._file.seek(0, os.SEEK_END)

    def write(self, position: int, block: bytes) -> None:
        rest = memoryview(block)
        while rest:
            with self._in_use:
                written = os.pwrite(self._file.fileno(), rest, position)
            rest = rest[written:]
            position += written
        self.size = max(self.size, position)

    def clear(self) -> None:
        self.size = self._file.truncate(0)

    def matches(self, listed: RemoteFile) -> bool:
        """Flushes the file to its disk, and checks it against its listing. Only large files have a SHA-256."""
        os.fsync(self._file.fileno())
        if not listed.is_named_by_sha256:
            return self.size == listed.size
        digest = hashlib.sha256()
        for position in range(0, self.size, _HASH_BLOCK_BYTES):
            digest.update(os.pread(self._file.fileno(), _HASH_BLOCK_BYTES, position))
        return digest.hexdigest() == listed.blob

    def close(self) -> None:
        with self._in_use:
            self._file.close()
