"""The requests that a session makes of the workers. Each is counted as one over HTTP is, unless it is thrown away."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from quartet_server.gateway.accounting import CLIENT_LEFT, Ending, account_for
from quartet_server.gateway.callers import CallerPolicy
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.http.exchange import HttpServices
from quartet_server.gateway.http.responses import for_client
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.runtime import logs, tracing
from quartet_server.wire.errors import ServingError

SESSION_BYTES = 512 << 10
"""What an open session holds whatever it is sent: its tasks, its detector, and the events that wait for its client."""

T = TypeVar("T")

_log = logging.getLogger(__name__)


@dataclass
class SessionContext:
    """What all of one session's requests share."""

    dispatcher: Dispatcher
    services: HttpServices
    policy: CallerPolicy
    """It is renewed while the session lasts."""
    model: str
    alias: str = ""
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> asyncio.Task[T]:
        """Runs a coroutine for at most as long as the session lasts."""
        task = asyncio.create_task(work, context=context)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def new_request(self, memory: MemoryAccount | None = None) -> RequestContext:
        return RequestContext.begin(logs.request_id.get(), self.services.limiter.limits, memory, self.policy)

    def account_for(self, context: RequestContext, route: str, model: str, status: int, **log_fields: object) -> None:
        ending = Ending(route, model, self.alias if model == self.model else "", status)
        account_for(self.services.metrics, context, ending, **log_fields)


class Work(Generic[T]):
    """One request, which begins at once. Its task gives a result or an error, and raises neither."""

    def __init__(
        self, session: SessionContext, route: str, model: str, run: Callable[[RequestContext], Awaitable[T]]
    ) -> None:
        self._session = session
        self._route = route
        self._model = model
        memory = MemoryAccount(session.services.limiter.memory)
        variables = contextvars.copy_context()
        self.context = variables.run(session.new_request, memory)
        self.task: asyncio.Task[T | ServingError] = session.spawn(self._run(run), variables)
        self.task.add_done_callback(lambda _: memory.close())

    async def _run(self, run: Callable[[RequestContext], Awaitable[T]]) -> T | ServingError:
        fields = {"route": self._route, "model": self._model, "status": CLIENT_LEFT}
        with tracing.serving(self._route, tracing.onward_headers(), fields):
            try:
                result = await run(self.context)
            except Exception as error:
                if not isinstance(error, ServingError):
                    _log.exception("A %s request failed", self._route)
                told = for_client(error)
                fields["status"] = told.status
                return ServingError(told.status, told.message, code=told.code, param=told.param)  # without its frames
            fields["status"] = 200
            return result

    def count(self, status: int, **log_fields: object) -> None:
        self._session.account_for(self.context, self._route, self._model, status, **log_fields)
