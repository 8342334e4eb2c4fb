"""One request, or one load, on a replica's ranks, as the pod's HTTP process sees it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import TypeVar

from quartet_server.wire.engine_events import failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Command, Outcome

EventT = TypeVar("EventT", bound=Outcome)


class Job:
    """Commands go to the ranks through `send`, and the events that carry the job's id come back through `next`."""

    def __init__(self, job_id: int, send: Callable[[Command], None]) -> None:
        self.id = job_id
        self.send = send
        self.events: asyncio.Queue[Outcome] = asyncio.Queue()
        self.model: str | None = None
        """The model that a request runs on. None for the pod's own jobs, such as loads."""
        self.claimant = ""
        """The request that the job works for, as in `Claim`."""
        self.pausable = False
        """The job is a generation that the gateway sends again if it ends with `Paused`."""
        self.extra_stall_seconds = 0.0
        """How much longer than the stall limit the job may keep the inference thread."""

    async def next(self, *expected: type[EventT]) -> EventT:
        """The job's next event, which must be of an expected type. A `Failure` is raised as the error that it holds."""
        event = await self.events.get()
        if isinstance(event, Failure):
            raise event.error()
        if not isinstance(event, expected):
            raise ServingError(500, f"The engine sent {type(event).__name__} out of turn.")
        return event

    @contextlib.contextmanager
    def in_background(self, work: Coroutine[None, None, None]) -> Iterator[None]:
        """Runs `work` until the block is left. If it fails, `next` raises its error."""

        def report_failure(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error:
                self.events.put_nowait(failure(error))

        task = asyncio.create_task(work)
        task.add_done_callback(report_failure)
        try:
            yield
        finally:
            task.cancel()
