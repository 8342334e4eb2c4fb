"""Media by URL. The check of addresses is tested as a function, and against this test's own server on loopback."""

import asyncio

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from quartet_server.contract.limits import Limits
from quartet_server.gateway.http import limits
from quartet_server.gateway.http.addresses import may_connect
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.metrics import GatewayMetrics
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)

NOT_PUBLIC = [
    "127.0.0.1",
    "127.8.8.8",
    "0.0.0.0",
    "10.1.2.3",
    "172.16.0.1",
    "192.168.1.1",
    "169.254.169.254",
    "100.64.0.1",
    "168.63.129.16",
    "192.0.0.192",
    "224.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "fd00::1",
    "fe80::1",
    "ff02::1",
    "::ffff:10.0.0.1",
    "64:ff9b::a00:1",
    "2002:a00:1::",
    "2001::1",
    "::10.0.0.1",
]


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_an_address_that_is_not_public_is_refused(address):
    assert not may_connect("files.example", address, [])


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800:21f::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"])
def test_a_public_address_is_allowed(address):
    assert may_connect("files.example", address, [])


@pytest.mark.parametrize(
    ("host", "entry", "allowed"),
    [
        ("Store.Team.svc.", "store.team.svc", True),
        ("a.store.team.svc", "store.team.svc", False),
        ("store.team.svc", "*.team.svc", True),
        ("storeteam.svc", "*.team.svc", False),
        ("anything", "10.0.0.0/24", True),
        ("10.0.1.7", "10.0.1.0/24", False),
        ("anything", "fd00::/8", False),
    ],
)
def test_the_spec_allows_names_and_blocks(host, entry, allowed):
    assert may_connect(host, "10.0.0.7", [entry]) is allowed


@pytest.fixture
async def site():
    """A web server on loopback, which lists the names that it is asked for in `asked`."""

    async def answer(request):
        name = request.match_info["name"]
        server.asked.append(name)
        if name == "moved":
            raise web.HTTPFound(request.query.get("to", "/moved"))
        if name == "missing":
            raise web.HTTPNotFound
        if name == "photo":
            return web.Response(body=b"pixels %d" % len(server.asked))
        response = web.StreamResponse()
        await response.prepare(request)
        while name == "endless":
            await response.write(bytes(1 << 16))
        return await asyncio.Event().wait()

    app = web.Application()
    app.router.add_get("/{name}", answer)
    async with TestServer(app) as server:
        server.asked = []
        yield server


def photo(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


async def test_a_file_is_fetched_through_redirects_and_new_bytes_at_its_url_are_seen(site, worker):
    async with gateway_before(worker, allowed_media_hosts=["127.0.0.1"]) as gateway:
        for path in ("/photo", "/moved?to=photo"):
            await ask(gateway, photo(site.make_url(path)))
    assert [call.data for call in worker.seen["encode"]] == [b"pixels 1", b"pixels 3"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_never_connected_to_unless_allowed(site, host):
    async with gateway_before(Worker()) as gateway:
        with pytest.raises(openai.BadRequestError, match="cannot be fetched"):
            await ask(gateway, photo(f"http://{host}:{site.port}/photo"))
    assert not site.asked


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("moved?to=http://127.0.0.1:{port}/photo", "allowedMediaHosts"),
        ("moved?to=file:///photo", "only http"),
        ("moved", "more than 3 times"),
        ("missing", "HTTP 404"),
        ("slow", "over 1 seconds"),
        ("endless", "limit of 1 MiB"),
    ],
)
async def test_a_fetch_keeps_to_its_limits_and_each_redirect_is_checked(site, path, cause):
    limits = Limits(body_bytes=1 << 20, **({"fetch_seconds": 1} if path == "slow" else {}))
    async with gateway_before(Worker(), allowed_media_hosts=["localhost"], limits=limits) as gateway:
        with pytest.raises(openai.APIStatusError, match=cause) as caught:
            await ask(gateway, photo(f"http://localhost:{site.port}/{path.format(port=site.port)}"), stream=True)
    assert caught.value.status_code == (413 if path == "endless" else 400)
    assert "photo" not in site.asked


async def test_fetching_can_be_switched_off(site):
    async with gateway_before(Worker(), allowed_media_hosts=["127.0.0.1"], fetch_media=False) as gateway:
        with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
            await ask(gateway, photo(site.make_url("/photo")))
    assert not site.asked


async def test_a_large_file_waits_for_memory_and_that_wait_is_not_the_servers_time(site, worker, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_FETCH_BYTES", 0)
    monkeypatch.setattr(limits, "request_capacity", lambda largest_request: 64 << 20)
    accounts = []
    monkeypatch.setattr(GatewayMetrics, "follow", lambda _, budget: accounts.append(MemoryAccount(budget)))
    async with gateway_before(worker, allowed_media_hosts=["127.0.0.1"], limits=Limits(fetch_seconds=1)) as gateway:
        [other_request] = accounts
        other_request.charge(40 << 20, "Another request")
        asking = ask(gateway, photo(site.make_url("/photo")))
        await until(lambda: site.asked)
        await asyncio.wait([asking], timeout=1.1)
        assert not asking.done()
        other_request.close()
        await asking
    assert [call.data for call in worker.seen["encode"]] == [b"pixels 1"]
