"""The client with which a gateway, or another worker, calls a worker pod."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self, TypeVar

import aiohttp
import msgspec

from quartet_server.contract.report import REPORT_PATH, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.runtime.tracing import onward_headers
from quartet_server.wire.claim import current_claim
from quartet_server.wire.errors import ServingError, crashed_worker
from quartet_server.wire.frames import KEEPALIVE_SECONDS, message_in, take_frame
from quartet_server.wire.joining import can_join, join
from quartet_server.wire.messages import Encode, Failure, Isolated, Reply, Request, Tokens, Warm, Warmed, stage_of

ReplyT = TypeVar("ReplyT", bound=Reply)

CONNECT_SECONDS = 5
REPORT_SECONDS = 5
SILENCE_SECONDS = 5 * KEEPALIVE_SECONDS  # a node that loses power closes no connection

_SLICE_BYTES = 256 << 10
_BIN_32 = b"\xc6"  # msgpack's mark for bytes, which their length in four bytes follows

_decoder = msgspec.msgpack.Decoder(Reply)


class WorkerLostError(ServingError):
    """A worker could not be reached, or went away before it had finished its reply."""

    def __init__(self, pod: str, stage: Role | None = None) -> None:
        """`stage` is given if the pod had taken the call, and so may have died of it."""
        message = "A worker pod stopped answering. Send the request again."
        super().__init__(503, message, code="worker_lost", param=stage)
        self.pod = pod


class Replies:
    """The stream of frames that answers one call. Tokens that have come together are given as one reply."""

    def __init__(self, pod: str, stage: Role | None, content: aiohttp.StreamReader) -> None:
        self._pod = pod
        self._stage = stage
        self._alone = False
        self._content = content
        self._unread = bytearray()
        self._ahead: Reply | None = None
        """A reply that was read to see whether it joins the one before it, and that did not."""

    async def next(self, *expected: type[ReplyT]) -> ReplyT:
        """The next reply, which must be of an expected type. A `Failure` is raised as the error that it holds."""
        try:
            reply = self._take()
            while reply is None:
                data = await self._content.readany()
                if not data:
                    raise ConnectionResetError
                self._unread += data
                reply = self._take()
        except (aiohttp.ClientError, OSError) as error:
            if self._alone and self._stage:
                raise crashed_worker(self._stage) from error
            raise WorkerLostError(self._pod, self._stage) from error
        if isinstance(reply, Failure):
            raise reply.error()
        if not isinstance(reply, expected):
            raise ServingError(502, f"A worker sent {type(reply).__name__} out of turn.")
        return reply

    def _take(self) -> Reply | None:
        reply = self._ahead or self._read()
        self._ahead = None
        while isinstance(reply, Tokens) and self._unread:
            self._ahead = self._read()
            if not (isinstance(self._ahead, Tokens) and can_join(reply, self._ahead)):
                break
            reply = join(reply, self._ahead)
            self._ahead = None
        return reply

    def _read(self) -> Reply | None:
        """Returns the next reply whose frame has come whole, if any has."""
        while data := take_frame(self._unread):
            reply: Reply = message_in(data, _decoder)
            if not isinstance(reply, Isolated):
                return reply
            self._alone = reply.alone
        return None


class WorkerClient:
    """Calls any worker, by its `host:port`, with the deployment's token."""

    def __init__(self, token: str) -> None:
        self._session = aiohttp.ClientSession(
            # One connection a call: it is the call's lease, and is never handed to another.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            headers={"Authorization": f"Bearer {token}"},
            read_bufsize=1 << 20,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def call(self, pod: str, request: Request) -> AsyncIterator[Replies]:
        """Sends a request and yields its replies. Leaving the block closes the connection, which ends the work."""
        parts = encode_in_parts(request)
        claim = current_claim.get()
        headers = onward_headers() | (claim.headers() if claim else {})
        headers["Content-Length"] = str(sum(map(len, parts)))
        try:
            # The session's own deadline starts only once the body is sent, and a frozen pod takes none of a large one.
            async with asyncio.timeout(CONNECT_SECONDS + SILENCE_SECONDS):
                response = await self._session.post(f"http://{pod}{request.PATH}", data=_body(parts), headers=headers)
        except (aiohttp.ClientError, OSError) as error:
            raise WorkerLostError(pod) from error
        try:
            if response.status != 200:
                raise ServingError(502, f"A worker answered {request.PATH} with HTTP {response.status}.")
            yield Replies(pod, stage_of(request), response.content)
        finally:
            response.close()

    async def warm(self, pod: str, request: Warm) -> None:
        """Has the pod load a model, and returns when it has or when that has failed."""
        with suppress(ServingError):  # the request that follows will meet the same error
            async with self.call(pod, request) as replies:
                await replies.next(Warmed)

    async def report(self, pod: str) -> WorkerReport:
        """Reads the pod's report. A pod whose report is late or unreadable counts as lost."""
        try:
            async with asyncio.timeout(REPORT_SECONDS), self._session.get(f"http://{pod}{REPORT_PATH}") as response:
                response.raise_for_status()
                return WorkerReport.model_validate_json(await response.read())
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise WorkerLostError(pod) from error

    async def is_ready(self, pod: str) -> bool:
        try:
            async with asyncio.timeout(REPORT_SECONDS), self._session.get(f"http://{pod}/readyz") as response:
                return response.ok
        except (aiohttp.ClientError, OSError):
            return False


def encode_in_parts(request: Request) -> list[bytes]:
    """Returns a request's msgpack, as parts to be sent in turn. A file is the last part, and is not copied."""
    if not isinstance(request, Encode):
        return [msgspec.msgpack.encode(request)]
    fields = msgspec.to_builtins(request, builtin_types=[bytes])
    del fields["data"]
    file_header = msgspec.Raw(_BIN_32 + len(request.data).to_bytes(4))
    return [msgspec.msgpack.encode({**fields, "data": file_header}), request.data]


def _body(parts: list[bytes]) -> bytes | AsyncIterator[bytes]:
    """A small body is written at once. A large one goes in slices, so that the socket's buffer holds only one."""

    async def slices() -> AsyncIterator[bytes]:
        for part in parts:
            for start in range(0, len(part), _SLICE_BYTES):
                yield part[start : start + _SLICE_BYTES]

    return b"".join(parts) if sum(map(len, parts)) <= _SLICE_BYTES else slices()
