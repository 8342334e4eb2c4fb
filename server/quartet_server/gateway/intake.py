"""Bounds on all that a gateway has open, whatever the workers' queues allow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quartet_server.contract.limits import MAX_OPEN_BYTES, MAX_OPEN_REQUESTS
from quartet_server.wire.errors import ServingError


class Intake:
    def __init__(self) -> None:
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def request(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts the body's bytes as they come."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            if self._bytes + size > MAX_OPEN_BYTES:
                raise ServingError(429, f"The gateway holds {MAX_OPEN_BYTES >> 20} MiB of requests.", code="overloaded")
            own += size
            self._bytes += size

        if self.requests >= MAX_OPEN_REQUESTS:
            raise ServingError(429, f"The gateway has {MAX_OPEN_REQUESTS} requests open.", code="overloaded")
        self.requests += 1
        try:
            yield count
        finally:
            self.requests -= 1
            self._bytes -= own
