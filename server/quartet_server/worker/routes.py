"""A worker's HTTP routes: probes and metrics for anyone, and the rest for callers with the deployment's token.

The calls between pods are described in `wire.messages`, where each request class has its path.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Send

from quartet_server.contract.report import MEMORY_PATH, REPORT_PATH, MemoryOrder
from quartet_server.runtime import logs, tracing
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.runtime.responses import LeasedResponse
from quartet_server.wire import messages
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.engine_events import failure
from quartet_server.wire.frames import KEEPALIVE, KEEPALIVE_SECONDS, frame
from quartet_server.worker.handlers import SendReply
from quartet_server.worker.metrics import PodCollector
from quartet_server.worker.pod import Worker
from quartet_server.worker.profiling import Profiler

RequestT = TypeVar("RequestT", bound=messages.Request)


def create_app(pod: Worker, token: str) -> FastAPI:
    """The HTTP application of this pod."""
    app = FastAPI(openapi_url=None)
    metrics = prometheus_client.CollectorRegistry()
    metrics.register(PodCollector(pod))

    @app.get("/healthz")
    async def healthz() -> Response:
        return Response("ok")

    @app.get("/readyz")
    async def readyz() -> Response:
        return Response("ok") if pod.ready else Response("not ready", 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(prometheus_client.generate_latest(metrics), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def authorise(request: Request) -> None:
        if not has_bearer_token(request.headers, [token]):
            raise HTTPException(401, "This route needs the deployment's token.")

    private = APIRouter(dependencies=[Depends(authorise)])

    @private.get(REPORT_PATH)
    async def report() -> Response:
        return Response(pod.report().model_dump_json(), media_type="application/json")

    @private.post(MEMORY_PATH)
    async def memory(order: MemoryOrder) -> Response:
        return Response((await pod.obey(order)).model_dump_json(), media_type="application/json")

    _add_call(private, pod, messages.Warm, pod.handlers.warm)
    _add_call(private, pod, messages.Score, pod.handlers.score)
    _add_call(private, pod, messages.CardRequest, pod.handlers.card)
    _add_call(private, pod, messages.Encode, pod.handlers.encode)
    _add_call(private, pod, messages.Pull, pod.handlers.pull)
    _add_call(private, pod, messages.Prefill, pod.handlers.prefill)
    _add_call(private, pod, messages.Generate, pod.handlers.generate)
    _add_call(private, pod, messages.Speak, pod.handlers.speak)
    _add_call(private, pod, messages.Read, pod.handlers.read)
    _add_call(private, pod, messages.Profile, Profiler(pod.ranks.replicas).profile)
    app.include_router(private)
    return app


def _add_call(
    router: APIRouter,
    pod: Worker,
    request_type: type[RequestT],
    handle: Callable[[RequestT, SendReply], Awaitable[None]],
) -> None:
    """Adds the route of one request type. Its reply is a stream of frames, so an error is a frame too, under a 200."""
    decoder = msgspec.msgpack.Decoder(request_type)

    @router.post(request_type.PATH)
    async def call(request: Request) -> Response:
        try:
            message = decoder.decode(await request.body())
        except (msgspec.DecodeError, ClientDisconnect) as error:
            raise HTTPException(400, f"The body is not a {request_type.__name__}: {error}") from error

        async def respond(send: Send) -> None:
            async def write(body: bytes | bytearray) -> None:
                await send({"type": "http.response.body", "body": body, "more_body": True})

            async def keep_alive() -> None:
                while True:
                    await asyncio.sleep(KEEPALIVE_SECONDS)
                    await write(KEEPALIVE)

            current_claim.set(Claim.from_headers(request.headers))
            with pod.open_call(), _logged_and_traced(request_type.__name__.lower(), request, message) as fields:
                headers = [(b"content-type", b"application/octet-stream")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                keeping_alive = asyncio.create_task(keep_alive())
                try:
                    await handle(message, lambda reply: write(frame(reply)))
                except Exception as error:
                    last_reply = failure(error)
                    fields["status"] = last_reply.status
                    await write(frame(last_reply))
                finally:
                    keeping_alive.cancel()
                await send({"type": "http.response.body"})

        return LeasedResponse(respond)


@contextmanager
def _logged_and_traced(name: str, request: Request, message: messages.Request) -> Iterator[dict[str, Any]]:
    """Gives a call its span and its log line, and yields their fields for the caller to set the status in.

    A caller that leaves is no failure: that is how a lease on embeddings ends, and a stream at its stop string.
    """
    logs.adopt_request_id(request.headers)
    fields = {"call": name, "model": _model_of(message), "status": 200}
    began = time.monotonic()
    try:
        with tracing.serving(name, request.headers, fields):
            yield fields
    finally:
        seconds = round(time.monotonic() - began, 3)
        logs.requests.info("A call ended.", extra={"fields": fields | {"seconds": seconds}})


def _model_of(message: messages.Request) -> str:
    """The name of the model that a request is for, or "" if it names none."""
    if isinstance(message, messages.Speak):
        return message.generate.generation.model
    if isinstance(message, messages.Generate | messages.Prefill):
        return message.generation.model
    return getattr(message, "model", "")
