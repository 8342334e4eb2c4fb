"""How a call is sent to a worker."""

import socket

import msgspec
import pytest

from quartet_server.wire import client
from quartet_server.wire.client import WorkerClient, WorkerLostError, encode_in_parts
from quartet_server.wire.messages import Encode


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
