"""Clients that send slowly, stall, or are refused while they send, and a gateway that stops among them."""

import asyncio
import http.client
import json
import random
from urllib.parse import urlsplit

import openai
import pytest
from starlette.requests import Request

from quartet_server.contract.limits import Limits
from quartet_server.contract.roles import Role
from quartet_server.gateway import app
from quartet_server.gateway.http import limits, uploads
from quartet_server.gateway.http.uploads import lag_after
from quartet_server.wire.errors import ServingError
from tests.unit.gateway.client_calls import ask, said
from tests.unit.gateway.scripted import ANSWER, gateway_before

pytestmark = pytest.mark.timeout(60)
CHAT = "/v1/chat/completions"
BODY = json.dumps({"model": "org/chat", "messages": [{"role": "user", "content": "hi"}]}).encode()


@pytest.fixture
async def begin_upload():
    """A function that sends a request's headers and its body's first byte, and returns the connection."""
    writers = []

    async def begin(gateway):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
        writers.append(writer)
        writer.write(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(BODY)}\r\n\r\n".encode() + BODY[:1])
        return reader, writer

    yield begin
    for writer in writers:
        writer.close()


async def last_status(reader, writer):
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


@pytest.mark.parametrize(
    ("chunk_bytes", "every_seconds", "total_bytes", "in_time"),
    [
        (1000, 1, 1_000_000, True),
        (20_000, 1, 64 << 20, True),
        (1 << 20, 25, 64 << 20, True),
        (1, 1, 1000, False),
        (1000, 1, 64 << 20, False),
    ],
)
def test_a_slow_upload_is_in_time_and_a_trickle_is_not(chunk_bytes, every_seconds, total_bytes, in_time):
    lag = 0.0
    worst = 0.0
    for received in range(chunk_bytes, total_bytes, chunk_bytes):
        worst = max(worst, lag + every_seconds)
        lag = lag_after(lag, every_seconds, chunk_bytes, received)
    assert (worst < uploads.PATIENCE_SECONDS) == in_time


async def test_an_upload_that_stalls_gets_a_408(gateway, begin_upload, monkeypatch):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 0.05)
    reader, writer = await begin_upload(gateway)
    assert b'"code":"request_timeout"' in await reader.readuntil(b"}}")
    writer.close()
    await gateway.shows("/metrics", 'requests_total{model="",route="chat",status="408"} 1')


async def test_stalled_uploads_take_only_each_others_places(worker, begin_upload, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 4)
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 600)
    async with gateway_before(worker) as gateway:
        stalled = []
        for count in range(1, 5):
            stalled.append(await begin_upload(gateway))
            await gateway.shows("/status", f'"open_requests":{count}')
        reader, writer = stalled.pop()
        assert await said(ask(gateway)) == ANSWER
        assert await last_status(*stalled[0]) == 408
        writer.write(BODY[1:])
        assert await last_status(reader, writer) == 200
        for _, writer in stalled:
            writer.close()


@pytest.mark.parametrize(
    ("path", "headers", "chunked", "status"),
    [
        (CHAT, {}, False, 413),
        (CHAT, {}, True, 413),
        (CHAT, {"Authorization": "Bearer wrong"}, False, 401),
        (CHAT, {"Content-Encoding": "gzip"}, False, 415),
        ("/v1/nowhere", {}, False, 404),
    ],
)
async def test_a_refusal_reaches_a_client_that_is_still_sending(worker, monkeypatch, path, headers, chunked, status):
    monkeypatch.setenv("QUARTET_API_KEY", "right")
    body = bytes(20_000_000)  # more than the sockets hold

    def post(port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        all_headers = {"Connection": "close", "Authorization": "Bearer right", **headers}
        connection.request("POST", path, iter([body]) if chunked else body, all_headers)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    async with gateway_before(worker, limits=Limits(body_bytes=1 << 20)) as gateway:
        answered, content = await asyncio.to_thread(post, urlsplit(gateway.url).port)
    assert answered == status
    assert content["error"]["message"]


async def test_a_stopping_gateway_asks_for_a_sleeping_role_until_its_request_is_answered(
    worker, begin_upload, monkeypatch
):
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 600)
    worker.alive = False
    async with gateway_before(worker, sleepers=[Role.DECODE]) as gateway:
        held = ask(gateway)
        stalled = await begin_upload(gateway)
        await gateway.shows("/status", '"open_requests":2')
        await gateway.shows("/metrics", "held_requests 1")
        monkeypatch.setattr(uploads, "HURRIED_PATIENCE_SECONDS", 0.2)
        draining = asyncio.create_task(gateway.service.drain())
        assert await last_status(*stalled) == 408

        status = json.loads((await gateway.get("/status")).text)
        assert "decode" in status["wanted"]
        assert not status["ready"]
        with pytest.raises(openai.InternalServerError, match="stopping"):
            await ask(gateway)
        assert not draining.done()
        worker.alive = True
        assert await said(held) == ANSWER
        await draining


@pytest.mark.parametrize("seed", range(8))
async def test_bodies_that_compete_for_memory_never_wait_for_each_other_in_a_circle(monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(limits, "request_capacity", lambda largest_request: 32 << 20)
    limiter = limits.RequestLimiter(Limits(body_bytes=8 << 20))
    chunk = bytes(1 << 16)

    async def upload(chunks, declared):
        left = iter(range(chunks - 1, -1, -1))

        async def receive():
            for _ in range(generator.randrange(3)):
                await asyncio.sleep(0)
            assert limiter.memory.used <= limiter.memory.capacity
            return {"type": "http.request", "body": chunk, "more_body": next(left) > 0}

        headers = [(b"content-length", b"%d" % (chunks * len(chunk)))] if declared else []
        with limiter.memory.account() as account:
            try:
                body = await limiter.read_body(Request({"type": "http", "headers": headers}, receive), account)
            except ServingError as error:
                assert error.status == 429
                assert not declared
                return False
            return len(body) == chunks * len(chunk)

    uploading = [upload(generator.randrange(1, 118), declared=generator.random() < 0.4) for _ in range(8)]
    assert any(await asyncio.gather(*uploading))
    assert limiter.memory.used == 0
