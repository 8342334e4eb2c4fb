"""An error that a client is meant to read."""


class ServingError(Exception):
    """It keeps its HTTP status, code and parameter on the way from a rank to the client."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param


def overloaded(message: str) -> ServingError:
    return ServingError(429, message, code="overloaded")
