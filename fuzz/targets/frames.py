"""What one pod sends another: a request's message, and the frames of a reply."""

import asyncio
import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, get_args

import msgspec

from fuzz.documents import Codec
from fuzz.targets import Target
from quartet_server.wire import messages
from quartet_server.wire.client import Replies
from quartet_server.wire.errors import ServingError
from quartet_server.wire.frames import HEADER_BYTES, KEEPALIVE, frame, message_in

_loop = asyncio.new_event_loop()


def check(data: bytes) -> None:
    for request_type in get_args(messages.Request):
        with contextlib.suppress(ServingError):
            _assert_can_be_sent_on(message_in(data[HEADER_BYTES:], msgspec.msgpack.Decoder(request_type)))
    with contextlib.suppress(ServingError):  # which is also how a stream's end is told
        _loop.run_until_complete(_read_replies(data))


async def _read_replies(data: bytes) -> None:
    stream = asyncio.StreamReader()
    stream.feed_data(data)
    stream.feed_eof()
    content: Any = SimpleNamespace(readany=lambda: stream.read(100))
    replies = Replies("pod", None, content)
    while True:
        _assert_can_be_sent_on(await replies.next(*get_args(messages.Reply)))


def _assert_can_be_sent_on(message: object) -> None:
    encoded = frame(message)
    assert frame(msgspec.msgpack.decode(encoded[HEADER_BYTES:], type=type(message))) == encoded


def seeds() -> Iterator[bytes]:
    media = [messages.MediaRef("key", 4, 7, (2, 2), "pod")]
    generation = messages.Generation("m", "f", [1, 2], 8, messages.Sampling(logit_bias={3: 1.0}), media)
    examples = [
        messages.Generate(generation, "pod"),
        messages.Encode("m", "f", "audio", b"RIFF", clip=(0.0, 30.0)),
        messages.Score("m", "f", [[1, 2]], [[0, 1]]),
        messages.Card("f", "chat", 64, "{}", speech=messages.SpeechCard(24_000, {"voice": messages.Voice()})),
        messages.Prepared(media, "<image>", spans=[(0.0, 1.5)]),
        messages.KvChunk(16, memoryview(b"tensors")),
        messages.Tokens([5], "stop", logprobs=[messages.Logprobs(-0.5, [(5, -0.5)])]),
        messages.Failure(400, "No.", "code", "param"),
    ]
    yield from (bytes(frame(message)) for message in examples)
    yield bytes(KEEPALIVE + frame(messages.Isolated(True)) + frame(messages.Paused()))


_ONE_FRAME = Codec(lambda data: msgspec.msgpack.decode(data[HEADER_BYTES:]), lambda document: bytes(frame(document)))
TARGET = Target(check, seeds, _ONE_FRAME)
