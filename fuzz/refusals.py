"""The proper way for the server to refuse a client's input."""

import contextlib
from collections.abc import Iterator

import msgspec

from quartet_server.wire.errors import ServingError


@contextlib.contextmanager
def may_be_refused() -> Iterator[None]:
    """Lets the block end with a 4xx whose words can be sent."""
    try:
        yield
    except ServingError as error:
        assert 400 <= error.status < 500
        msgspec.json.encode([error.message, error.param])
