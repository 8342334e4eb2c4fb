"""Bounds on all that a gateway has open, whatever the workers' queues allow."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from quartet_server.contract.limits import MAX_OPEN_REQUESTS, Limits
from quartet_server.gateway.http.body import check_size
from quartet_server.gateway.http.uploads import Uploads, lag_after
from quartet_server.gateway.memory import MemoryAccount, MemoryBudget, request_capacity
from quartet_server.runtime.connections import share_of_open_files
from quartet_server.wire.errors import ServingError, overloaded

REQUEST_BYTES = 64 << 10
"""What an open request holds whatever it asks for: its tasks, its connections and their buffers."""
BODY_COPIES = 3
"""A body's usual cost while it is parsed: its bytes, its strings, and the files or unescaped text made from those."""
UNDECLARED_BYTES = 256 << 10
"""Past this, a body of unknown length goes on only while it has room to grow to the limit."""
SMALL_FETCH_BYTES = 4 << 20
"""Past this, the same holds for a request that fetches files."""


class RequestLimiter:
    """Lets requests in while the gateway has places and memory for them."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.memory = MemoryBudget(request_capacity(largest_request=BODY_COPIES * limits.body_bytes))
        self._undeclared_cost = min(REQUEST_BYTES + BODY_COPIES * limits.body_bytes, self.memory.capacity // 2)
        uploads_that_fit = self.memory.capacity // (2 * REQUEST_BYTES)
        self.uploads = Uploads(most=min(MAX_OPEN_REQUESTS, uploads_that_fit, share_of_open_files()))
        self.open_requests = 0
        """The requests that are being read or answered."""
        self._answering = 0
        self._idle = asyncio.Event()
        self._closed = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Counts a request from its headers to its end."""
        if self._closed:
            raise ServingError(503, "The gateway is stopping. Send the request again.", code="not_ready")
        self.open_requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.open_requests -= 1
            if not self.open_requests:
                self._idle.set()

    async def close(self) -> None:
        """Refuses new requests, and waits for the open ones to end."""
        self._closed = True
        if self.open_requests:
            await self._idle.wait()

    async def read_body(self, request: Request, memory: MemoryAccount) -> bytearray:
        """Reads a whole body, and returns once there is room to parse it. One that cannot be taken is refused unread.

        Only the bytes that have come are charged, so a client that declares a large body and stalls holds nothing.
        """
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ServingError(415, "A compressed body is not supported. Send it without Content-Encoding.")
        self._check_for_a_place()
        declared = int(request.headers.get("content-length", 0))
        self._cost(declared, memory.most)
        clock = asyncio.get_running_loop().time
        body = bytearray()
        lag = 0.0
        more = True
        while more:
            began = clock()
            chunk, more = await self.uploads.next_chunk(request.receive, lag, hurried=self.memory.waiting > 0)
            received = len(body) + len(chunk)
            lag = lag_after(lag, clock() - began, len(chunk), received)
            cost = self._cost(max(declared, received), memory.most)
            foreseen = self._undeclared_cost if not declared and received > UNDECLARED_BYTES else cost
            # A body that has outgrown what it waited for may not wait again, or several could wait for each other.
            if cost <= foreseen:
                await self._wait_for_room(memory, foreseen - memory.held)
            memory.charge(len(chunk), "The body")
            body += chunk
        memory.charge(cost - memory.held, "The body")
        return body

    async def charge_fetched(self, memory: MemoryAccount, size: int, total: int, param: str) -> None:
        """Charges `size` bytes of a file that is about to be fetched, which bring its request to `total`."""
        check_size(total, self.limits.body_bytes)
        foreseen = min(size + self.limits.body_bytes - total, self.memory.capacity // 2 - memory.held)
        if total > SMALL_FETCH_BYTES and size <= foreseen:
            await self._wait_for_room(memory, foreseen)
        memory.charge(size, "The fetched files", param)

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Gives a place to a request whose body has come. One that is still being sent has none to keep from others."""
        self._check_for_a_place()
        self._answering += 1
        try:
            yield
        finally:
            self._answering -= 1

    async def _wait_for_room(self, memory: MemoryAccount, size: int) -> None:
        if not memory.has_room(size):
            self.uploads.hurry()
            await memory.wait_for_room(size)

    def _check_for_a_place(self) -> None:
        if self._answering >= MAX_OPEN_REQUESTS:
            raise overloaded(f"The gateway has {MAX_OPEN_REQUESTS} requests open.")

    def _cost(self, body_bytes: int, most: int) -> int:
        """The memory to set aside for a request with such a body. Raises a 413 if it is too large."""
        check_size(body_bytes, self.limits.body_bytes)
        remedy = " The gateway's memory sets this limit. Raise gateway.resources.limits.memory."
        check_size(body_bytes, (most - REQUEST_BYTES) // BODY_COPIES, remedy)
        return REQUEST_BYTES + BODY_COPIES * body_bytes
