"""The OpenAPI description of the routes, from the classes that read their bodies."""

from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from quartet_server.gateway.http.validation import Fields
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.openai.completion_route import CompletionRequest
from quartet_server.gateway.openai.encode_route import EncodeRequest
from quartet_server.gateway.openai.score_requests import ClassifyRequest, EmbeddingRequest, RerankRequest
from quartet_server.gateway.openai.speech_request import SpeechRequest
from quartet_server.gateway.openai.transcription_route import TranscriptionRequest

_BODIES: dict[str, type[Fields]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/audio/speech": SpeechRequest,
    "/v1/audio/transcriptions": TranscriptionRequest,
    "/v1/audio/translations": TranscriptionRequest,
    "/v1/encode": EncodeRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/v1/rerank": RerankRequest,
    "/v1/classify": ClassifyRequest,
}
_TEXT, _TEXT_OR_NULL = {"type": "string"}, {"type": ["string", "null"]}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "param": _TEXT_OR_NULL, "code": _TEXT_OR_NULL}
_ERROR = {"type": "object", "properties": _ERROR_FIELDS, "required": list(_ERROR_FIELDS)}
_FAILURE = {"type": "object", "properties": {"error": _ERROR}, "required": ["error"]}
_RESPONSES = {
    "200": {"description": "The answer, in OpenAI's shape where OpenAI has the route."},
    "default": {"description": "An error.", "content": {"application/json": {"schema": _FAILURE}}},
}


@cache
def description() -> dict[str, Any]:
    wanted = [(body, "validation") for body in dict.fromkeys(_BODIES.values())]
    references, schemas = models_json_schema(wanted, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    paths: dict[str, Any] = {}
    for path, body in _BODIES.items():
        kind = "multipart/form-data" if body is TranscriptionRequest else "application/json"
        content = {kind: {"schema": references[body, "validation"]}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, "responses": _RESPONSES}}
    for path, parameters in {
        "/v1/models": [],
        "/v1/models/{model}": [{"name": "model", "in": "path", "required": True, "schema": _TEXT}],
        "/v1/audio/voices": [{"name": "model", "in": "query", "schema": _TEXT}],
        "/status": [],
    }.items():
        paths[path] = {"get": {"parameters": parameters, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Quartet", "version": version("quartet")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
