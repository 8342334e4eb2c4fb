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

DEFAULT_BYTES = 256 << 20
DEFAULT_SHARE = 0.05  # of the pod's memory, if that is less
MOST_HELD_SHARE = 0.2
ENTRY_BYTES = 1024  # so that entries without embeddings, as of silence, are bounded too


class Entry:
    """One file. Its encoding belongs to no request, so it goes on for as long as any of them waits."""

    def __init__(self, model: str, encode: Callable[["Entry"], Awaitable[None]]) -> None:
        self.model = model
        self.embeddings: dict[str, Embedding] = {}
        self.holders = 0
        self.prepared: asyncio.Future[Prepared] = asyncio.get_running_loop().create_future()
        self.encoding = asyncio.ensure_future(encode(self))

    @property
    def size(self) -> int:
        return ENTRY_BYTES + sum(len(embedding.tensors) for embedding in self.embeddings.values())

    @property
    def failed(self) -> bool:
        return self.encoding.done() and (self.encoding.cancelled() or self.encoding.exception() is not None)

    async def description(self) -> Prepared:
        either: list[asyncio.Future[Any]] = [self.prepared, self.encoding]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.prepared.done():
            await self.encoding
        return self.prepared.result()

    async def done(self) -> None:
        await asyncio.shield(self.encoding)


class EmbeddingCache:
    def __init__(self, limit: int, most_held: int) -> None:
        self._limit = limit
        self._most_held = most_held
        self._held: dict[str, Entry] = {}
        self._idle: OrderedDict[str, Entry] = OrderedDict()
        self._idle_bytes: Counter[str] = Counter()
        self.hits = 0

    @property
    def idle(self) -> int:
        """In bytes, as is `held`."""
        return self._idle_bytes.total()

    def idle_of(self, model: str) -> int:
        return self._idle_bytes[model]

    def drop(self, model: str) -> int:
        """Frees those of its embeddings that no request holds, and returns their size."""
        self._idle = OrderedDict((key, entry) for key, entry in self._idle.items() if entry.model != model)
        return self._idle_bytes.pop(model, 0)

    @property
    def held(self) -> int:
        return sum(entry.size for entry in self._held.values())

    def get(self, key: str) -> Embedding | None:
        """An embedding's key is its file's, a dash, and its number."""
        file = key.rpartition("-")[0]
        entry = self._held.get(file) or self._idle.get(file)
        return entry.embeddings.get(key) if entry else None

    def require_room(self, own: Entry | None = None) -> None:
        if self.held - (own.size if own else 0) > self._most_held:
            raise overloaded("The encoder's memory is full of embeddings whose requests still wait.")

    @contextlib.contextmanager
    def hold(
        self, model: str, key: str, encode: Callable[[Entry], Awaitable[None]], *, keep: bool = True
    ) -> Iterator[Entry]:
        if entry := self._idle.pop(key, None):
            self._idle_bytes[entry.model] -= entry.size
        if (entry := entry or self._held.get(key)) and not entry.failed:
            self.hits += 1
        else:
            self.require_room()
            entry = Entry(model, encode)
        self._held[key] = entry
        entry.holders += 1
        try:
            yield entry
        finally:
            entry.holders -= 1
            if not entry.holders:
                self._let_go(key, entry, keep)

    def _let_go(self, key: str, entry: Entry, keep: bool) -> None:
        useless = entry.encoding.cancel() or entry.failed
        if self._held.get(key) is not entry:  # it failed, and another has taken its place
            return
        del self._held[key]
        if keep and not useless and entry.size <= self._limit:
            self._idle[key] = entry
            self._idle_bytes[entry.model] += entry.size
        while self.idle > self._limit:
            _, oldest = self._idle.popitem(last=False)
            self._idle_bytes[oldest.model] -= oldest.size


def embedding_caches(settings: WorkerSettings, budget: int) -> dict[Role, EmbeddingCache]:
    default = min(DEFAULT_BYTES, int(budget * DEFAULT_SHARE))
    limits = {
        role: it.embedding_cache_bytes for role, it in settings.stages.items() if role in (Role.VISUAL, Role.AUDIO)
    }
    most_held = int(budget * MOST_HELD_SHARE)
    return {role: EmbeddingCache(default if limit is None else limit, most_held) for role, limit in limits.items()}
