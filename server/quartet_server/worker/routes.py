"""A worker's HTTP routes."""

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
from quartet_server.wire.engine_events import failure
from quartet_server.wire.frames import KEEPALIVE, KEEPALIVE_SECONDS, frame
from quartet_server.worker import handlers
from quartet_server.worker.metrics import PodCollector
from quartet_server.worker.pod import Worker
from quartet_server.worker.profiling import Profiler

R = TypeVar("R", bound=messages.Request)


def create_app(pod: Worker, token: str) -> FastAPI:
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

    _add_call(private, pod, messages.Warm, pod.stages.warm)
    _add_call(private, pod, messages.Score, pod.stages.score)
    _add_call(private, pod, messages.CardRequest, pod.stages.card)
    _add_call(private, pod, messages.Encode, pod.stages.encode)
    _add_call(private, pod, messages.Pull, pod.stages.pull)
    _add_call(private, pod, messages.Prefill, pod.stages.prefill)
    _add_call(private, pod, messages.Generate, pod.stages.generate)
    _add_call(private, pod, messages.Speak, pod.stages.speak)
    _add_call(private, pod, messages.Read, pod.stages.read)
    _add_call(private, pod, messages.Profile, Profiler(pod.crew.groups).profile)
    app.include_router(private)
    return app


def _add_call(
    router: APIRouter, pod: Worker, kind: type[R], answer: Callable[[R, handlers.Send], Awaitable[None]]
) -> None:
    decoder = msgspec.msgpack.Decoder(kind)

    @router.post(kind.PATH)
    async def call(request: Request) -> Response:
        try:
            message = decoder.decode(await request.body())
        except (msgspec.DecodeError, ClientDisconnect) as error:
            raise HTTPException(400, f"The body is not a {kind.__name__}: {error}") from error

        async def respond(send: Send) -> None:
            async def write(body: bytes | bytearray) -> None:
                await send({"type": "http.response.body", "body": body, "more_body": True})

            async def keep_alive() -> None:
                while True:
                    await asyncio.sleep(KEEPALIVE_SECONDS)
                    await write(KEEPALIVE)

            with pod.call(), _recorded(kind.__name__.lower(), request, message) as fields:
                headers = [(b"content-type", b"application/octet-stream")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                alive = asyncio.create_task(keep_alive())
                try:
                    await answer(message, lambda reply: write(frame(reply)))
                except Exception as error:
                    fields["status"] = (failed := failure(error)).status
                    await write(frame(failed))
                finally:
                    alive.cancel()
                await send({"type": "http.response.body"})

        return LeasedResponse(respond)


@contextmanager
def _recorded(name: str, request: Request, message: object) -> Iterator[dict[str, Any]]:
    """A caller that leaves is no failure: that is how a lease on embeddings ends, and a stream at its stop string."""
    logs.adopt_request_id(request.headers)
    inner = getattr(message, "generate", message)
    fields = {"call": name, "model": getattr(getattr(inner, "generation", inner), "model", ""), "status": 200}
    began = time.monotonic()
    try:
        with tracing.serving(name, request.headers, fields):
            yield fields
    finally:
        logs.requests.info("A call ended.", extra={"fields": fields | {"seconds": round(time.monotonic() - began, 3)}})
