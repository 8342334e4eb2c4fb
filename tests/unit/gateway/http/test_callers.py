"""Callers at a real gateway: their limits, their models and their usage."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import openai
import pytest

from quartet_server.contract.settings import CallerSettings
from quartet_server.runtime import logs
from tests.support.deployment import samples
from tests.unit.gateway.client_calls import ask, image, said, transcribe
from tests.unit.gateway.scripted import ANSWER, Worker, gateway_before, settings_for, until

pytestmark = pytest.mark.timeout(60)


@asynccontextmanager
async def two_teams(folder, worker, isolate_caches=False, **of_team_a):
    (folder / "team-a").write_text("key-a\nspare-a\n")
    (folder / "team-b").write_text("key-b")
    fields = {"callers": [CallerSettings(name="team-a", **of_team_a)], "isolate_caches": isolate_caches}
    async with gateway_before(worker, api_key_folder=str(folder), **fields) as gateway:
        yield gateway


def with_key(gateway, key):
    gateway.client = gateway.client.with_options(api_key=key)
    return gateway


async def test_a_callers_keys_share_its_limit_which_touches_no_other_and_changes_live(tmp_path):
    worker = Worker()
    async with two_teams(tmp_path, worker, requests_per_minute=2) as gateway:
        stream = await ask(with_key(gateway, "key-a"), stream=True)
        assert stream.response.headers["x-ratelimit-remaining-requests"] == "1"
        await stream.close()
        await ask(with_key(gateway, "spare-a"))
        with pytest.raises(openai.RateLimitError) as refusal:
            await ask(gateway)
        assert refusal.value.code == "rate_limit_exceeded"
        assert 1 < int(refusal.value.response.headers["retry-after"]) <= 30
        assert refusal.value.response.headers["x-ratelimit-limit-requests"] == "2"
        async with gateway.http.post("/v1/messages", headers={"x-api-key": "key-a"}, json={}) as response:
            assert (await response.json())["error"]["type"] == "rate_limit_error"
        assert await said(ask(with_key(gateway, "key-b"))) == ANSWER

        gateway.service.configure(settings_for([worker], callers=[CallerSettings(name="team-a")]))
        assert await said(ask(with_key(gateway, "key-a"))) == ANSWER


async def test_a_stream_is_not_cut_at_the_limit_and_one_that_is_left_is_charged(tmp_path):
    worker = Worker()
    async with two_teams(tmp_path, worker, tokens_per_minute=1) as gateway:
        assert await said(ask(with_key(gateway, "key-a"))) == ANSWER
        with pytest.raises(openai.RateLimitError, match="1 tokens a minute"):
            await ask(gateway)

        worker.cues["token 4"] = asyncio.Event()
        stream = await ask(with_key(gateway, "key-b"), stream=True)
        await anext(stream)
        await stream.close()
        await gateway.shows("/metrics", 'caller_requests_total{caller="team-b",model="org/chat",status="499"} 1')
        page = (await gateway.get("/metrics")).text
    assert samples(page, "quartet_gateway_caller_tokens_total", caller="team-b", kind="completion")[0] in (1, 2, 3)


async def test_a_model_that_a_caller_may_not_use_does_not_exist_for_it(tmp_path):
    async with two_teams(tmp_path, Worker(), models=["speech"]) as gateway:
        client = with_key(gateway, "key-a").client
        assert [model.id for model in (await client.models.list()).data] == ["speech"]
        assert (await transcribe(gateway)).text == "hello"
        message = {"role": "user", "content": "hi"}
        bodies = {
            "/v1/chat/completions": {"messages": [message]},
            "/v1/completions": {"prompt": "hi"},
            "/v1/responses": {"input": "hi"},
            "/v1/messages": {"messages": [message], "max_tokens": 1},
            "/v1/messages/count_tokens": {"messages": [message]},
            "/v1/embeddings": {"input": "hi"},
            "/v1/audio/speech": {"input": "hi"},
            "/tokenize": {"prompt": "hi"},
        }
        headers = {"x-api-key": "key-a"}
        for path, body in bodies.items():
            async with gateway.http.post(path, headers=headers, json={"model": "org/chat", **body}) as response:
                assert "The models are: speech." in await response.text(), path
        for path in ("/v1/models/org/chat", "/v1/audio/voices?model=org/chat"):
            async with gateway.http.get(path, headers=headers) as response:
                assert response.status == 404
        assert await said(ask(with_key(gateway, "key-b"))) == ANSWER


async def test_the_counters_and_the_log_add_up_to_the_responses_usage(tmp_path, caplog):
    caplog.handler.setFormatter(logs._JsonFormatter())
    caplog.set_level(logging.INFO, "quartet_server.requests")
    async with two_teams(tmp_path, Worker()) as gateway:
        usages = [(await ask(with_key(gateway, "key-a"), n=n, max_tokens=3 * n)).usage for n in (1, 2)]
        chunks = [chunk async for chunk in await ask(gateway, stream=True, stream_options={"include_usage": True})]
        usages.append(chunks[-1].usage)
        heard = await transcribe(with_key(gateway, "key-b"))
        await until(lambda: caplog.text.count("A request ended.") == 4)
        page = (await gateway.get("/metrics")).text
    lines = [line for line in map(json.loads, caplog.text.splitlines()) if line.get("caller") == "team-a"]
    for kind in ("prompt", "completion"):
        expected = [getattr(usage, f"{kind}_tokens") for usage in usages]
        assert samples(page, "quartet_gateway_caller_tokens_total", caller="team-a", kind=kind) == [sum(expected)]
        assert [line[f"{kind}_tokens"] for line in lines] == expected
    assert samples(page, "quartet_gateway_caller_audio_seconds_total", caller="team-b") == [heard.usage.seconds]
    assert "key-a" not in page + caplog.text


async def test_no_salt_of_a_clients_own_reaches_another_callers_cache(tmp_path):
    worker = Worker()
    async with two_teams(tmp_path, worker, isolate_caches=True) as gateway:
        await ask(with_key(gateway, "key-a"), image())
        await ask(with_key(gateway, "spare-a"), image())
        await ask(with_key(gateway, "key-b"), image())
        stolen = worker.seen["generate"][0].generation.cache_salt
        await ask(gateway, extra_body={"cache_salt": stolen})
    first, again, *others = (request.generation.cache_salt for request in worker.seen["generate"])
    assert first == again
    assert len({first, *others}) == 3


async def test_a_key_in_two_entries_and_a_caller_with_no_entry_are_logged_once(tmp_path, caplog):
    (tmp_path / "a").write_text("same-key")
    (tmp_path / "b").write_text("same-key")
    callers = [CallerSettings(name="misspelt")]
    async with gateway_before(Worker(), api_key_folder=str(tmp_path), callers=callers) as gateway:
        assert await said(ask(with_key(gateway, "same-key"))) == ANSWER
    assert sum('"a" and "b" have the same API key' in message for message in caplog.messages) == 1
    assert sum('lists "misspelt"' in message for message in caplog.messages) == 1
    assert "same-key" not in caplog.text
