"""An error that a client is meant to read."""


class ServingError(Exception):
    """An error that keeps its HTTP status, code and parameter all the way from a rank to the client."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param


def overloaded(message: str) -> ServingError:
    """The error for a request that is turned away for lack of room, and may be sent again later."""
    return ServingError(429, message, code="overloaded")


def crashed_worker(stage: str) -> ServingError:
    """The error for a request that was alone in a worker when it died. It is a 4xx, so that clients do not retry."""
    message = (
        f"This request was in the {stage} stage when a worker crashed, and crashed it again when it was tried alone. "
        "The cause is in that worker's log."
    )
    return ServingError(422, message, code="request_crashed_worker")


def no_alignment_heads(model: str) -> ServingError:
    message = (
        f'Model "{model}" cannot time words, since its generation_config.json names no `alignment_heads` that its '
        "decoder has. Ask for `segment`, or add them to the checkpoint."
    )
    return ServingError(400, message, code="unsupported_parameter", param="timestamp_granularities")
