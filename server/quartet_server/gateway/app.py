"""The gateway's routes, and the parts behind them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewaySettings
from quartet_server.gateway import page
from quartet_server.gateway.admin import profile
from quartet_server.gateway.http.auth import Guard
from quartet_server.gateway.http.exchange import Exchange, ExchangeResponse, error_response
from quartet_server.gateway.http.fetch import Fetcher
from quartet_server.gateway.http.limits import Intake
from quartet_server.gateway.metrics import Metrics
from quartet_server.gateway.openai import openapi, score_routes
from quartet_server.gateway.openai.chat_route import complete_chat
from quartet_server.gateway.openai.completion_route import complete
from quartet_server.gateway.openai.encode_route import encode
from quartet_server.gateway.openai.score_requests import ClassifyRequest, EmbeddingRequest, RerankRequest
from quartet_server.gateway.openai.speech_route import create_speech, list_voices
from quartet_server.gateway.openai.transcription_route import create_transcription
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.discovery import Fleet
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.runtime import tracing
from quartet_server.runtime.process import Service
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError

DRAIN_SECONDS = 5  # a Service keeps sending connections until every node has heard that the pod is leaving


@asynccontextmanager
async def start(settings: GatewaySettings, token: str) -> AsyncIterator[Service[GatewaySettings]]:
    metrics = Metrics()
    draining = asyncio.Event()

    async def drain() -> None:
        draining.set()
        await asyncio.sleep(DRAIN_SECONDS)

    def configure(changed: GatewaySettings) -> None:
        catalog.configure(changed.models)
        metrics.expect(catalog.names)

    with tracing.exporting("gateway"):
        async with WorkerClient(token) as client, asyncio.TaskGroup() as background:
            fleet = Fleet(settings, client, metrics)
            catalog = Catalog(settings.models, fleet, client)
            metrics.expect(catalog.names)
            watchers = [background.create_task(fleet.watch()), background.create_task(catalog.watch())]
            try:
                app = _app(
                    Dispatcher(catalog, fleet, client, metrics, settings.limits), Fetcher(settings), fleet, draining
                )
                app.add_route("/admin/profile", partial(profile, token=token, fleet=fleet, client=client), ["POST"])
                yield Service(Guard(app, settings.api_key_folder, token), drain, configure)
            finally:
                for watcher in watchers:
                    watcher.cancel()


def _app(dispatcher: Dispatcher, fetcher: Fetcher, fleet: Fleet, draining: asyncio.Event) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    catalog, metrics, intake = dispatcher.catalog, dispatcher.metrics, Intake(dispatcher.limits)

    @app.exception_handler(Exception)
    @app.exception_handler(ServingError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return error_response(error)
        response = error_response(
            ServingError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        )
        response.headers.update(error.headers or {})
        return response

    def post(path: str, route: str, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        async def respond(_: Request) -> Response:
            return ExchangeResponse(route, metrics, intake, handle)

        app.add_route(f"/v1/{path}", respond, ["POST"])

    post("chat/completions", "chat", partial(complete_chat, dispatcher, fetcher))
    post("completions", "completions", partial(complete, dispatcher))
    post("encode", "encode", partial(encode, dispatcher, fetcher))
    post("audio/speech", "speech", partial(create_speech, dispatcher))
    post("audio/transcriptions", "transcriptions", partial(create_transcription, dispatcher))
    post("audio/translations", "translations", partial(create_transcription, dispatcher, translate=True))
    for name, kind in (("embeddings", EmbeddingRequest), ("rerank", RerankRequest), ("classify", ClassifyRequest)):
        post(name, name, partial(score_routes.answer, kind, dispatcher))
    page.add_routes(app)

    @app.get("/openapi.json")
    def describe_routes() -> Response:
        return JSONResponse(openapi.description())

    @app.get("/v1/audio/voices")
    async def voices(model: str | None = None) -> Response:
        return JSONResponse(await list_voices(catalog, model))

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in catalog.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(describe(catalog.settings(name).name))

    def describe(name: str) -> dict[str, object]:
        state = catalog.availability(name).state
        about = {"id": name, "object": "model", "created": catalog.created, "owned_by": "quartet", "state": state}
        return about | catalog.abilities(name)

    def is_ready() -> bool:
        return catalog.has_been_ready and not draining.is_set()

    @app.get("/healthz")
    async def alive() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    async def ready() -> Response:
        if not is_ready():
            reason = "The gateway is stopping." if draining.is_set() else "No model is ready yet. See /status."
            raise ServingError(503, reason, code="not_ready")
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        pods = [
            {"address": pod.address, "report": pod.report.model_dump(mode="json") if pod.report else None}
            for pod in fleet.pods
        ]
        states = {name: catalog.availability(name)._asdict() for name in catalog.names}
        return JSONResponse({"ready": is_ready(), "pods": pods, "models": states, "wanted": fleet.wanted})

    @app.get("/metrics")
    async def scrape() -> Response:
        for stage in Role:
            metrics.wanted.labels(stage).set(stage in fleet.wanted)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
