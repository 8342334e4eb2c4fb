"""Runs an exchange: admits it, finds who answers it, and counts how it ended."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quartet_server.gateway.accounting import Ending, account_for
from quartet_server.gateway.http.exchange import Exchange, HttpServices
from quartet_server.gateway.http.forwarding import follow_alias
from quartet_server.gateway.http.relay import Progress, relaying
from quartet_server.gateway.http.responses import ErrorBody, for_client
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.runtime import tracing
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
        fields: dict[str, Any] = {}
        with self._services.limiter.memory.account() as memory, ExitStack() as span:
            exchange = Exchange(request, send, self._services, memory, self._error_body)
            span.enter_context(tracing.serving(self._route_name, request.headers, fields))
            try:
                is_relayed = exchange.context.policy.is_gateway
                async with relaying(send, partial(_progress, exchange)) if is_relayed else nullcontext(send) as out:
                    exchange.send = out
                    await self._answer(request, exchange)
            finally:
                exchange.values = {}
                exchange.send = send  # the relay refers to the exchange
                ending = Ending(self._route_name, exchange.model, exchange.alias, exchange.status)
                fields |= ending.fields
                span.close()  # which adds the trace's id to the fields
                account_for(self._services.metrics, exchange.context, ending, **fields)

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


def _progress(exchange: Exchange) -> Progress:
    usage = exchange.context.usage
    return Progress(exchange.status, dict(usage.tokens_so_far()), usage.audio_seconds)
