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
