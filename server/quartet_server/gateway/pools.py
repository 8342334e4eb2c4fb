"""The threads on which requests do what would hold up the event loop.

Each kind of work has a pool of its own, so that no kind can take the threads that another needs. A pool has a lane for
each size of work, so that small work never waits for large. Work lasts only as long as its request: what has not begun
is dropped, and what has begun ends at its next `stop_if_abandoned`.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

SMALL_BYTES = 16 << 10
MEDIUM_BYTES = 512 << 10


class AbandonedError(BaseException):
    """Nobody waits for this work any more. Like `CancelledError`, it passes through `except Exception`."""


class _Job(Generic[T]):
    """One call, on its way to a thread or running there."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.work: Callable[[], T] | None = work
        """None once the job is abandoned, so that its place in a queue keeps none of its request's memory."""

    def run(self) -> T:
        work = self.work
        if work is None:
            raise AbandonedError
        _current_job.set(self)
        return work()


_current_job: contextvars.ContextVar[_Job[Any]] = contextvars.ContextVar("current_job")


def stop_if_abandoned() -> None:
    """Ends the work on this thread if its request has ended. Long work calls this between two pieces."""
    job = _current_job.get(None)
    if job is not None and job.work is None:
        raise AbandonedError


class WorkPool:
    """The threads for one kind of work. They are started when they are first needed."""

    def __init__(self, name: str) -> None:
        self._small = ThreadPoolExecutor(2, thread_name_prefix=f"{name}-small")
        self._medium = ThreadPoolExecutor(2, thread_name_prefix=f"{name}-medium")
        # Large work takes several times its size in memory, so it is done one at a time.
        self._large = ThreadPoolExecutor(1, thread_name_prefix=f"{name}-large")

    async def run(self, size: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` on a thread, with this task's context. `size` is about how many bytes it has to go through."""
        job = _Job(partial(work, *args, **kwargs))
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._lane(size), contextvars.copy_context().run, job.run)
        finally:
            job.work = None

    def _lane(self, size: int) -> ThreadPoolExecutor:
        if size <= SMALL_BYTES:
            return self._small
        return self._medium if size <= MEDIUM_BYTES else self._large


parsing = WorkPool("parsing")
"""Reading and validating bodies."""
prompts = WorkPool("prompts")
"""Rendering chat templates, and tokenising prompts."""
grammars = WorkPool("grammars")
"""Writing grammars from schemas."""
scoring = WorkPool("scoring")
"""Tokenising the inputs of embedders, rerankers and classifiers."""
hashing = WorkPool("hashing")
"""Hashing files."""
audio = WorkPool("audio")
"""Coding speech as sound files."""
