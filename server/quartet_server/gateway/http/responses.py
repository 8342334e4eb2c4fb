"""JSON, server-sent events and errors, as bytes. What is in them is a dialect's business."""

from collections.abc import Callable, Mapping

import msgspec
from starlette.responses import Response

from quartet_server.gateway.quotas import RateLimitError
from quartet_server.wire.errors import ServingError

RETRY_AFTER_SECONDS = 2

ErrorBody = Callable[[ServingError], object]
"""A dialect's function that gives an error the shape that its clients read."""

_encode = msgspec.json.Encoder(enc_hook=list).encode  # an iterator stands for a list


def sse_event(content: object) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def named_event(content: Mapping[str, object]) -> bytes:
    """Returns an event that is named for its `type`. Anthropic's SDKs skip one that has no name."""
    return f"event: {content['type']}\n".encode() + sse_event(content)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def for_client(error: Exception) -> ServingError:
    """Returns what a client is told of any error. One that was not meant for it is a 500 that gives nothing away."""
    return error if isinstance(error, ServingError) else ServingError(500, "The gateway failed. Its log has the cause.")


def error_response(error: Exception, error_body: ErrorBody) -> Response:
    """Returns the response to any error."""
    error = for_client(error)
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        seconds = error.retry_seconds if isinstance(error, RateLimitError) else RETRY_AFTER_SECONDS
        response.headers["retry-after"] = str(seconds)
    return response
