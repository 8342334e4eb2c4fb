"""How a call is sent to a worker."""

import asyncio
import socket
from types import SimpleNamespace

import msgspec
import pytest

from quartet_server.wire import client
from quartet_server.wire.client import Replies, WorkerClient, WorkerLostError, encode_in_parts
from quartet_server.wire.errors import ServingError
from quartet_server.wire.frames import KEEPALIVE, frame
from quartet_server.wire.messages import Encode, Failure, Isolated, Tokens


@pytest.mark.parametrize("size", [0, 5, 70_000])
def test_a_file_is_sent_uncopied_and_is_read_as_the_same_message(size):
    request = Encode("m", "f", "audio", b"\xc6" * size, max_pixels=7, clip=(0.5, 2.0))
    parts = encode_in_parts(request)
    assert parts[-1] is request.data
    assert msgspec.msgpack.decode(b"".join(parts)) == msgspec.msgpack.decode(msgspec.msgpack.encode(request))


@pytest.mark.timeout(60)
async def test_a_frozen_pod_that_takes_none_of_a_large_file_counts_as_lost(monkeypatch):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        pod = f"127.0.0.1:{frozen.getsockname()[1]}"
        async with WorkerClient("token") as workers:
            with pytest.raises(WorkerLostError):
                async with workers.call(pod, Encode("m", "f", "image", bytes(30_000_000))):
                    pass


@pytest.mark.parametrize(("read_bytes", "ids"), [(1, [[1], [2], [3], [4]]), (1 << 20, [[1, 2, 3], [4]])])
async def test_tokens_that_have_come_together_are_one_reply(read_bytes, ids):
    stream = asyncio.StreamReader()
    stream.feed_data(frame(Tokens([1], cached=7)) + KEEPALIVE + frame(Tokens([2])) + frame(Isolated(False)))
    stream.feed_data(frame(Tokens([3])) + frame(Tokens([4], sound=b"x")) + frame(Failure(503, "It has ended.")))
    replies = Replies("pod", None, SimpleNamespace(readany=lambda: stream.read(read_bytes)))
    received = [await replies.next(Tokens) for _ in ids]
    assert [tokens.ids for tokens in received] == ids
    assert received[0].cached == 7
    with pytest.raises(ServingError, match="It has ended"):
        await replies.next(Tokens)
