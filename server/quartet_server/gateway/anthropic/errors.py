"""The shape of this dialect's errors."""

from quartet_server.wire.errors import ServingError

_TEXT = {"type": "string"}
_ERROR = {"type": "object", "properties": {"type": _TEXT, "message": _TEXT}, "required": ["type", "message"]}
ERROR_SCHEMA = {
    "type": "object",
    "properties": {"type": {"const": "error"}, "error": _ERROR},
    "required": ["type", "error"],
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ServingError) -> dict[str, object]:
    """Returns an error as Anthropic's clients read it."""
    error_type = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    fields: dict[str, object] = {"type": error_type, "message": error.message}
    if error.code == "context_length_exceeded":  # there is no field for a code, so clients look for these words
        fields["message"] = f"prompt is too long: {error.message}"
    if error.param == "thread":  # the SDKs' tool runners ask for one by default, and at this code go on without
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}
