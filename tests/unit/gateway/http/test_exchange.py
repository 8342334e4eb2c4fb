"""A request's life over HTTP: its id, its line in the log, and its end when the client leaves."""

import asyncio
import logging

import pytest

from tests.unit.gateway.client_calls import ask, audio, image
from tests.unit.gateway.scripted import Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["image prepared", "audio encoded", "image encoded", "token 1", "token 4"])
async def test_a_client_that_leaves_closes_every_call(gateway, worker, moment, stream):
    worker.cues[moment] = asyncio.Event()
    asking = ask(gateway, image(), audio(b"a"), stream=stream)
    await until(lambda: worker.reached[moment])
    if not asking.cancel():
        await asking.result().close()
    await gateway.shows("/metrics", 'requests_total{model="org/chat",route="chat",status="499"} 1')
    await until(lambda: not worker.open.total())
    assert "open_requests 0.0" in (await gateway.get("/metrics")).text


@pytest.mark.parametrize(("given", "kept"), [("mine-1", True), ('a" b', False)])
async def test_a_request_has_an_id_and_one_line_in_the_log_without_its_prompt(caplog, given, kept):
    caplog.set_level(logging.INFO, "quartet_server.requests")
    async with gateway_before(Worker()) as gateway:
        reply = await ask(gateway, {"type": "text", "text": "secret"}, extra_headers={"x-request-id": given})
    (line,) = (record.fields for record in caplog.records if record.name == "quartet_server.requests")
    assert reply._request_id == given if kept else reply._request_id.startswith("req_")
    usage = reply.usage.model_dump(include={"prompt_tokens", "completion_tokens"}) | {"cached_tokens": 0}
    assert line | {"seconds": 0} == {"route": "chat", "model": "org/chat", "status": 200, "seconds": 0, **usage}
