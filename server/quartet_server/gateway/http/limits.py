"""Bounds on all that a gateway has open, whatever the workers' queues allow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quartet_server.contract.limits import MAX_OPEN_BYTES, MAX_OPEN_REQUESTS, Limits
from quartet_server.gateway.http.body import check_size
from quartet_server.wire.errors import ServingError

OPEN_BODIES = 2  # of the largest size, where that was raised


class Intake:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def request(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts the bytes of the body, and of fetched files, as they come."""
        own, most = 0, max(MAX_OPEN_BYTES, self.limits.body_bytes * OPEN_BODIES)

        def count(size: int) -> None:
            nonlocal own
            check_size(own + size, self.limits.body_bytes)
            if self._bytes + size > most:
                raise ServingError(429, f"The gateway holds {most >> 20} MiB of requests.", code="overloaded")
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
