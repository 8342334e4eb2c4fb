"""A prompt's log-probabilities as bytes, since a long prompt has millions of them.

There is a row for each token but the first. It has the token's own log-probability and those of the `top` likeliest
tokens in its place, as float32, and then the ids of those tokens, as int32. All are little-endian.
"""

import struct
from collections.abc import Iterator

from quartet_server.wire.messages import Logprobs


def row_bytes(top: int) -> int:
    return _row(top).size


def unpack(data: bytes, top: int) -> Iterator[Logprobs]:
    for chosen, *rest in _row(top).iter_unpack(data):
        yield Logprobs(chosen, list(zip(rest[top:], rest[:top], strict=True)))


def _row(top: int) -> struct.Struct:
    return struct.Struct(f"<{1 + top}f{top}i")
