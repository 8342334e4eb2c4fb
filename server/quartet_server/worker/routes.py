"""A worker's HTTP routes: probes and metrics for anyone, and the rest for callers with the deployment's token.

The calls between pods are described in `wire.messages`, where each request class has its path, in `wire.fetch`
and in `wire.nodes`.
"""

from collections.abc import Awaitable, Callable

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response

from quartet_server.contract.report import MEMORY_PATH, REPORT_PATH, MemoryOrder
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.wire import messages
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.nodes import Join
from quartet_server.worker.calls import CallResponse, Handler, RequestT
from quartet_server.worker.detaching import answer_join
from quartet_server.worker.metrics import PodCollector
from quartet_server.worker.nodes.follower import Follower
from quartet_server.worker.pod import Worker
from quartet_server.worker.profiling import Profiler


def create_follower_app(pod: Follower, token: str) -> FastAPI:
    """The HTTP application of a follower pod. Its leader has the metrics of the whole group."""
    app, private = _probes_and_private_router(pod.is_ready, prometheus_client.CollectorRegistry(), token)
    pod.add_routes(private)
    app.include_router(private)
    return app


def _probes_and_private_router(
    is_ready: Callable[[], Awaitable[bool]], metrics: prometheus_client.CollectorRegistry, token: str
) -> tuple[FastAPI, APIRouter]:
    app = FastAPI(openapi_url=None)

    @app.get("/healthz")
    async def healthz() -> Response:
        return Response("ok")

    @app.get("/readyz")
    async def readyz() -> Response:
        return Response("ok") if await is_ready() else Response("not ready", 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(prometheus_client.generate_latest(metrics), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def authorise(request: Request) -> None:
        if not has_bearer_token(request.headers, [token]):
            raise HTTPException(401, "This route needs the deployment's token.")

    return app, APIRouter(dependencies=[Depends(authorise)])


def create_app(pod: Worker, token: str) -> FastAPI:
    """The HTTP application of a pod that is alone, or leads its group."""
    metrics = prometheus_client.CollectorRegistry()
    metrics.register(PodCollector(pod))

    async def is_ready() -> bool:
        return pod.ready

    app, private = _probes_and_private_router(is_ready, metrics, token)

    @private.post(Join.PATH)
    async def join(request: Request) -> Response:
        return await answer_join(pod.ranks.processes, request)

    @private.get(REPORT_PATH)
    async def report() -> Response:
        return Response(pod.report().model_dump_json(), media_type="application/json")

    @private.post(MEMORY_PATH)
    async def memory(order: MemoryOrder) -> Response:
        return Response((await pod.obey(order)).model_dump_json(), media_type="application/json")

    @private.post(Fetch.PATH)
    async def fetch(request: Request) -> Response:
        return await pod.handlers.offers.answer(request)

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


def _add_call(router: APIRouter, pod: Worker, request_type: type[RequestT], handle: Handler[RequestT]) -> None:
    @router.post(request_type.PATH)
    async def call(request: Request) -> Response:
        return CallResponse(pod, request, request_type, handle)
