"""Sending a JSON answer of any size in pieces, so that it is never whole in memory and holds up no other request."""

import asyncio
from collections.abc import Iterator

import msgspec
from starlette.responses import Response

from quartet_server.gateway.http.exchange import Exchange

PIECE_BYTES = 64 << 10
_JSON = "application/json"

_encode = msgspec.json.Encoder().encode


async def send_json(exchange: Exchange, content: object) -> None:
    """Sends `content`, in which an iterator stands for a list. Its items are made only as the client reads them.

    This is Python code, which on a thread would only take turns with the event loop, and in longer turns.
    """
    piece = bytearray()
    is_chunked = False
    for fragment in json_fragments(content):
        piece += fragment
        if len(piece) >= PIECE_BYTES:
            is_chunked = True
            await exchange.stream(bytes(piece), _JSON)
            piece.clear()
            await asyncio.sleep(0)  # sending waits only for a client that is behind
    if is_chunked:
        await exchange.end_stream(bytes(piece))
    else:
        await exchange.respond(Response(bytes(piece), media_type=_JSON))


def json_fragments(value: object) -> Iterator[bytes]:
    """Yields a value's JSON. Iterators may be the values of objects, or the items of other iterators."""
    if isinstance(value, Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield b"," if number else b""
            yield from json_fragments(item)
        yield b"]"
    elif isinstance(value, dict) and _holds_iterator(value):
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + _encode(key) + b":"
            yield from json_fragments(item)
        yield b"}"
    else:
        yield _encode(value)


def _holds_iterator(value: object) -> bool:
    return any(map(_holds_iterator, value.values())) if isinstance(value, dict) else isinstance(value, Iterator)
