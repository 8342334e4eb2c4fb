"""JSON, server-sent events and errors, as bytes. What is in them is a dialect's business."""

from collections.abc import Callable

import msgspec
from starlette.responses import Response

from quartet_server.wire.errors import ServingError

RETRY_AFTER_SECONDS = 2

ErrorBody = Callable[[ServingError], object]
"""A dialect's function that gives an error the shape that its clients read."""

_encode = msgspec.json.Encoder(enc_hook=list).encode  # an iterator stands for a list


def sse_event(content: object) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: Exception, error_body: ErrorBody) -> Response:
    """Returns the response to any error. One that was not meant for a client is a 500 that gives nothing away."""
    if not isinstance(error, ServingError):
        error = ServingError(500, "The gateway failed. Its log has the cause.")
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    return response
