"""One request, or one load, on a replica's ranks, as the pod's HTTP process sees it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import TypeVar

from quartet_server.contract.roles import Role
from quartet_server.wire.claim import UNNAMED, Claim
from quartet_server.wire.engine_events import Admitted, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.joining import can_join, join
from quartet_server.wire.messages import Failure, Tokens
from quartet_server.wire.rank_messages import Close, Command, Outcome

EventT = TypeVar("EventT", bound=Outcome)


class Job:
    """Commands go to the ranks through `send`, and the events that carry the job's id come back through `next`."""

    def __init__(self, job_id: int, send: Callable[[Command], None]) -> None:
        self.id = job_id
        self._send = send
        self._closed = False
        self._events: deque[Outcome] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self.model: str | None = None
        """The model that a request runs on. None for the pod's own jobs, such as loads."""
        self.stage: Role | None = None
        self.claimant = ""
        """The request that the job works for, as in `Claim`."""
        self.caller = UNNAMED
        self.isolated = False
        """The job has its replica to itself, since it may be what has crashed one."""
        self.admitted_at: float | None = None
        """When the rank let the request in, on the event loop's clock."""
        self.first_tokens_at: float | None = None
        self.extra_stall_seconds = 0.0
        """How much longer than the stall limit the job may keep the inference thread."""

    def assign(self, model: str, stage: Role, claim: Claim, isolated: bool) -> None:
        """Makes this the job of a client's request."""
        self.model = model
        self.stage = stage
        self.claimant = claim.claimant
        self.caller = claim.caller
        self.isolated = isolated

    def send(self, command: Command) -> None:
        """Sends a command to the ranks, unless the job is closed."""
        if not self._closed:
            self._send(command)

    def close(self) -> None:
        """Frees all that the job holds in the ranks."""
        self.send(Close(self.id))
        self._closed = True

    def put(self, event: Outcome) -> None:
        """Adds an event for `next`. Tokens join those that still wait, so that a busy process writes less often."""
        last = self._events[-1] if self._events else None
        if isinstance(last, Tokens) and isinstance(event, Tokens) and can_join(last, event):
            self._events[-1] = join(last, event)
        else:
            self._events.append(event)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def next(self, *expected: type[EventT]) -> EventT:
        """The job's next event, which must be of an expected type. A `Failure` is raised as the error that it holds."""
        while not self._events:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        event = self._events.popleft()
        if isinstance(event, Failure):
            raise event.error()
        if not isinstance(event, expected):
            raise ServingError(500, f"The engine sent {type(event).__name__} out of turn.")
        if self.first_tokens_at is None:
            if isinstance(event, Admitted):
                self.admitted_at = asyncio.get_running_loop().time()
            elif isinstance(event, Tokens):
                self.first_tokens_at = asyncio.get_running_loop().time()
        return event

    @contextlib.contextmanager
    def in_background(self, work: Coroutine[None, None, None]) -> Iterator[None]:
        """Runs `work` until the block is left. If it fails, `next` raises its error."""

        def report_failure(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error:
                self.put(failure(error))

        task = asyncio.create_task(work)
        task.add_done_callback(report_failure)
        try:
            yield
        finally:
            task.cancel()
