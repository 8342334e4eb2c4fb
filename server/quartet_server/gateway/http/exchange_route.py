"""Runs an exchange: admits it, finds who answers it, and counts how it ended."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quartet_server.gateway.http.exchange import Exchange, HttpServices
from quartet_server.gateway.http.forwarding import follow_alias
from quartet_server.gateway.http.relay import Progress, relaying
from quartet_server.gateway.http.responses import ErrorBody, for_client
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.runtime import logs, tracing
from quartet_server.runtime.responses import LeasedResponse
from quartet_server.wire.errors import ServingError

_log = logging.getLogger(__name__)


def exchange_route(
    path: str,
    name: str,
    documentation: Documentation,
    services: HttpServices,
    error_body: ErrorBody,
    handle: Callable[[Exchange], Awaitable[None]],
) -> HttpRoute:
    """Returns a POST route that puts a model to work. `name` is its label in metrics, logs and traces."""
    schema = documentation.body
    assert schema is not None

    async def begin_exchange(_: Request) -> Response:
        return ExchangeResponse(name, schema, services, error_body, handle)

    return HttpRoute(["POST"], path, begin_exchange, documentation=documentation, name=name)


class ExchangeResponse(Response):
    """Reads the body, and then runs `handle`, or an alias's target, for as long as the client stays."""

    def __init__(
        self,
        route_name: str,
        schema: type[RequestSchema],
        services: HttpServices,
        error_body: ErrorBody,
        handle: Callable[[Exchange], Awaitable[None]],
    ) -> None:
        super().__init__()
        self._route_name = route_name
        self._schema = schema
        self._services = services
        self._error_body = error_body
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        fields: dict[str, Any] = {"route": self._route_name}
        with self._services.limiter.memory.account() as memory:
            exchange = Exchange(request, send, self._services, memory, self._error_body)
            context = exchange.context
            is_relayed = context.policy.is_gateway
            with tracing.serving(self._route_name, request.headers, fields):
                try:
                    async with relaying(send, partial(_progress, exchange)) if is_relayed else nullcontext(send) as out:
                        exchange.send = out
                        await self._answer(request, exchange)
                finally:
                    exchange.values = {}
                    exchange.send = send  # the relay refers to the exchange
                    fields |= {"model": exchange.model, "status": exchange.status}
                    fields |= {"alias": exchange.alias} if exchange.alias else {}
                    self._count(exchange)
        fields |= {"seconds": round(context.timeline.seconds, 3)}
        fields |= {f"{kind}_tokens": tokens for kind, tokens in context.usage.tokens.items()}
        fields |= {"audio_seconds": context.usage.audio_seconds} if context.usage.audio_seconds else {}
        fields |= {"caller": context.policy.caller.name} if context.policy.caller.name else {}
        logs.requests.info("A request ended.", extra={"fields": fields})

    async def _answer(self, request: Request, exchange: Exchange) -> None:
        limiter = self._services.limiter
        body = bytearray()
        try:
            exchange.context.policy.quota.admit(time.monotonic())
            with limiter.opened(), self._services.metrics.open.track_inprogress():
                body = await limiter.read_body(request, exchange.context.memory)
                with limiter.admit():
                    leased = LeasedResponse(lambda _: self._serve(exchange, body))
                    await leased(request.scope, request.receive, exchange.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ServingError):
                _log.exception("A %s request failed", self._route_name)
            traceback.clear_frames(error.__traceback__)  # they hold the request's files, in a cycle with the error
            body.clear()
            exchange.values = {}
            await exchange.fail(for_client(error))

    async def _serve(self, exchange: Exchange, body: bytearray) -> None:
        names = self._services.names
        policy = exchange.context.policy
        await exchange.decode(body, self._schema)
        if not self._schema.model_fields["model"].is_required() and not exchange.values.get("model"):
            visible = names.visible_to(policy)  # vLLM serves one model, so on some routes its clients name none
            exchange.values["model"] = visible[0] if len(visible) == 1 else None
        name = exchange.values.get("model")
        is_alias = isinstance(name, str) and names.is_alias(name, policy)
        if not is_alias or not await follow_alias(names, exchange, self._schema, str(name)):
            await self._handle(exchange)

    def _count(self, exchange: Exchange) -> None:
        metrics = self._services.metrics
        context = exchange.context
        timeline = context.timeline
        context.policy.quota.charge(context.usage.total_tokens, time.monotonic())
        metrics.count_usage(context.policy.caller.name, exchange.model, exchange.status, context.usage)
        metrics.requests.labels(self._route_name, exchange.model, exchange.status).inc()
        if exchange.alias:
            metrics.alias_requests.labels(exchange.alias, exchange.model, exchange.status).inc()
        if exchange.status == 200:
            metrics.duration.labels(self._route_name, exchange.model).observe(timeline.seconds)
            for step in timeline.steps:
                metrics.stages.labels(step.model or exchange.model, step.stage).observe(step.end - step.start)


def _progress(exchange: Exchange) -> Progress:
    usage = exchange.context.usage
    return Progress(exchange.status, dict(usage.tokens_so_far()), usage.audio_seconds)
