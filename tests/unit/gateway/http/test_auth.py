"""API keys, request ids, and roles that have no pod until they are wanted."""

import json
import logging

import openai
import pytest

from quartet_server.contract.roles import Role
from quartet_server.gateway.http import auth
from tests.unit.gateway.scripted import ANSWER, Worker, gateway_before
from tests.unit.gateway.test_gateway import ask, image, quick_reports, said  # noqa: F401

pytestmark = pytest.mark.timeout(60)


async def status_of(gateway, path, key=None, method="GET"):
    async with gateway.http.request(
        method, path, headers={"Authorization": f"Bearer {key}"} if key is not None else {}
    ) as it:
        return it.status


async def test_every_route_but_the_probes_the_metrics_and_the_page_needs_a_key(tmp_path):
    (tmp_path / "team").write_text("right")
    async with gateway_before(Worker(), api_key_folder=str(tmp_path)) as gateway:
        paths = json.loads((await gateway.get("/openapi.json"))[1])["paths"]
        routes = [(path, method) for path, it in paths.items() for method in it] + [("/admin/profile", "POST")]
        assert {
            await status_of(gateway, path, key, method) for path, method in routes for key in (None, "", "wrong")
        } == {401}
        assert [await status_of(gateway, path) for path in ("/", "/page/chat.js", "/healthz", "/metrics")] == [200] * 4
        assert [await status_of(gateway, path, "token") for path in ("/status", "/v1/models")] == [200, 401]
        assert await status_of(gateway, "/admin/profile", "right", "POST") == 401
        with pytest.raises(openai.AuthenticationError) as caught:
            await ask(gateway)
        assert caught.value.code == "invalid_api_key"
        gateway.client = gateway.client.with_options(api_key="right")
        assert await said(ask(gateway)) == ANSWER


async def test_keys_are_replaced_while_it_runs_and_none_lets_nobody_in(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "READ_SECONDS", -1)
    async with gateway_before(Worker(), api_key_folder=str(tmp_path)) as gateway:
        for content, taken in [
            (b"old\n", ["old"]),
            (b"\xef\xbb\xbfnew \r\n\r\n# old\r\ntwo", ["new", "two"]),
            (b"", []),
        ]:
            (tmp_path / "keys").write_bytes(content)
            keys = ("old", "new", "two", "# old", "")
            assert [key for key in keys if await status_of(gateway, "/v1/models", key) == 200] == taken


@pytest.mark.parametrize(("given", "kept"), [("mine-1", True), ('a" b', False)])
async def test_a_request_has_an_id_and_one_line_in_the_log_without_its_prompt(caplog, given, kept):
    caplog.set_level(logging.INFO, "quartet_server.requests")
    async with gateway_before(Worker()) as gateway:
        reply = await ask(gateway, {"type": "text", "text": "secret"}, extra_headers={"x-request-id": given})
    (line,) = (it.fields for it in caplog.records if it.name == "quartet_server.requests")
    assert reply._request_id == given if kept else reply._request_id.startswith("req_")
    assert line | {"seconds": 0} == {"route": "chat", "model": "org/chat", "status": 200, "seconds": 0}


async def test_a_sleeping_deployment_is_ready_and_says_which_stages_a_request_wants():
    worker = Worker()
    worker.alive = False
    async with gateway_before(worker, sleepers=list(Role)) as gateway:
        await gateway.shows("/readyz", "ok")
        await gateway.shows("/status", '"org/chat":{"state":"asleep","error":null}')
        await gateway.shows("/status", '"wanted":[]')
        asking = ask(gateway, image())
        await gateway.shows("/status", '"wanted":["visual","prefill","decode"]')
        worker.alive = True
        assert await said(asking) == ANSWER


async def test_a_pod_of_another_wire_version_is_sent_nothing():
    old, new = Worker(), Worker()
    new.wire += 1
    old.models["speech"].running = 50
    async with gateway_before(new, old) as gateway:
        await gateway.shows("/status", f'"pod":"{new.address}"')
        assert await said(ask(gateway)) == ANSWER
    assert not new.seen
