"""One request, or one load, in a group of ranks, as the pod's HTTP process sees it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import TypeVar

from quartet_server.wire.engine_events import failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Command, Outcome

E = TypeVar("E", bound=Outcome)


class Job:
    def __init__(self, job_id: int, send: Callable[[Command], None]) -> None:
        self.id = job_id
        self.send = send
        self.events: asyncio.Queue[Outcome] = asyncio.Queue()
        self.model: str | None = None
        """That a request runs on."""
        self.patience = 0.0
        """The seconds for which it may keep the inference thread, beyond what counts as a stall."""

    async def next(self, *expected: type[E]) -> E:
        event = await self.events.get()
        if isinstance(event, Failure):
            raise event.error()
        if not isinstance(event, expected):
            raise ServingError(500, f"The engine sent {type(event).__name__} out of turn.")
        return event

    @contextlib.contextmanager
    def beside(self, work: Coroutine[None, None, None]) -> Iterator[None]:
        """Runs `work` until the block is left. Its failure is the job's."""

        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.events.put_nowait(failure(error))

        (task := asyncio.create_task(work)).add_done_callback(report)
        try:
            yield
        finally:
            task.cancel()
