"""One request to a model and its response, with every error in OpenAI's shape."""

import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quartet_server.contract.limits import Limits
from quartet_server.gateway import timeline
from quartet_server.gateway.http.body import read_body, take_json
from quartet_server.gateway.http.limits import Intake
from quartet_server.gateway.http.validation import Fields
from quartet_server.gateway.metrics import Metrics
from quartet_server.runtime import logs, tracing
from quartet_server.runtime.responses import LeasedResponse
from quartet_server.wire.errors import ServingError

RETRY_AFTER_SECONDS = 2
CLIENT_LEFT = 499

EVENTS = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx ingress collects the events and sends them in lumps
]

F = TypeVar("F", bound=Fields)

_log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


class Exchange:
    count: Callable[[int], None]
    """Told of further bytes that the request makes the gateway hold."""

    def __init__(self, request: Request, send: Send, metrics: Metrics, limits: Limits) -> None:
        self.headers = request.headers
        self.body = bytearray()
        self.metrics = metrics
        self.limits = limits
        self.timeline = timeline.Timeline()
        self.model = ""
        """The label for the metrics. Set it only to a name that the catalog has."""
        self.status = CLIENT_LEFT
        self._id = (logs.REQUEST_ID_HEADER.encode(), logs.adopt_request_id(request.headers).encode())
        self._send = send
        self._streaming: str | None = None
        """The media type."""

    @property
    def seconds(self) -> float:
        return self.timeline.seconds

    def parse(self, kind: type[F]) -> F:
        """A large body takes a while, so call it in a thread."""
        return kind.parse(take_json(self.body, self.limits.json_depth), self.limits)

    async def respond(self, response: Response) -> None:
        self.status = response.status_code
        await self._send(
            {"type": "http.response.start", "status": self.status, "headers": [*response.raw_headers, self._id]}
        )
        await self._send({"type": "http.response.body", "body": response.body})

    async def stream(self, data: bytes, media_type: str = EVENTS) -> None:
        if not self._streaming:
            self._streaming = media_type
            headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS, self._id]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_stream(self, data: bytes, status: int = 200) -> None:
        await self.stream(b"")
        self.status = status
        await self._send({"type": "http.response.body", "body": data})

    async def fail(self, error: Exception) -> None:
        response = error_response(error)
        if self._streaming == EVENTS:  # clients take a stream that only closes for one that has finished
            await self.end_stream(b"data: %b\n\n" % bytes(response.body), response.status_code)
        elif self._streaming:  # a sound file has no place for an error. Left unfinished, the response is one.
            self.status = response.status_code
        else:
            await self.respond(response)


class ExchangeResponse(Response):
    """Reads the body, and then runs `handle` for as long as the client stays."""

    def __init__(
        self, route: str, metrics: Metrics, intake: Intake, handle: Callable[[Exchange], Awaitable[None]]
    ) -> None:
        super().__init__()
        self._route = route
        self._metrics = metrics
        self._intake = intake
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        exchange = Exchange(request, send, self._metrics, self._intake.limits)
        timeline.current.set(exchange.timeline)
        fields: dict[str, Any] = {"route": self._route}
        with tracing.serving(self._route, request.headers, fields):
            try:
                await self._answer(request, exchange, send)
            finally:
                fields |= {"model": exchange.model, "status": exchange.status}
                self._count(exchange)
        logs.requests.info("A request ended.", extra={"fields": fields | {"seconds": round(exchange.seconds, 3)}})

    async def _answer(self, request: Request, exchange: Exchange, send: Send) -> None:
        try:
            with self._intake.request() as exchange.count, self._metrics.open.track_inprogress():
                exchange.body = await read_body(request, exchange.count, exchange.limits.body_bytes)
                await LeasedResponse(lambda _: self._handle(exchange))(request.scope, request.receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ServingError):
                _log.exception("A %s request failed", self._route)
            traceback.clear_frames(error.__traceback__)  # they hold the request's files, in a cycle with the error
            await exchange.fail(error)

    def _count(self, exchange: Exchange) -> None:
        self._metrics.requests.labels(self._route, exchange.model, exchange.status).inc()
        if exchange.status == 200:
            self._metrics.duration.labels(self._route, exchange.model).observe(exchange.seconds)
            for span in exchange.timeline.spans:
                self._metrics.stages.labels(span["model"] or exchange.model, span["stage"]).observe(
                    span["end"] - span["start"]
                )


def event(content: object) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    if not isinstance(error, ServingError):
        error = ServingError(500, "The gateway failed. Its log has the cause.")
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    response = json_response({"error": fields}, error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    return response
