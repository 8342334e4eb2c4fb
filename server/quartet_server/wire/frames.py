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
    async def readexactly(self, n: int, /) -> bytes: ...


def frame(message: object, encoder: msgspec.msgpack.Encoder = _encoder) -> bytearray:
    buffer = bytearray(HEADER_BYTES)
    encoder.encode_into(message, buffer, HEADER_BYTES)
    buffer[:HEADER_BYTES] = (len(buffer) - HEADER_BYTES).to_bytes(HEADER_BYTES)
    return buffer


async def read_frame(reader: Reader) -> bytes:
    """The next message's bytes. Raises `asyncio.IncompleteReadError` when the stream ends first."""
    while not (length := int.from_bytes(await reader.readexactly(HEADER_BYTES))):
        pass
    return await reader.readexactly(length)
