"""A frame is a message's length in four bytes, big-endian, and then the message in msgpack.

An empty frame says only that its sender is alive.
"""

from typing import Protocol, TypeVar

import msgspec

from quartet_server.wire.errors import ServingError

HEADER_BYTES = 4
KEEPALIVE = bytes(HEADER_BYTES)
KEEPALIVE_SECONDS = 4

MessageT = TypeVar("MessageT")

_encoder = msgspec.msgpack.Encoder()


class Reader(Protocol):
    """A stream of bytes, such as asyncio's or aiohttp's."""

    async def readexactly(self, n: int, /) -> bytes: ...


def frame(message: object, encoder: msgspec.msgpack.Encoder = _encoder) -> bytearray:
    """Encodes a message as a frame. It is written straight behind its header, which saves a copy."""
    buffer = bytearray(HEADER_BYTES)
    encoder.encode_into(message, buffer, HEADER_BYTES)
    buffer[:HEADER_BYTES] = (len(buffer) - HEADER_BYTES).to_bytes(HEADER_BYTES)
    return buffer


async def read_frame(reader: Reader) -> bytes:
    """The next message's bytes. Raises `asyncio.IncompleteReadError` when the stream ends first."""
    length = 0
    while not length:  # an empty frame is a keepalive
        length = int.from_bytes(await reader.readexactly(HEADER_BYTES))
    return await reader.readexactly(length)


def take_frame(received: bytearray) -> bytearray | None:
    """Removes the first message's bytes from what has been received, and returns them, if all have come."""
    while len(received) >= HEADER_BYTES:
        end = HEADER_BYTES + int.from_bytes(received[:HEADER_BYTES])
        if len(received) < end:
            break
        message = received[HEADER_BYTES:end]
        del received[:end]
        if message:
            return message
    return None


def message_in(data: bytes | bytearray, decoder: "msgspec.msgpack.Decoder[MessageT]") -> MessageT:
    """Decodes what another pod has sent. Raises a 502 if that is no message of the decoder's types."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ServingError(502, f"A message from another pod cannot be read: {error}") from error
