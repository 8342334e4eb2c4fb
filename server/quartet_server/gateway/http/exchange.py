"""One HTTP request to a model and its response: reading the body, streaming, and failing."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from quartet_server.gateway.accounting import CLIENT_LEFT
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.http.body import measure_json, take_form, take_json
from quartet_server.gateway.http.fetch import Fetcher, Link
from quartet_server.gateway.http.limits import REQUEST_BYTES, RequestLimiter
from quartet_server.gateway.http.responses import ErrorBody, error_response, sse_event
from quartet_server.gateway.http.validation import FORM, RequestSchema
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.pools import parsing
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.runtime import logs
from quartet_server.wire.errors import ServingError

INLINE_BYTES = 2 << 10  # a body this small is parsed sooner than a thread is woken
_SLICE_BYTES = 256 << 10

EVENT_STREAM = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx ingress collects the events and sends them in lumps
]

_TARGET_HEADERS = (b"content-type", b"content-length", b"retry-after", *(name for name, _ in _STREAM_HEADERS))
"""The headers of a relayed response that are passed on. Its rate limits are this gateway's, not the client's."""
_RELAYED = "relayed"

Body = TypeVar("Body", bound=RequestSchema)
T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class HttpServices:
    """What the exchanges of every dialect share."""

    metrics: GatewayMetrics
    limiter: RequestLimiter
    fetcher: Fetcher
    names: ModelNames


class Exchange:
    """What a route reads its request from and writes its response to. Pipelines get only its `context`."""

    def __init__(
        self, request: Request, send: Send, services: HttpServices, memory: MemoryAccount, error_body: ErrorBody
    ) -> None:
        self.headers = request.headers
        self.path = request.url.path
        self.values: dict[str, Any] = {}
        """The body as plain values, from `decode` until `read`."""
        self.context = RequestContext.begin(
            logs.adopt_request_id(request.headers), services.limiter.limits, memory, policy_of(request)
        )
        self.model = ""
        """The label for the metrics, which is always a name from the settings."""
        self.alias = ""
        self.status = CLIENT_LEFT
        self.error_events: Callable[[ServingError], bytes] = lambda error: sse_event(error_body(error))
        """Makes the last events of a stream that fails. A dialect whose events have names sets its own."""
        self._error_body = error_body
        self.send = send
        self._names = services.names
        self._fetcher = services.fetcher
        self._limiter = services.limiter
        self._parsed_size = 0
        self._size = 0
        """The bytes of the body, and of the files that have been fetched."""
        self._stream_type: str | None = None
        """The media type, once a stream's headers have been sent."""

    @property
    def has_begun(self) -> bool:
        """Whether the client has been sent part of a response."""
        return self._stream_type is not None

    async def decode(self, body: bytearray, schema: type[RequestSchema]) -> None:
        """Turns the body, for which `RequestLimiter.read_body` has set memory aside, into `values`.

        What that takes is charged first.
        """
        self._size = len(body)
        if schema.MEDIA_TYPE == FORM:
            self._parsed_size = len(body)
            self.values = await take_form(self.headers, body)
            return
        cost = await self.work_on_body(measure_json, body)
        self._parsed_size = cost.kept
        self._hold(len(body) + cost.kept + cost.passing)
        self.values = await self.work_on_body(take_json, body, self.context.limits.json_depth)

    async def read(self, schema: type[Body]) -> Body:
        """Validates the values, and checks that the caller may use the model that they name.

        From then on, the request is charged only for what it still holds of them.
        """
        request = await self.work_on_body(schema.parse, self.values, self.context.limits)
        name = self.values.get("model")
        self.values = {}
        self._hold(self._parsed_size)
        if not self.alias:
            if name is None:
                message = "`model` is required, unless there is only one."
                raise ServingError(400, message, code="missing_required_parameter", param="model")
            self._names.check(name, self.context.policy)
            self.model = name
        return request

    async def work_on_body(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a function whose time grows with the body, on a thread unless that is small."""
        if self._size <= INLINE_BYTES:
            return work(*args, **kwargs)
        return await parsing.run(self._size, work, *args, **kwargs)

    def _hold(self, size: int) -> None:
        """Sets what the request is charged for its body, which is all that it holds so far."""
        memory = self.context.memory
        change = REQUEST_BYTES + size - memory.held
        if change > 0:
            memory.check(change, "The parsed body", status=413)
            memory.charge(change, "The parsed body")
        else:
            memory.release(-change)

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
        await self.send({"type": "http.response.start", "status": self.status, "headers": headers})
        body = response.body
        # Each slice waits for the client, so the request stays charged for as long as the gateway holds its answer.
        for start in range(0, max(len(body), 1), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await self.send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def stream(self, data: bytes, media_type: str = EVENT_STREAM) -> None:
        """Sends part of a stream. The headers go with the first part, so an earlier error keeps its own status."""
        if not self._stream_type:
            self._stream_type = media_type
            headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS, *self._own_headers()]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        if data:
            await self.send({"type": "http.response.body", "body": data, "more_body": True})

    async def begin_relayed(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Begins a response that another gateway has made. Its body follows as a stream's does."""
        self._stream_type = _RELAYED
        kept = [(name, value) for name, value in headers if name in _TARGET_HEADERS]
        await self.send({"type": "http.response.start", "status": status, "headers": [*kept, *self._own_headers()]})

    async def end_stream(self, data: bytes, status: int = 200) -> None:
        """Sends a stream's last part. `status` is for the metrics and the log."""
        await self.stream(b"")
        self.status = status
        await self.send({"type": "http.response.body", "body": data})

    async def fail(self, error: ServingError) -> None:
        """Sends an error in whatever way is still open."""
        if self._stream_type == EVENT_STREAM:  # clients take a stream that only closes for one that has finished
            await self.end_stream(self.error_events(error), error.status)
        elif self._stream_type:  # a sound file or a relayed body has no place for one, and is left unfinished
            self.status = error.status
        else:
            await self.respond(error_response(error, self._error_body))
