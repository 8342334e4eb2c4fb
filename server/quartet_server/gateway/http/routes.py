"""The entries of the route table, from which the router, the key check and the OpenAPI description are all made."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response

from quartet_server.gateway.http.validation import RequestSchema

Access = Literal["public", "key", "key or token"]
"""What a route asks for where the gateway has API keys: nothing, a key, or either a key or the deployment's token."""

OTHER_ROUTE = "other"


@dataclass(frozen=True)
class Documentation:
    """What the OpenAPI description says of a route: its body, or else its parameters."""

    body: type[RequestSchema] | None = None
    parameters: Sequence[Mapping[str, object]] = ()
    error_schema: Mapping[str, object] | None = None
    """The JSON Schema of its errors, if they do not have OpenAI's shape."""


@dataclass(frozen=True)
class HttpRoute:
    """One path that the gateway answers."""

    methods: Sequence[str]
    path: str
    endpoint: Callable[[Request], Awaitable[Response] | Response]
    """An endpoint that is not a coroutine function runs in a thread."""
    access: Access = "key"
    """All the routes in one top folder, such as `/v1/`, must have the same."""
    documentation: Documentation | None = None
    """None leaves the route out of the OpenAPI description."""
    name: str = OTHER_ROUTE
    """The route's label in metrics and logs."""
