"""The routes under `/v1/responses`."""

from functools import partial
from typing import NoReturn

from starlette.requests import Request

from quartet_server.gateway.agents.sending import send_blocks
from quartet_server.gateway.http.exchange import Exchange, HttpServices
from quartet_server.gateway.http.exchange_route import exchange_route
from quartet_server.gateway.http.responses import ErrorBody, json_response
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.pipelines.chat import answer_chat, prompt_of
from quartet_server.gateway.responses.items import links_in
from quartet_server.gateway.responses.request import FIELD_NAMES, SEND_IT_ALL, ResponsesRequest
from quartet_server.gateway.responses.shaper import ResponseShaper
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.wire.errors import ServingError

_STORED_PATHS = ("/v1/responses/{rest:path}", "/v1/conversations", "/v1/conversations/{rest:path}")


def routes(dispatcher: Dispatcher, services: HttpServices, error_body: ErrorBody) -> list[HttpRoute]:
    """Returns the dialect's routes, bound to one gateway. Its errors are those of OpenAI's other routes."""
    documentation = Documentation(ResponsesRequest)
    create = partial(_create, dispatcher, error_body)
    count = partial(_count_tokens, dispatcher)
    return [
        exchange_route("/v1/responses", "responses", documentation, services, error_body, create),
        exchange_route("/v1/responses/input_tokens", "input_tokens", documentation, services, error_body, count),
        *(HttpRoute(["GET", "POST", "DELETE"], path, _refuse_stored) for path in _STORED_PATHS),
    ]


async def _create(dispatcher: Dispatcher, error_body: ErrorBody, exchange: Exchange) -> None:
    request = await _read(exchange)
    answer = await answer_chat(dispatcher, exchange.context, request.to_conversation())
    await send_blocks(exchange, ResponseShaper(request, error_body), answer, request.stream)


async def _count_tokens(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await _read(exchange)
    prompt = await prompt_of(dispatcher, exchange.context, request.to_conversation())
    await exchange.respond(json_response({"object": "response.input_tokens", "input_tokens": len(prompt)}))


async def _read(exchange: Exchange) -> ResponsesRequest:
    request = await exchange.read(ResponsesRequest)
    await exchange.fetch(links_in(request.input), FIELD_NAMES.messages)
    return request


async def _refuse_stored(_: Request) -> NoReturn:
    message = f"This route is not supported, since responses and conversations are not stored. {SEND_IT_ALL}."
    raise ServingError(400, message, code="unsupported_operation")
