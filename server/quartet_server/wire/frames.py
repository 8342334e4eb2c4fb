"""A frame is a message's length in four bytes, big-endian, and then the message in msgpack.

An empty frame says only that its sender is alive.
"""

from typing import Protocol

import msgspec

HEADER_BYTES = 4
KEEPALIVE = bytes(HEADER_BYTES)
KEEPALIVE_SECONDS = 4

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
