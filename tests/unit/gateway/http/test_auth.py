"""API keys."""

import json

import openai
import pytest

from quartet_server.gateway.http import auth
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


async def test_keys_are_replaced_while_it_runs_and_none_lets_nobody_in(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "REREAD_SECONDS", -1)
    async with gateway_before(Worker(), api_key_folder=str(tmp_path)) as gateway:
        for content, taken in [
            (b"old\n", ["old"]),
            (b"\xef\xbb\xbfnew \r\n\r\n# old\r\ntwo", ["new", "two"]),
            (b"", []),
        ]:
            (tmp_path / "keys").write_bytes(content)
            keys = ("old", "new", "two", "# old", "")
            assert [key for key in keys if await status_of(gateway, "/v1/models", key) == 200] == taken
