"""API keys."""

import json
import logging

import openai
import pytest

from quartet_server.runtime import logs
from tests.unit.gateway.client_calls import ask, said
from tests.unit.gateway.scripted import ANSWER, Worker, gateway_before

pytestmark = pytest.mark.timeout(60)


async def status_of(gateway, path, key=None, method="GET"):
    headers = {} if key is None else {"Authorization": f"Bearer {key}"}
    async with gateway.http.request(method, path, headers=headers) as response:
        return response.status


async def test_every_route_but_the_probes_the_metrics_and_the_page_needs_a_key(tmp_path):
    (tmp_path / "keys").write_text("right")
    async with gateway_before(Worker(), api_key_folder=str(tmp_path)) as gateway:
        paths = json.loads((await gateway.get("/openapi.json")).text)["paths"]
        routes = [(path, method) for path, operations in paths.items() for method in operations]
        for path, method in [*routes, ("/admin/profile", "POST")]:
            for key in (None, "", "wrong"):
                assert await status_of(gateway, path, key, method) == 401, (path, key)
        for path in ("/", "/page/chat.js", "/healthz", "/metrics"):
            assert await status_of(gateway, path) == 200, path
        assert await status_of(gateway, "/status", "token") == 200
        assert await status_of(gateway, "/v1/models", "token") == 401
        assert await status_of(gateway, "/admin/profile", "right", "POST") == 401
        with pytest.raises(openai.AuthenticationError) as caught:
            await ask(gateway)
        assert caught.value.code == "invalid_api_key"
        gateway.client = gateway.client.with_options(api_key="right")
        assert await said(ask(gateway)) == ANSWER


async def test_a_wrong_key_is_counted_and_logged_and_has_a_request_id(monkeypatch, caplog):
    monkeypatch.setenv("QUARTET_API_KEY", "right")
    caplog.handler.setFormatter(logs._JsonFormatter())
    caplog.set_level(logging.INFO, "quartet_server.requests")
    async with gateway_before(Worker()) as gateway:
        gateway.client = gateway.client.with_options(api_key="a-secret-of-another-service")
        with pytest.raises(openai.AuthenticationError) as caught:
            await ask(gateway)
        assert await status_of(gateway, "/no/such/route") == 401
        metrics = (await gateway.get("/metrics")).text
    assert 'requests_total{model="",route="chat",status="401"} 1' in metrics
    assert 'requests_total{model="",route="other",status="401"} 1' in metrics
    wrong, missing = (line for line in map(json.loads, caplog.text.splitlines()) if line.get("status") == 401)
    assert wrong["request_id"] == caught.value.request_id
    assert wrong["client"] == "127.0.0.1"
    assert [wrong["level"], missing["level"]] == ["warning", "info"]
    assert "a-secret" not in caplog.text


async def test_keys_are_replaced_while_it_runs_and_none_lets_nobody_in(tmp_path, monkeypatch):
    monkeypatch.setattr("quartet_server.gateway.http.keys.REREAD_SECONDS", -1)
    async with gateway_before(Worker(), api_key_folder=str(tmp_path)) as gateway:
        for content, taken in [
            (b"old\n", ["old"]),
            (b"\xef\xbb\xbfnew \r\n\r\n# old\r\ntwo", ["new", "two"]),
            (b"", []),
        ]:
            (tmp_path / "keys").write_bytes(content)
            keys = ("old", "new", "two", "# old", "")
            assert [key for key in keys if await status_of(gateway, "/v1/models", key) == 200] == taken
