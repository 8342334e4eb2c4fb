"""One HTTP request to a model and its response: reading the body, streaming, failing, and counting how it ended."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.http.body import measure_json, take_form, take_json
from quartet_server.gateway.http.fetch import Fetcher, Link
from quartet_server.gateway.http.limits import REQUEST_BYTES, RequestLimiter
from quartet_server.gateway.http.responses import ErrorBody, error_response, for_client, sse_event
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.pools import parsing
from quartet_server.runtime import logs, tracing
from quartet_server.runtime.responses import LeasedResponse
from quartet_server.wire.errors import ServingError

CLIENT_LEFT = 499  # nginx's status for a request whose client did not wait for the end
INLINE_BYTES = 2 << 10  # a body this small is parsed sooner than a thread is woken
_SLICE_BYTES = 256 << 10

EVENT_STREAM = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx ingress collects the events and sends them in lumps
]

Body = TypeVar("Body", bound=RequestSchema)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HttpServices:
    """What the exchanges of every dialect share."""

    metrics: GatewayMetrics
    limiter: RequestLimiter
    fetcher: Fetcher


class Exchange:
    """What a route reads its request from and writes its response to. Pipelines get only its `context`."""

    def __init__(
        self, request: Request, send: Send, services: HttpServices, memory: MemoryAccount, error_body: ErrorBody
    ) -> None:
        self.headers = request.headers
        self.body = bytearray()
        self.context = RequestContext.begin(
            logs.adopt_request_id(request.headers), services.limiter.limits, memory, policy_of(request)
        )
        self.model = ""
        """The label for the metrics. Set it only to a name that the catalog has."""
        self.status = CLIENT_LEFT
        self.error_events: Callable[[ServingError], bytes] = lambda error: sse_event(error_body(error))
        """Makes the last events of a stream that fails. A dialect whose events have names sets its own."""
        self._error_body = error_body
        self._send = send
        self._fetcher = services.fetcher
        self._limiter = services.limiter
        self._size = 0
        """The bytes of the body, and of the files that have been fetched."""
        self._stream_type: str | None = None
        """The media type, once a stream's headers have been sent."""

    def accept(self, body: bytearray) -> None:
        """Takes the body, for which `RequestLimiter.read_body` has set memory aside."""
        self.body = body
        self._size = len(body)

    async def read(self, schema: type[Body]) -> Body:
        """Parses the JSON body. What that takes is charged first, and from then on only what the values hold."""
        size = len(self.body)
        cost = measure_json(self.body) if size <= INLINE_BYTES else await parsing.run(size, measure_json, self.body)
        self._hold(len(self.body) + cost.kept + cost.passing)
        request = self._parse(schema) if size <= INLINE_BYTES else await parsing.run(size, self._parse, schema)
        self._hold(cost.kept)
        return request

    async def read_form(self, contents: str) -> dict[str, Any]:
        """Parses a form as `take_form` does. From then on, the request is charged for one copy of it."""
        form = await take_form(self.headers, self.body, contents)
        self._hold(self._size)
        return form

    def _hold(self, size: int) -> None:
        """Sets what the request is charged for its body, which is all that it holds so far."""
        memory = self.context.memory
        change = REQUEST_BYTES + size - memory.held
        if change > 0:
            memory.check(change, "The parsed body", status=413)
            memory.charge(change, "The parsed body")
        else:
            memory.release(-change)

    def _parse(self, schema: type[Body]) -> Body:
        limits = self.context.limits
        return schema.parse(take_json(self.body, limits.json_depth), limits)

    async def fetch(self, files: Iterable[Link], param: str) -> None:
        """Downloads the files that the request names by URL. They count toward its size."""

        async def count_bytes(size: int) -> None:
            self._size += size
            await self._limiter.charge_fetched(self.context.memory, size, self._size, param)

        links = list(files)
        if links:
            await self._fetcher.download(self.context, links, count_bytes, param)

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        headers = {logs.REQUEST_ID_HEADER: self.context.id} | self.context.policy.quota.headers(time.monotonic())
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    async def respond(self, response: Response) -> None:
        """Sends a whole response."""
        self.status = response.status_code
        headers = [*response.raw_headers, *self._own_headers()]
        await self._send({"type": "http.response.start", "status": self.status, "headers": headers})
        body = response.body
        # Each slice waits for the client, so the request stays charged for as long as the gateway holds its answer.
        for start in range(0, max(len(body), 1), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await self._send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def stream(self, data: bytes, media_type: str = EVENT_STREAM) -> None:
        """Sends part of a stream. The headers go with the first part, so an earlier error keeps its own status."""
        if not self._stream_type:
            self._stream_type = media_type
            headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS, *self._own_headers()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_stream(self, data: bytes, status: int = 200) -> None:
        """Sends a stream's last part. `status` is for the metrics and the log."""
        await self.stream(b"")
        self.status = status
        await self._send({"type": "http.response.body", "body": data})

    async def fail(self, error: ServingError) -> None:
        """Sends an error in whatever way is still open."""
        if self._stream_type == EVENT_STREAM:  # clients take a stream that only closes for one that has finished
            await self.end_stream(self.error_events(error), error.status)
        elif self._stream_type:  # a sound file has no place for an error. Left unfinished, the response is one.
            self.status = error.status
        else:
            await self.respond(error_response(error, self._error_body))


def exchange_route(
    path: str,
    name: str,
    documentation: Documentation,
    services: HttpServices,
    error_body: ErrorBody,
    handle: Callable[[Exchange], Awaitable[None]],
) -> HttpRoute:
    """Returns a POST route that puts a model to work. `name` is its label in metrics, logs and traces."""

    async def begin_exchange(_: Request) -> Response:
        return ExchangeResponse(name, services, error_body, handle)

    return HttpRoute(["POST"], path, begin_exchange, documentation=documentation, name=name)


class ExchangeResponse(Response):
    """Reads the body, and then runs `handle` for as long as the client stays."""

    def __init__(
        self,
        route_name: str,
        services: HttpServices,
        error_body: ErrorBody,
        handle: Callable[[Exchange], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._route_name = route_name
        self._services = services
        self._error_body = error_body
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        fields: dict[str, Any] = {"route": self._route_name}
        with self._services.limiter.memory.account() as memory:
            exchange = Exchange(request, send, self._services, memory, self._error_body)
            with tracing.serving(self._route_name, request.headers, fields):
                try:
                    await self._answer(request, exchange, send)
                finally:
                    exchange.body = bytearray()
                    fields |= {"model": exchange.model, "status": exchange.status}
                    self._count(exchange)
        context = exchange.context
        fields |= {"seconds": round(context.timeline.seconds, 3)}
        fields |= {f"{kind}_tokens": tokens for kind, tokens in context.usage.tokens.items()}
        fields |= {"audio_seconds": context.usage.audio_seconds} if context.usage.audio_seconds else {}
        fields |= {"caller": context.policy.caller.name} if context.policy.caller.name else {}
        logs.requests.info("A request ended.", extra={"fields": fields})

    async def _answer(self, request: Request, exchange: Exchange, send: Send) -> None:
        limiter = self._services.limiter
        try:
            exchange.context.policy.quota.admit(time.monotonic())
            with limiter.opened(), self._services.metrics.open.track_inprogress():
                exchange.accept(await limiter.read_body(request, exchange.context.memory))
                with limiter.admit():
                    await LeasedResponse(lambda _: self._handle(exchange))(request.scope, request.receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ServingError):
                _log.exception("A %s request failed", self._route_name)
            traceback.clear_frames(error.__traceback__)  # they hold the request's files, in a cycle with the error
            await exchange.fail(for_client(error))

    def _count(self, exchange: Exchange) -> None:
        metrics = self._services.metrics
        context = exchange.context
        timeline = context.timeline
        context.policy.quota.charge(context.usage.total_tokens, time.monotonic())
        metrics.count_usage(context.policy.caller.name, exchange.model, exchange.status, context.usage)
        metrics.requests.labels(self._route_name, exchange.model, exchange.status).inc()
        if exchange.status == 200:
            metrics.duration.labels(self._route_name, exchange.model).observe(timeline.seconds)
            for step in timeline.steps:
                metrics.stages.labels(step.model or exchange.model, step.stage).observe(step.end - step.start)
