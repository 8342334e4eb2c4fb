"""Gateways in front of scripted workers."""

import pytest

from quartet_server.gateway.routing import discovery
from tests.unit.gateway.scripted import Worker, gateway_before


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(discovery, "REPORT_INTERVAL", 0.05)
    monkeypatch.setattr(discovery, "HURRIED_INTERVAL", 0.01)


@pytest.fixture
def worker():
    return Worker()


@pytest.fixture
async def gateway(worker):
    async with gateway_before(worker) as gateway:
        yield gateway


@pytest.fixture
async def pair():
    """A gateway and its two pods. The first gets all new requests, since the second is busy."""
    first = Worker()
    second = Worker()
    second.models["speech"].running = 50
    async with gateway_before(first, second) as gateway:
        await gateway.sees(first, second)
        yield gateway, first, second


@pytest.fixture(autouse=True)
def token_by_token(monkeypatch):
    """A scripted worker writes its whole answer at once. A test means each of its replies to be read by itself."""
    monkeypatch.setattr("quartet_server.wire.client.can_join", lambda *_: False)
