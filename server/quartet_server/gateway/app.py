"""Wiring: the gateway's parts, and the route table that puts them behind HTTP."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route, WebSocketRoute

from quartet_server.contract.settings import GatewaySettings
from quartet_server.gateway import admin, page
from quartet_server.gateway.anthropic import errors as anthropic_errors
from quartet_server.gateway.anthropic import routes as anthropic_routes
from quartet_server.gateway.callers import Callers
from quartet_server.gateway.http.auth import ApiKeyMiddleware
from quartet_server.gateway.http.cors import allowing_origins
from quartet_server.gateway.http.exchange import HttpServices
from quartet_server.gateway.http.fetch import Fetcher
from quartet_server.gateway.http.limits import RequestLimiter
from quartet_server.gateway.http.lingering import LingeringMiddleware
from quartet_server.gateway.http.responses import ErrorBody, error_response
from quartet_server.gateway.http.routes import HttpRoute
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.monitoring import Monitoring
from quartet_server.gateway.openai import openapi
from quartet_server.gateway.openai import routes as openai_routes
from quartet_server.gateway.realtime.route import RealtimeRoute
from quartet_server.gateway.responses import routes as responses_routes
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.gateway.routing.discovery import PodDirectory
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.gateway.routing.peers import Peers
from quartet_server.runtime import tracing
from quartet_server.runtime.process import Service
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError

DRAIN_SECONDS = 5  # a Service keeps sending connections until every node has heard that the pod is leaving


@asynccontextmanager
async def start(settings: GatewaySettings, token: str) -> AsyncIterator[Service[GatewaySettings]]:
    """Runs a gateway for as long as the block lasts. `token` is the deployment's, which its pods share."""
    with tracing.exporting("gateway"):
        async with (
            WorkerClient(token) as client,
            dispatching(settings, client) as dispatcher,
            Peers(settings.target_keys_file) as peers,
        ):
            catalog = dispatcher.catalog
            names = ModelNames(catalog, peers, settings.aliases)
            metrics = dispatcher.metrics
            limiter = RequestLimiter(settings.limits)
            metrics.follow(limiter.memory)
            monitoring = Monitoring(names, dispatcher.directory, metrics, limiter)
            services = HttpServices(metrics, limiter, Fetcher(settings), names)
            realtime = RealtimeRoute(dispatcher, services, settings.allowed_origins, openai_routes.error_body)
            routes = [
                realtime.over_http,
                *openai_routes.routes(dispatcher, services),
                *responses_routes.routes(dispatcher, services, openai_routes.error_body),
                *anthropic_routes.routes(dispatcher, services),
                *monitoring.routes(),
                *admin.routes(token, dispatcher.directory, client),
                *page.routes(),
            ]
            routes.append(openapi.route(routes))
            names.warn_of_unknown(settings.callers)
            callers = Callers(settings.callers, settings.isolate_caches)
            app = ApiKeyMiddleware(
                _router(routes, realtime.websocket),
                routes,
                settings.api_key_folder,
                callers,
                token,
                _error_body_at,
                metrics,
            )

            async def drain() -> None:
                monitoring.draining = True
                limiter.uploads.stop()
                await asyncio.sleep(DRAIN_SECONDS)
                await realtime.close()
                if settings.sleepers:
                    # An open request may need a role that is at zero. The operator learns of that from /status, so the
                    # socket must stay open.
                    await limiter.close()

            def configure(changed: GatewaySettings) -> None:
                catalog.configure(changed.models)
                names.configure(changed.aliases)
                callers.configure(changed.callers)
                names.warn_of_unknown(changed.callers)
                metrics.add_models(catalog.names)

            with_cors = allowing_origins(app, settings.allowed_origins)
            yield Service(LingeringMiddleware(with_cors, limiter.uploads), drain, configure)


@asynccontextmanager
async def dispatching(settings: GatewaySettings, client: WorkerClient) -> AsyncIterator[Dispatcher]:
    """Follows the worker pods and their models while the block lasts. This is all that a pipeline needs."""
    metrics = GatewayMetrics()
    directory = PodDirectory(settings, client, metrics)
    catalog = Catalog(settings.models, directory, client)
    metrics.add_models(catalog.names)
    async with asyncio.TaskGroup() as background:
        watchers = [background.create_task(directory.watch()), background.create_task(catalog.watch())]
        try:
            yield Dispatcher(catalog, directory, client, metrics)
        finally:
            for watcher in watchers:
                watcher.cancel()


def _router(routes: Sequence[HttpRoute], websocket: WebSocketRoute) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, routes=[websocket])
    for route in routes:
        entry = Route(route.path, route.endpoint, methods=route.methods)
        entry.methods = set(route.methods)  # Starlette would add HEAD to every GET
        app.router.routes.append(entry)
    for error_type in (Exception, ServingError, HTTPException):
        app.add_exception_handler(error_type, _refuse)
    return app


def _error_body_at(path: str) -> ErrorBody:
    """Returns the shape of errors at a path, which need not be a route's."""
    return anthropic_errors.error_body if anthropic_routes.owns(path) else openai_routes.error_body


async def _refuse(request: Request, error: Exception) -> Response:
    """Answers an error that no exchange has dealt with, such as an unknown path."""
    error_body = _error_body_at(request.url.path)
    if not isinstance(error, HTTPException):
        return error_response(error, error_body)
    refusal = ServingError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    response = error_response(refusal, error_body)
    response.headers.update(error.headers or {})
    return response
