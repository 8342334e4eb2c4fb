"""A gateway as a process, seen from outside: its memory, and its end. Its worker is scripted."""

import asyncio
import base64
import contextlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import aiohttp
import pytest
from aiohttp import web

from quartet_server.wire import messages as wire
from tests.unit.gateway.scripted import ANSWER, TOKENIZER, Worker, settings_for, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]
CHAT = "/v1/chat/completions"
MEMORY_LIMIT = 512 << 20
SOME_PASS = ({200}, {200, 429})
"""What grows after it was let in is refused if it finds no room."""


class AnyFileWorker(Worker):
    """Makes one row of any file, and keeps none."""

    def _encode(self, request):
        self.seen["encode"].clear()
        key = "hello" if request.kind == "audio" else "image"
        media = wire.MediaRef(key, 1, TOKENIZER.token_to_id("<image>"))
        yield "prepared", wire.Prepared([media], "<image>", seconds=1.5)
        yield "encoded", wire.Encoded()


class GatewayProcess(NamedTuple):
    process: subprocess.Popen
    port: int
    http: aiohttp.ClientSession

    def peak_bytes(self):
        """The most memory that the process has ever held, by the kernel's count."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    async def post(self, path, body, headers=None):
        """Returns the status. The body goes in slices, so that many requests can share it."""

        async def slices():
            for start in range(0, len(body), 1 << 20):
                yield body[start : start + (1 << 20)]

        headers = {"Content-Length": str(len(body))} if headers is None else headers
        async with self.http.post(path, data=slices(), headers=headers) as response:
            await response.read()
            return response.status

    async def answers(self):
        async with self.http.post(CHAT, data=chat("hi")) as response:
            assert response.status == 200, await response.text()
            return (await response.json())["choices"][0]["message"]["content"] == ANSWER


@pytest.fixture
async def gateway(tmp_path):
    worker = AnyFileWorker()
    settings = tmp_path / "settings.json"
    settings.write_text(settings_for([worker], allowed_media_hosts=["127.0.0.1"]).model_dump_json())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.Popen(  # noqa: ASYNC220
            [sys.executable, "-m", "quartet_server.gateway", "--settings", settings, "--fd", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env={**os.environ, "QUARTET_TOKEN": "token", "QUARTET_MEMORY_LIMIT": str(MEMORY_LIMIT)},
        )
    connector = aiohttp.TCPConnector(force_close=True)  # each request is a newcomer, accepted after all before it
    try:
        async with worker.serving(), aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http:
            gateway = GatewayProcess(process, port, http)
            assert await gateway.answers()
            yield gateway
    finally:
        process.kill()
        process.wait()


@pytest.fixture
async def film_url():
    """The address of a 60 MB file."""

    async def send_film(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for _ in range(60):
                await response.write(bytes(1_000_000))
        return response

    runner = web.ServerRunner(web.Server(send_film))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/film"
    await runner.cleanup()


def chat(content, **fields):
    body = {"model": "org/chat", "messages": [{"role": "user", "content": content}], **fields}
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def picture(url):
    return chat([{"type": "image_url", "image_url": {"url": url}}])


async def eight_at_once(gateway, path, body, headers=None):
    """Returns the statuses of eight such requests. Small ones are answered all the while."""
    large = asyncio.gather(*(gateway.post(path, body, headers) for _ in range(8)))
    while not large.done():
        assert await gateway.answers()
        await asyncio.wait([large], timeout=0.2)
    assert gateway.peak_bytes() < MEMORY_LIMIT
    return set(large.result())


async def test_large_bodies_of_every_kind_stay_in_the_budget_and_let_small_ones_pass(gateway, film_url):
    photo = picture("data:;base64," + base64.b64encode(bytes(45_000_000)).decode())
    assert await eight_at_once(gateway, CHAT, photo) == {200}
    assert await eight_at_once(gateway, CHAT, photo, headers={}) in SOME_PASS  # with no length

    field = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nspeech\r\n'
    file = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(60_000_000)
    form = field + file + b"\r\n--x--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(len(form))}
    assert await eight_at_once(gateway, "/v1/audio/transcriptions", form, headers) == {200}

    assert await eight_at_once(gateway, CHAT, picture(film_url)) == {200}

    assert await eight_at_once(gateway, CHAT, chat("hi", metadata={"a": [{"a": 0}] * 240_000})) in SOME_PASS
    assert await eight_at_once(gateway, CHAT, chat("hi", metadata={"a": [[]] * 5_000_000})) == {400}
    assert await eight_at_once(gateway, CHAT, chat("hi", user="a" * 60_000_000 + "😀")) == {413}


async def test_thousands_of_stalled_clients_keep_nobody_out_and_do_not_outlast_sigterm(gateway):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    upload = f"POST {CHAT} HTTP/1.1\r\nContent-Length: 1000\r\n\r\n{{".encode()
    with contextlib.ExitStack() as clients:
        for beginning in [b"POST /v1/ch"] * 1000 + [upload] * 4200:
            reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
            clients.callback(writer.close)
            writer.write(beginning)
        assert await gateway.answers()
        assert gateway.peak_bytes() < MEMORY_LIMIT

        gateway.process.terminate()
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")
        await until(lambda: gateway.process.poll() is not None)
    assert gateway.process.returncode == 0
