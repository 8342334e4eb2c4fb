"""`GET /openapi.json`: the description of the routes, from the route table and the classes that read their bodies."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quartet_server.gateway.http.routes import HttpRoute

_TEXT = {"type": "string"}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "param": _TEXT_OR_NULL, "code": _TEXT_OR_NULL}
_ERROR = {"type": "object", "properties": _ERROR_FIELDS, "required": list(_ERROR_FIELDS)}
_FAILURE = {"type": "object", "properties": {"error": _ERROR}, "required": ["error"]}
_ANSWER = {"description": "The answer, in OpenAI's or Anthropic's shape where one of them has the route."}


def route(described: Sequence[HttpRoute]) -> HttpRoute:
    """Returns the route that describes the others. The description is made when it is first asked for, in a thread."""

    @cache
    def description() -> dict[str, Any]:
        return _describe(described)

    def endpoint(_: Request) -> Response:
        return JSONResponse(description())

    return HttpRoute(["GET"], "/openapi.json", endpoint, access="public")


def _describe(routes: Sequence[HttpRoute]) -> dict[str, Any]:
    documented = [(route, route.documentation) for route in routes if route.documentation]
    bodies = dict.fromkeys(documentation.body for _, documentation in documented if documentation.body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths = {}
    for route, documentation in documented:
        operation: dict[str, Any]
        if documentation.body:
            content = {documentation.body.MEDIA_TYPE: {"schema": references[documentation.body, "validation"]}}
            operation = {"requestBody": {"required": True, "content": content}}
        else:
            operation = {"parameters": documentation.parameters}
        failure = {"application/json": {"schema": documentation.error_schema or _FAILURE}}
        operation["responses"] = {"200": _ANSWER, "default": {"description": "An error.", "content": failure}}
        path = route.path.replace(":path}", "}")  # Starlette's way to let a parameter hold slashes
        paths[path] = {method.lower(): operation for method in route.methods}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Quartet", "version": version("quartet")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
