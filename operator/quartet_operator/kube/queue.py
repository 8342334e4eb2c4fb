"""A keyed queue: each key's passes run one at a time, when it is woken and when its last pass asked for another."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

Pass = Callable[[bool], Awaitable[float | None]]
"""Told whether anything may have changed since the last pass. Returns the seconds to the next, or None for never."""

logger = logging.getLogger(__name__)


@dataclass
class _Entry:
    last_pass: float
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class KeyedQueue(Generic[K]):
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        new_pass: Callable[[K], Pass],
        concurrency: int = 8,
        retry_seconds: tuple[float, float] = (0.5, 30),
    ) -> None:
        self._tasks = tasks
        self._new_pass = new_pass
        self._slots = asyncio.Semaphore(concurrency)
        self._retry_seconds = retry_seconds
        self._entries: dict[K, _Entry] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._clock = asyncio.get_running_loop().time

    def wake(self, key: K) -> None:
        """However often this is called during a pass, one more follows it."""
        if key not in self._entries:
            self._entries[key] = _Entry(self._clock())
            task = self._tasks.create_task(self._run(key, self._entries[key]))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        self._entries[key].woken.set()

    def close(self) -> None:
        for task in self._running:
            task.cancel()

    def oldest_pass_age(self) -> float:
        """Seconds since the key that has waited longest finished a pass, well or badly."""
        return max((self._clock() - entry.last_pass for entry in self._entries.values()), default=0)

    async def _run(self, key: K, entry: _Entry) -> None:
        one_pass = self._new_pass(key)
        first_retry, last_retry = self._retry_seconds
        retry = first_retry
        while True:
            try:
                async with self._slots:
                    changed = entry.woken.is_set()
                    entry.woken.clear()
                    delay = await one_pass(changed)
            except Exception as error:
                logger.warning("A pass over %s failed; trying again in %g s: %r", key, retry, error)
                entry.last_pass = self._clock()
                await asyncio.sleep(retry)
                entry.woken.set()
                retry = min(2 * retry, last_retry)
                continue
            entry.last_pass, retry = self._clock(), first_retry
            if delay is None and not entry.woken.is_set():
                del self._entries[key]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await entry.woken.wait()
