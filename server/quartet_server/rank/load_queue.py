"""The inspections, loads and parkings that the leading rank has begun on its loading thread, and not answered."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from quartet_server.rank.loader import Loader
from quartet_server.wire.rank_messages import InspectAdapter, InspectModel, LoadAdapter, LoadModel, Outcome, ParkModel

FOLLOWER_POLL_SECONDS = 0.02
"""How often the leader asks whether the other ranks have read their shards. They speak only when they are asked."""

Task = InspectModel | InspectAdapter | LoadModel | LoadAdapter | ParkModel


class _Begun(NamedTuple):
    command: Task
    inspection: Future[Any] | None
    """None for a load, whose result the loader keeps."""


class LoadQueue:
    """Only the inference thread uses it. `wake` makes that thread call `finished`.

    A queue takes either `LoadAdapter` alone, or all the other tasks, since each has its own thread.
    """

    def __init__(self, loader: Loader, wake: Callable[[], None], of_adapters: bool = False) -> None:
        self._loader = loader
        self._committer = loader.adapters if of_adapters else loader
        self._wake = wake
        self._begun: deque[_Begun] = deque()
        self._first_since = 0.0
        """When the oldest task's turn came. The time for which it waited behind others is not held against it."""
        self._poll: threading.Timer | None = None

    def begin(self, command: Task) -> None:
        if not self._begun:
            self._first_since = time.monotonic()
        inspection: Future[Any] | None = None
        if isinstance(command, InspectModel):
            inspection = self._loader.inspect(command.entry, command.folder)
        elif isinstance(command, InspectAdapter):
            inspection = self._loader.inspect_adapter(command.entry, command.model_folder, command.folder)
        elif isinstance(command, LoadAdapter):
            self._loader.adapters.begin_load(command.model, command.folder, command.fingerprint, on_read=self._wake)
        elif isinstance(command, ParkModel):
            self._loader.begin_parking(command.model, on_read=self._wake)
        else:
            self._loader.begin_load(command.entry, command.folder, command.fingerprint, on_read=self._wake)
        if inspection:
            inspection.add_done_callback(lambda _: self._wake())
        self._begun.append(_Begun(command, inspection))

    def finished(self) -> Iterator[tuple[int, Outcome]]:
        """Commits the loads that every rank has read, and yields the id and the answer of each task that is over."""
        while self._begun:
            command, inspection = self._begun[0]
            if inspection and not inspection.done():
                return
            outcome = inspection.result() if inspection else self._commit()
            if outcome is None:
                return
            self._begun.popleft()
            self._first_since = time.monotonic()
            yield command.id, outcome

    def check_progress(self) -> None:
        """Raises if a task has hung, on any rank. A thread cannot be stopped, so only a restart ends it."""
        if not self._begun:
            return
        command = self._begun[0].command
        if time.monotonic() - self._first_since > command.limit_seconds:
            task = f"Parking {command.model}" if isinstance(command, ParkModel) else f"Reading {command.folder}"
            raise TimeoutError(f"{task} has taken over {command.limit_seconds:g} seconds.")

    def _commit(self) -> Outcome | None:
        if not self._committer.has_read():
            return None
        outcome = self._committer.commit_load()
        if outcome is None:
            if self._poll:
                self._poll.cancel()
            self._poll = threading.Timer(FOLLOWER_POLL_SECONDS, self._wake)
            self._poll.start()
        return outcome
