"""The probes."""

import pytest

from quartet_server.gateway import app
from tests.unit.gateway.client_calls import ask, said
from tests.unit.gateway.scripted import ANSWER

pytestmark = pytest.mark.timeout(60)


async def test_readiness_outlasts_the_pods_and_ends_with_the_drain(gateway, worker, monkeypatch):
    await gateway.shows("/readyz", "ok")
    worker.alive = False
    await gateway.shows("/status", '"report":null')
    assert (await gateway.get("/readyz")).status == 200
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    await gateway.service.drain()
    assert (await gateway.get("/readyz")).status == 503
    assert (await gateway.get("/healthz")).status == 200
    worker.alive = True
    assert await said(ask(gateway)) == ANSWER
