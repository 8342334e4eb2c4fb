"""The routes under `/v1/messages`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from quartet_server.gateway.agents.sending import send_blocks
from quartet_server.gateway.anthropic.content import links_in
from quartet_server.gateway.anthropic.errors import ERROR_SCHEMA, error_body
from quartet_server.gateway.anthropic.request import FIELD_NAMES, CountTokensRequest, MessagesRequest
from quartet_server.gateway.anthropic.shaper import MessageShaper
from quartet_server.gateway.http.exchange import Exchange, HttpServices
from quartet_server.gateway.http.exchange_route import exchange_route
from quartet_server.gateway.http.responses import json_response
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.pipelines.chat import answer_chat, prompt_of
from quartet_server.gateway.routing.dispatch import Dispatcher

_ROOT = "/v1/messages"

Body = TypeVar("Body", bound=CountTokensRequest)


def routes(dispatcher: Dispatcher, services: HttpServices) -> list[HttpRoute]:
    """Returns the dialect's routes, bound to one gateway."""

    def route(path: str, name: str, body: type[Body], handle: Callable[[Exchange], Awaitable[None]]) -> HttpRoute:
        return exchange_route(path, name, Documentation(body, error_schema=ERROR_SCHEMA), services, error_body, handle)

    return [
        route(_ROOT, "messages", MessagesRequest, partial(_create, dispatcher)),
        route(f"{_ROOT}/count_tokens", "count_tokens", CountTokensRequest, partial(_count_tokens, dispatcher)),
    ]


def owns(path: str) -> bool:
    """Tells whether a client that asks for this path, which need not exist, reads Anthropic's errors."""
    return f"{path}/".startswith(f"{_ROOT}/")


async def _create(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await _read(exchange, MessagesRequest)
    answer = await answer_chat(dispatcher, exchange.context, request.to_conversation())
    shaper = MessageShaper(request.model, shows_thoughts=request.thinking.display != "omitted")
    await send_blocks(exchange, shaper, answer, request.stream)


async def _count_tokens(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await _read(exchange, CountTokensRequest)
    prompt = await prompt_of(dispatcher, exchange.context, request.to_conversation())
    await exchange.respond(json_response({"input_tokens": len(prompt)}))


async def _read(exchange: Exchange, schema: type[Body]) -> Body:
    request = await exchange.read(schema)
    await exchange.fetch(links_in(request.messages), FIELD_NAMES.messages)
    return request
