"""The thread on which a rank reads models' files, while its inference thread goes on stepping.

What the two threads share, and how steps keep their pace:

| Shared | Remedy |
|---|---|
| The GIL | While a task runs, a thread that waits for the GIL gets it almost at once. |
| The garbage collector | It skips all that was imported, so a collection is short. |
| The native thread pool | Packing uses it only while no step does. Otherwise steps leave packing one core. |
| A GPU | Copies go through a stream of their own, and nothing here waits for the whole device. |
| The other ranks | A task never talks to them. |

The thread has the ordinary priority. With a lower one it would be set aside while it holds the GIL or the heap's lock,
and the kernels' threads, which the first task starts, would inherit that priority.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from quartet_server.kernels.transfer import beside_steps
from quartet_server.runtime import heap

T = TypeVar("T")

SWITCH_SECONDS = 0.0001
"""A step gives up the GIL at every kernel. By default, an import would keep it waiting for 5 ms at each."""
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()

_busy_threads: set[int] = set()


class LoadingThread:
    """Runs tasks one at a time, in order, and gives back the memory that each has left unused."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="load")

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self._executor.submit(self._run, task)

    def _run(self, task: Callable[[], T]) -> T:
        with _quick_switches(), torch.inference_mode(), beside_steps(self._device, "loads"):
            result = task()
            gc.collect()
            heap.trim()
        return result


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    """The setting is the process's, and adapters are read on a second such thread."""
    _busy_threads.add(threading.get_ident())
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        _busy_threads.discard(threading.get_ident())
        if not _busy_threads:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
