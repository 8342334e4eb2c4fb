"""The adapters of one model that one replica has in memory. The least recently used gives way to the next."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class _Slot:
    loading: asyncio.Task[int]
    """It gives the adapter's bytes."""
    requests: int = 0

    @property
    def nbytes(self) -> int:
        has_loaded = self.loading.done() and not self.loading.cancelled() and not self.loading.exception()
        return self.loading.result() if has_loaded else 0

    @property
    def is_idle(self) -> bool:
        return not self.requests and self.loading.done()


class LoadedAdapters:
    """It knows adapters by their fingerprints. One that a request holds is never unloaded."""

    def __init__(self, unload: Callable[[str], None]) -> None:
        self._unload = unload
        self._slots: dict[str, _Slot] = {}
        """The least recently used comes first."""
        self._turn = asyncio.Lock()
        """The requests that need a slot take turns."""
        self._leaving: str | None = None
        """While every slot is in use, this adapter takes no new request, so that the one whose turn it is gets in."""
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots.values())

    @property
    def idle_bytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots.values() if slot.is_idle)

    def drop_idle(self) -> None:
        for fingerprint in [fingerprint for fingerprint, slot in self._slots.items() if slot.is_idle]:
            self._drop(fingerprint)

    @contextlib.asynccontextmanager
    async def hold(self, fingerprint: str, most: int, load: Callable[[], Awaitable[int]]) -> AsyncIterator[None]:
        """Keeps the adapter loaded during the block, as one of at most so many. All who wait for a load share it."""
        if fingerprint not in self._slots or fingerprint == self._leaving:
            async with self._turn:
                if fingerprint not in self._slots:
                    await self._make_room(most)
                    self._slots[fingerprint] = _Slot(asyncio.create_task(self._load(fingerprint, load)))
        slot = self._slots[fingerprint]
        slot.requests += 1
        try:
            await asyncio.shield(slot.loading)
            yield
        finally:
            slot.requests -= 1
            if self._slots.get(fingerprint) is slot:
                self._slots[fingerprint] = self._slots.pop(fingerprint)
            self._changed.set()

    async def _load(self, fingerprint: str, load: Callable[[], Awaitable[int]]) -> int:
        try:
            return await load()
        except Exception:
            del self._slots[fingerprint]
            raise
        finally:
            self._changed.set()

    async def _make_room(self, most: int) -> None:
        try:
            while len(self._slots) >= most:
                idle = next((fingerprint for fingerprint, slot in self._slots.items() if slot.is_idle), None)
                if idle is not None:
                    self._drop(idle)
                    continue
                if self._leaving not in self._slots:
                    self._leaving = min(self._slots, key=lambda fingerprint: self._slots[fingerprint].requests)
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._leaving = None

    def _drop(self, fingerprint: str) -> None:
        del self._slots[fingerprint]
        self._unload(fingerprint)
        self._changed.set()
