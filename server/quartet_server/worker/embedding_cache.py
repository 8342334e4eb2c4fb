"""The embeddings of one encoder stage: held for other pods to pull, and then kept for files that come again."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.wire.errors import overloaded
from quartet_server.wire.messages import Embedding, Prepared

# Unless the spec gives a size, idle embeddings may take this many bytes, or this share of the pod's memory if less.
DEFAULT_IDLE_BYTES = 256 << 20
DEFAULT_IDLE_SHARE = 0.05
MOST_HELD_SHARE = 0.2
"""The share of the pod's memory that held embeddings may take before new files are refused."""
ENTRY_BYTES = 1024
"""What a file counts for besides its embeddings, so that files with none, such as silence, are bounded too."""

FRESH_SECONDS = 1

EncodeFile = Callable[["CachedFile"], Awaitable[None]]
"""Runs the encoder on a file: it resolves the file's `prepared`, and then fills its `embeddings`."""


class CachedFile:
    """One image or recording. Its encoding belongs to no single request, and goes on for as long as any waits."""

    def __init__(self, model: str, encode: EncodeFile) -> None:
        self.model = model
        self.embeddings: dict[str, Embedding] = {}
        self.holders = 0
        self.prepared: asyncio.Future[Prepared] = asyncio.get_running_loop().create_future()
        self.encoding = asyncio.ensure_future(encode(self))
        self.is_fresh = True
        """Whether it is being encoded, or was a moment ago."""
        self.encoding.add_done_callback(lambda task: task.get_loop().call_later(FRESH_SECONDS, self._go_stale))

    def _go_stale(self) -> None:
        self.is_fresh = False

    @property
    def size(self) -> int:
        return ENTRY_BYTES + sum(len(embedding.tensors) for embedding in self.embeddings.values())

    @property
    def failed(self) -> bool:
        return self.encoding.done() and (self.encoding.cancelled() or self.encoding.exception() is not None)

    async def wait_until_prepared(self) -> Prepared:
        """Returns the file's description once it has been read, or raises the error that came first."""
        either: list[asyncio.Future[Any]] = [self.prepared, self.encoding]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.prepared.done():
            await self.encoding
        return self.prepared.result()

    async def wait_until_encoded(self) -> None:
        await asyncio.shield(self.encoding)


class EmbeddingCache:
    """Files by key. A file is *held* while some request has it, and is then *idle* until newer files push it out."""

    def __init__(self, most_idle_bytes: int, most_held_bytes: int) -> None:
        self._most_idle_bytes = most_idle_bytes
        self._most_held_bytes = most_held_bytes
        self._held: dict[str, CachedFile] = {}
        self._idle: OrderedDict[str, CachedFile] = OrderedDict()  # the least recently used comes first
        self._idle_bytes_by_model: Counter[str] = Counter()
        self.hits = 0

    @property
    def held_bytes(self) -> int:
        return sum(file.size for file in self._held.values())

    @property
    def idle_bytes(self) -> int:
        return self._idle_bytes_by_model.total()

    def idle_bytes_of(self, model: str) -> int:
        return self._idle_bytes_by_model[model]

    def drop(self, model: str) -> int:
        """Frees the model's idle embeddings, and returns their size."""
        self._idle = OrderedDict((key, file) for key, file in self._idle.items() if file.model != model)
        return self._idle_bytes_by_model.pop(model, 0)

    def get(self, key: str) -> Embedding | None:
        """Finds one embedding. Its key is its file's key, a dash, and its number in that file."""
        file_key = key.rpartition("-")[0]
        file = self._held.get(file_key) or self._idle.get(file_key)
        return file.embeddings.get(key) if file else None

    def is_fresh(self, key: str) -> bool:
        """Tells whether a request holds this embedding's file, and that is being encoded or was a moment ago."""
        file = self._held.get(key.rpartition("-")[0])
        return file is not None and file.is_fresh

    def require_room(self, besides: CachedFile | None = None) -> None:
        """Raises if the held files take too much memory. The file `besides` does not count against itself."""
        exempt_bytes = besides.size if besides else 0
        if self.held_bytes - exempt_bytes > self._most_held_bytes:
            raise overloaded("The encoder's memory is full of embeddings whose requests still wait.")

    @contextlib.contextmanager
    def hold(self, model: str, key: str, encode: EncodeFile, *, keep: bool = True) -> Iterator[CachedFile]:
        """Holds the file with this key until the block is left, and starts `encode` unless the cache has it.

        With `keep` false, the file is dropped as soon as nobody holds it.
        """
        file = self._idle.pop(key, None)
        if file:
            self._idle_bytes_by_model[file.model] -= file.size
        else:
            file = self._held.get(key)
        if file and not file.failed:
            self.hits += 1
        else:
            self.require_room()
            file = CachedFile(model, encode)
        self._held[key] = file
        file.holders += 1
        try:
            yield file
        finally:
            file.holders -= 1
            if not file.holders:
                self._make_idle(key, file, keep)

    def _make_idle(self, key: str, file: CachedFile, keep: bool) -> None:
        was_unfinished = file.encoding.cancel()
        complete = not was_unfinished and not file.failed
        if self._held.get(key) is not file:  # it failed, and a new try has taken its key
            return
        del self._held[key]
        if keep and complete and file.size <= self._most_idle_bytes:
            self._idle[key] = file
            self._idle_bytes_by_model[file.model] += file.size
        while self.idle_bytes > self._most_idle_bytes:
            _, oldest = self._idle.popitem(last=False)
            self._idle_bytes_by_model[oldest.model] -= oldest.size


def embedding_caches(settings: WorkerSettings, budget: int) -> dict[Role, EmbeddingCache]:
    """A cache for each encoder stage that runs in a pod with this memory budget."""
    default_idle_bytes = min(DEFAULT_IDLE_BYTES, int(budget * DEFAULT_IDLE_SHARE))
    most_held_bytes = int(budget * MOST_HELD_SHARE)
    caches: dict[Role, EmbeddingCache] = {}
    for role, stage in settings.stages.items():
        if role in (Role.VISUAL, Role.AUDIO):
            idle_bytes = default_idle_bytes if stage.embedding_cache_bytes is None else stage.embedding_cache_bytes
            caches[role] = EmbeddingCache(idle_bytes, most_held_bytes)
    return caches
