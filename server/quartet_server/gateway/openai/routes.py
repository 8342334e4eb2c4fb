"""The table of this dialect's routes, and the shape of its errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from quartet_server.contract.settings import Task
from quartet_server.gateway.http.exchange import Exchange, HttpServices
from quartet_server.gateway.http.exchange_route import exchange_route
from quartet_server.gateway.http.routes import Documentation, HttpRoute
from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.openai.chat_route import complete_chat
from quartet_server.gateway.openai.completion_route import CompletionRequest, complete
from quartet_server.gateway.openai.encode_route import EncodeRequest, encode
from quartet_server.gateway.openai.model_routes import list_models, retrieve_model
from quartet_server.gateway.openai.score_requests import (
    ClassifyRequest,
    CohereRerankRequest,
    EmbeddingRequest,
    RerankRequest,
)
from quartet_server.gateway.openai.score_routes import classify, cohere_rerank, embed, rerank
from quartet_server.gateway.openai.speech_request import SpeechRequest
from quartet_server.gateway.openai.speech_route import create_speech, list_voices
from quartet_server.gateway.openai.tokenize_routes import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from quartet_server.gateway.openai.transcription_route import TranscriptionRequest, transcribe, translate
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.served_model import WrongTaskError
from quartet_server.wire.errors import ServingError


@dataclass(frozen=True)
class _InferenceRoute:
    """A POST route that puts a model to work."""

    path: str
    name: str
    """The route's label in metrics, logs and traces."""
    body: type[RequestSchema]
    handle: Callable[[Dispatcher, Exchange], Awaitable[None]]
    main_route_of: Task | None = None
    """A caller who brings a model of this task to another route is pointed here."""


_INFERENCE_ROUTES = [
    _InferenceRoute("/v1/chat/completions", "chat", ChatRequest, complete_chat, "chat"),
    _InferenceRoute("/v1/completions", "completions", CompletionRequest, complete),
    _InferenceRoute("/v1/audio/speech", "speech", SpeechRequest, create_speech, "speak"),
    _InferenceRoute("/v1/audio/transcriptions", "transcriptions", TranscriptionRequest, transcribe, "transcribe"),
    _InferenceRoute("/v1/audio/translations", "translations", TranscriptionRequest, translate),
    _InferenceRoute("/v1/encode", "encode", EncodeRequest, encode),
    _InferenceRoute("/v1/embeddings", "embeddings", EmbeddingRequest, embed, "embed"),
    _InferenceRoute("/v1/rerank", "rerank", RerankRequest, rerank, "rerank"),
    _InferenceRoute("/rerank", "rerank", RerankRequest, rerank),
    _InferenceRoute("/v2/rerank", "rerank", CohereRerankRequest, cohere_rerank),
    _InferenceRoute("/v1/classify", "classify", ClassifyRequest, classify, "classify"),
    _InferenceRoute("/tokenize", "tokenize", TokenizeRequest, tokenize),
    _InferenceRoute("/detokenize", "detokenize", DetokenizeRequest, detokenize),
]
_MODEL_IN_PATH = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
_MODEL_IN_QUERY = {"name": "model", "in": "query", "schema": {"type": "string"}}
_CATALOG_ROUTES = [
    ("/v1/models", list_models, Documentation()),
    ("/v1/models/{model:path}", retrieve_model, Documentation(parameters=[_MODEL_IN_PATH])),
    ("/v1/audio/voices", list_voices, Documentation(parameters=[_MODEL_IN_QUERY])),
]


def routes(dispatcher: Dispatcher, services: HttpServices) -> list[HttpRoute]:
    """Returns the dialect's routes, bound to one gateway."""
    posts = [
        exchange_route(
            route.path, route.name, Documentation(route.body), services, error_body, partial(route.handle, dispatcher)
        )
        for route in _INFERENCE_ROUTES
    ]
    gets = [
        HttpRoute(["GET"], path, partial(endpoint, services.names), documentation=documentation)
        for path, endpoint, documentation in _CATALOG_ROUTES
    ]
    return posts + gets


def error_body(error: ServingError) -> dict[str, object]:
    """Returns an error as OpenAI's clients read it."""
    if error.status >= 500:
        error_type = "server_error"
    elif error.status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    message = error.message
    if isinstance(error, WrongTaskError):
        path = next(route.path for route in _INFERENCE_ROUTES if route.main_route_of == error.actual)
        message += f" Its route is {path}."
    return {"error": {"message": message, "type": error_type, "param": error.param, "code": error.code}}
