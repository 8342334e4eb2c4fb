"""One call from another pod: its body read, its handler run for as long as the caller stays, and its frames sent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, Generic, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from quartet_server.runtime import logs, tracing
from quartet_server.runtime.responses import LeasedResponse
from quartet_server.wire import messages
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.engine_events import failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.frames import KEEPALIVE, KEEPALIVE_SECONDS, frame, message_in
from quartet_server.worker.admission import SendReply
from quartet_server.worker.pod import Worker

RequestT = TypeVar("RequestT", bound=messages.Request)
Handler = Callable[[RequestT, SendReply], Awaitable[None]]

BODY_SECONDS = 120
"""The time that a body has to arrive, once there is room for it. A node that loses power closes no connection."""


class CallResponse(Response, Generic[RequestT]):
    """The reply to a call. It is a stream of frames, so an error is a frame too, under a 200.

    The stream begins before the body is read, so that keepalives reach a caller whose body has to wait for room.
    """

    def __init__(self, pod: Worker, request: Request, request_type: type[RequestT], handle: Handler[RequestT]) -> None:
        super().__init__()
        self._pod = pod
        self._request = request
        self._request_type = request_type
        self._handle = handle
        self._room = AsyncExitStack()
        """This keeps the body's share of the pod's memory until the first reply, when a rank has dealt with it."""
        self._fields: dict[str, Any] = {"call": request_type.__name__.lower(), "model": "", "status": 200}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_claim.set(Claim.from_headers(self._request.headers))
        with self._pod.open_call(), _logged_and_traced(self._request, self._fields):
            headers = [(b"content-type", b"application/octet-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            keeping_alive = asyncio.create_task(_keep_alive(send))
            try:
                async with self._room:
                    work = self._handle(await self._read(), self._reply_sender(send))
                    await LeasedResponse(lambda _: work)(scope, receive, send)
            except ClientDisconnect:
                pass
            except Exception as error:
                last_reply = failure(error)
                self._fields["status"] = last_reply.status
                await _write(send, frame(last_reply))
            finally:
                keeping_alive.cancel()
            await send({"type": "http.response.body"})

    async def _read(self) -> RequestT:
        """Waits for room, and reads the message. Only the handler then refers to it, and can let go of a file in it."""
        length = int(self._request.headers.get("content-length", 0))
        try:
            await self._pod.bodies.reserve(self._request_type, length, self._room)
        except ServingError:
            with suppress(TimeoutError):  # closing the connection on an unread body would lose the refusal
                await self._receive_body(lambda _: None)
            raise
        body = bytearray()
        try:
            await self._receive_body(body.extend)
            message = message_in(body, msgspec.msgpack.Decoder(self._request_type))
        except TimeoutError:
            raise ServingError(503, f"A call to a worker took over {BODY_SECONDS} seconds to arrive.") from None
        self._fields["model"] = _model_of(message)
        return message

    async def _receive_body(self, take: Callable[[bytes], None]) -> None:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in self._request.stream():
                take(chunk)

    def _reply_sender(self, send: Send) -> SendReply:
        async def send_reply(reply: messages.Reply) -> None:
            if isinstance(reply, messages.Prepared | messages.Scores):
                await self._room.aclose()
            await _write(send, frame(reply))

        return send_reply


async def _write(send: Send, body: bytes | bytearray) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": True})


async def _keep_alive(send: Send) -> None:
    while True:
        await asyncio.sleep(KEEPALIVE_SECONDS)
        await _write(send, KEEPALIVE)


@contextmanager
def _logged_and_traced(request: Request, fields: dict[str, Any]) -> Iterator[None]:
    """Gives a call its span and its log line, which have `fields` as they are at its end.

    A caller that leaves is no failure: that is how a lease on embeddings ends, and a stream at its stop string.
    """
    logs.adopt_request_id(request.headers)
    began = time.monotonic()
    try:
        with tracing.serving(fields["call"], request.headers, fields):
            yield
    finally:
        seconds = round(time.monotonic() - began, 3)
        logs.requests.info("A call ended.", extra={"fields": fields | {"seconds": seconds}})


def _model_of(message: messages.Request) -> str:
    """The name of the model that a request is for, or "" if it names none."""
    if isinstance(message, messages.Speak):
        return message.generate.generation.model
    if isinstance(message, messages.Generate | messages.Prefill):
        return message.generation.model
    return getattr(message, "model", "")
