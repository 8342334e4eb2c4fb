"""What a connection can make the HTTP server wait for or hold, over real sockets and with short deadlines."""

import asyncio
import contextlib
import json
import socket

import pytest

from quartet_server.runtime import connections
from quartet_server.runtime.connections import HttpServer
from quartet_server.runtime.responses import LeasedResponse

pytestmark = pytest.mark.timeout(60)
REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


class App:
    """Answers `ok`, or at `/endless` with a stream that lasts for as long as its client."""

    def __init__(self):
        self.stream_ended = asyncio.Event()

    async def __call__(self, scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/endless":
            await LeasedResponse(self._stream)(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})

    async def _stream(self, send):
        await send({"type": "http.response.start", "status": 200})
        try:
            while True:
                await send({"type": "http.response.body", "body": bytes(1 << 16), "more_body": True})
                await asyncio.sleep(0)
        finally:
            self.stream_ended.set()


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.02)


@contextlib.asynccontextmanager
async def serving(app, stall_seconds=600):
    """Yields the server, and a function that opens a connection to it and sends some bytes."""
    server = HttpServer(app, stall_seconds)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:

        async def connect(data):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            clients.callback(writer.transport.abort)
            writer.write(data)
            return reader, writer

        task = asyncio.create_task(server.serve([listener]))
        try:
            yield server, connect
        finally:
            task.cancel()
            await asyncio.wait([task])
            for accepting in server.servers:
                accepting.close()


def status_and_error(response):
    head, _, body = response.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]


@pytest.mark.parametrize("earlier", [b"", REQUEST], ids=["first request", "second request"])
async def test_headers_that_trickle_get_a_408(monkeypatch, earlier):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.1)
    async with serving(App()) as (_, connect):
        reader, writer = await connect(earlier + b"GET / HTTP/1.1\r\nHost: ")
        if earlier:
            await reader.readuntil(b"ok")
        reading = asyncio.create_task(reader.readuntil(b"}}"))
        while not reading.done():
            writer.write(b"a")
            await asyncio.wait([reading], timeout=0.01)
    status, error = status_and_error(reading.result())
    assert status == 408
    assert error["code"] == "request_timeout"


async def test_a_connection_that_says_nothing_is_closed_but_one_between_requests_is_kept(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.1)
    async with serving(App()) as (server, connect):
        kept, writer = await connect(REQUEST)
        await kept.readuntil(b"ok")
        silent, _ = await connect(b"")
        assert await silent.read() == b""
        writer.write(REQUEST)
        assert (await kept.readuntil(b"ok")).startswith(b"HTTP/1.1 200")
        assert server.config.timeout_keep_alive > 600


@pytest.mark.parametrize(
    "request_head",
    [b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 300 + b"\r\n"],
    ids=["long URL", "many headers"],
)
async def test_large_headers_get_a_431(request_head):
    async with serving(App()) as (_, connect):
        reader, _ = await connect(request_head)
        status, error = status_and_error(await reader.read())
    assert status == 431
    assert "256, or of 64 KiB" in error["message"]


async def test_the_431_reaches_a_client_that_reads_only_after_it_has_sent_everything(monkeypatch):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 60)
    async with serving(App()) as (_, connect):
        reader, writer = await connect(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 20_000_000)
        await writer.drain()
        assert status_and_error(await reader.read())[0] == 431


@pytest.mark.parametrize("stopping", [False, True])
async def test_a_stream_that_is_never_read_is_ended(monkeypatch, stopping):
    monkeypatch.setattr(connections, "STOPPING_STALL_SECONDS", 0.1)
    app = App()
    async with serving(app, stall_seconds=600 if stopping else 0.1) as (server, connect):
        if stopping:
            server.retire()
        await connect(b"GET /endless HTTP/1.1\r\n\r\n")
        await app.stream_ended.wait()


async def test_a_body_that_stalls_ends_its_connection():
    async with serving(App(), stall_seconds=0.1) as (_, connect):
        reader, _ = await connect(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert await reader.read() == b""


@pytest.mark.parametrize("short_of", ["memory", "files"])
async def test_idle_connections_make_way_for_a_new_one_oldest_first(monkeypatch, short_of):
    if short_of == "memory":
        monkeypatch.setattr(connections, "MAX_IDLE_BYTES", 28 << 10)
    else:
        monkeypatch.setattr(connections, "share_of_open_files", lambda: 3)
    async with serving(App()) as (_, connect):
        clients = []
        for _ in range(4):
            reader, writer = await connect(REQUEST)
            await reader.readuntil(b"ok")
            clients.append((reader, writer))
        assert await clients[0][0].read() == b""
        for reader, writer in clients[1:]:
            writer.write(REQUEST)
            await reader.readuntil(b"ok")
