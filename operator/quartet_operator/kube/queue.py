"""A work queue like controller-runtime's: the passes over one key run one at a time, and different keys run at once."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from quartet_server.contract.backoff import Backoff

KeyT = TypeVar("KeyT", bound=Hashable)

Reconcile = Callable[[bool], Awaitable[float | None]]
"""Runs one pass. It is told whether anything may have changed since the last pass, and returns the seconds until the
next one, or None if it needs no more."""

RETRY_BACKOFF = Backoff(first_seconds=0.5, longest_seconds=30)

logger = logging.getLogger(__name__)


@dataclass
class _KeyState:
    last_pass_at: float
    """When the key's last pass ended, or when the key was added if none has."""
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class KeyedQueue(Generic[KeyT]):
    """Runs a pass over a key when the key is woken, when its last pass asked for another, and after a failed pass.

    Each key has a task, and a `Reconcile` of its own from `new_reconciler`, until one of its passes returns None.
    """

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        new_reconciler: Callable[[KeyT], Reconcile],
        concurrency: int = 8,
        backoff: Backoff = RETRY_BACKOFF,
    ) -> None:
        self._tasks = tasks
        self._new_reconciler = new_reconciler
        self._slots = asyncio.Semaphore(concurrency)
        self._backoff = backoff
        self._states: dict[KeyT, _KeyState] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._clock = asyncio.get_running_loop().time

    def wake(self, key: KeyT) -> None:
        """Asks for a pass over the key. However often this is called during a pass, one more follows that pass."""
        if key not in self._states:
            self._states[key] = _KeyState(self._clock())
            task = self._tasks.create_task(self._run(key, self._states[key]))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        self._states[key].woken.set()

    def close(self) -> None:
        """Cancels the task of every key."""
        for task in self._running:
            task.cancel()

    def oldest_pass_age(self) -> float:
        """The most seconds that any key has gone without ending a pass, whether the pass succeeded or failed."""
        return max((self._clock() - state.last_pass_at for state in self._states.values()), default=0)

    async def _run(self, key: KeyT, state: _KeyState) -> None:
        reconcile = self._new_reconciler(key)
        failures = 0
        while True:
            try:
                async with self._slots:
                    changed = state.woken.is_set()
                    state.woken.clear()
                    delay = await reconcile(changed)
            except Exception as error:
                failures += 1
                retry_delay = self._backoff.after(failures)
                logger.warning("A pass over %s failed; trying again in %g s: %r", key, retry_delay, error)
                state.last_pass_at = self._clock()
                await asyncio.sleep(retry_delay)
                state.woken.set()  # the failed pass may have missed a change
                continue
            failures = 0
            state.last_pass_at = self._clock()
            if delay is None and not state.woken.is_set():
                del self._states[key]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await state.woken.wait()
