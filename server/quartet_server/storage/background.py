"""The thread on which a pod's downloads run, so that they delay no request and do not keep the pod from exiting."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DownloadThread:
    """An event loop on a daemon thread. Its blocking calls share no pool with each other or with the pod."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonThreads())
        threading.Thread(target=self._loop.run_forever, name="downloads", daemon=True).start()

    async def run(self, work: Coroutine[None, None, T]) -> T:
        """Runs `work` on the thread. Cancelling the caller cancels it."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def run_later(self, seconds: float, work: Callable[[], object]) -> None:
        """Runs `work` on the thread, if the pod still lives by then."""
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, work)


class _DaemonThreads(ThreadPoolExecutor):
    """Gives each blocking call a thread that Python does not wait for at exit: a hub or a volume may hang.

    A download makes at most one such call for each of its open files, which bounds their number.
    """

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        threading.Thread(target=_settle, args=(future, partial(function, *arguments, **options)), daemon=True).start()
        return future


def _settle(future: Future[Any], work: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
