"""Calls from other sites' pages."""

import pytest

from tests.unit.gateway.scripted import Worker, gateway_before

pytestmark = pytest.mark.timeout(60)

ORIGIN = "https://app.example"
ALLOWED = "access-control-allow-origin"
BODY = {"model": "org/chat", "prompt": "the", "stream": True}


async def preflight(gateway, origin):
    headers = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-sdk"}
    async with gateway.http.options("/v1/completions", headers={"origin": origin, **headers}) as response:
        return response


async def post(gateway, origin, key):
    headers = {"origin": origin, "authorization": f"Bearer {key}"}
    async with gateway.http.post("/v1/completions", json=BODY, headers=headers) as response:
        return response


async def test_only_a_listed_origin_is_allowed_and_it_still_needs_a_key(monkeypatch):
    monkeypatch.setenv("QUARTET_API_KEY", "right")
    async with gateway_before(Worker(), allowed_origins=[ORIGIN]) as gateway:
        allowed = await preflight(gateway, ORIGIN)
        assert allowed.status == 200
        assert allowed.headers[ALLOWED] == ORIGIN
        assert allowed.headers["access-control-allow-headers"] == "authorization,x-sdk"
        for key, status in (("right", 200), ("wrong", 401)):
            response = await post(gateway, ORIGIN, key)
            assert response.status == status
            assert response.headers[ALLOWED] == ORIGIN
            assert "x-request-id" in response.headers["access-control-expose-headers"]
        assert ALLOWED not in (await preflight(gateway, "https://other.example")).headers
        assert ALLOWED not in (await post(gateway, "https://other.example", "right")).headers


async def test_by_default_no_origin_is_allowed(gateway):
    assert ALLOWED not in (await preflight(gateway, ORIGIN)).headers
    assert ALLOWED not in (await post(gateway, ORIGIN, "none")).headers
