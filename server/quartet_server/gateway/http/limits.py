"""Bounds on all that a gateway has open, whatever the workers' queues allow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quartet_server.contract.limits import MAX_OPEN_BYTES, MAX_OPEN_REQUESTS, Limits
from quartet_server.gateway.http.body import check_size
from quartet_server.wire.errors import ServingError

OPEN_BODIES = 2  # however far the limit on a body is raised, the gateway can hold this many of that size


class RequestLimiter:
    """Counts the open requests and the bytes that they hold, and refuses what would be too much with a 429."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._open_requests = 0
        self._open_bytes = 0

    @contextmanager
    def admit(self) -> Iterator[Callable[[int], None]]:
        """Counts one request. Gives a function that counts the bytes of its body and fetched files as they come."""
        request_bytes = 0
        max_open_bytes = max(MAX_OPEN_BYTES, self.limits.body_bytes * OPEN_BODIES)

        def count_bytes(size: int) -> None:
            nonlocal request_bytes
            check_size(request_bytes + size, self.limits.body_bytes)
            if self._open_bytes + size > max_open_bytes:
                raise ServingError(429, f"The gateway holds {max_open_bytes >> 20} MiB of requests.", code="overloaded")
            request_bytes += size
            self._open_bytes += size

        if self._open_requests >= MAX_OPEN_REQUESTS:
            raise ServingError(429, f"The gateway has {MAX_OPEN_REQUESTS} requests open.", code="overloaded")
        self._open_requests += 1
        try:
            yield count_bytes
        finally:
            self._open_requests -= 1
            self._open_bytes -= request_bytes
