"""How a gateway answers another: its response goes in frames, each with the usage so far.

So the first gateway can charge its caller for an answer in any dialect without reading it, even one that breaks off.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec
from starlette.types import Message, Send

from quartet_server.gateway.usage import TokenKind
from quartet_server.wire.frames import frame

MEDIA_TYPE = "application/vnd.quartet.relay"
PROGRESS_SECONDS = 1


class Progress(msgspec.Struct, tag="progress"):
    """What the request has used, and the status that it would be counted with. Alone, it is a sign of life."""

    status: int
    tokens: dict[TokenKind, int]
    audio_seconds: int


class Head(msgspec.Struct, tag="head"):
    status: int
    headers: list[tuple[bytes, bytes]]


class Part(msgspec.Struct, tag="part"):
    """The next bytes of the response's body."""

    data: bytes
    is_last: bool
    progress: Progress


Relayed = Progress | Head | Part


@asynccontextmanager
async def relaying(send: Send, progress: Callable[[], Progress]) -> AsyncIterator[Send]:
    """Begins a response of frames, and yields the `send` that puts the real response into them."""

    async def send_frame(message: Relayed, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": bytes(frame(message)), "more_body": not is_last})

    async def report() -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            await send_frame(progress())

    async def relay(message: Message) -> None:
        if message["type"] == "http.response.start":
            await send_frame(Head(message["status"], message["headers"]))
            return
        is_last = not message.get("more_body")
        if is_last:
            reports.cancel()
        await send_frame(Part(message["body"], is_last, progress()), is_last)

    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", MEDIA_TYPE.encode())]})
    reports = asyncio.create_task(report())
    try:
        yield relay
    finally:
        reports.cancel()
