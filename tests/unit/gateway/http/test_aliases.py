"""Aliases at a real gateway, whose targets are its own models and those behind a second gateway."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest

from quartet_server.contract.settings import AliasTarget, CallerSettings
from quartet_server.gateway.http import forwarding, relay
from quartet_server.gateway.routing import peers
from quartet_server.wire.messages import Failure
from tests.support.deployment import samples
from tests.unit.gateway.client_calls import ask, image, said, text_of
from tests.unit.gateway.scripted import ANSWER, TOKENIZER, Worker, gateway_before, settings_for, until

pytestmark = pytest.mark.timeout(60)

OTHER_ANSWER = "on the mat"
LOCAL = AliasTarget(model="org/chat")


@pytest.fixture(autouse=True)
def _without_waits(monkeypatch):
    monkeypatch.setattr(peers, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(relay, "PROGRESS_SECONDS", 0.02)
    monkeypatch.setattr(forwarding, "RETRY_SECONDS", (0, 0))


@asynccontextmanager
async def two_resources(folder, of_stable=None, **of_front):
    """`front` takes the keys `a` and `b`. Its alias `chat` names the model of `stable`, which gives another answer."""
    for name, entries in {"front": {"team-a": "a", "team-b": "b"}, "stable": {"front": "secret"}}.items():
        (folder / name).mkdir()
        for entry, key in entries.items():
            (folder / name / entry).write_text(key)
    keys_file = folder / "keys.json"
    keys_file.write_text(json.dumps({"stable-key": "secret"}))
    near, far = Worker(), Worker()
    far.answer = TOKENIZER.encode(OTHER_ANSWER).ids
    async with gateway_before(far, api_key_folder=str(folder / "stable"), **of_stable or {}) as stable:
        await stable.shows("/readyz", '"ok"')

        def remote(model="org/chat", **fields):
            defaults = {"deployment": "stable", "url": stable.url, "key_secret": "stable-key"}
            return AliasTarget(model=model, **defaults | fields)

        fields = {"api_key_folder": str(folder / "front"), "target_keys_file": str(keys_file), **of_front}
        async with gateway_before(near, aliases={"chat": [remote()], "ears": [remote("speech")]}, **fields) as front:

            async def point(*targets):
                """Gives `chat` these targets, and returns what the gateway says of them once it has asked each."""
                front.service.configure(settings_for([near], aliases={"chat": list(targets)}, **fields))
                while True:
                    views = json.loads((await front.get("/status")).text)["aliases"]["chat"]
                    if all(view["state"] in ("ready", "failed") for view in views):
                        return views
                    await asyncio.sleep(0.01)

            front.client = front.client.with_options(api_key="a")
            front.http.headers["authorization"] = "Bearer a"
            yield SimpleNamespace(
                front=front, stable=stable, near=near, far=far, remote=remote, point=point, keys_file=keys_file
            )


async def charged(gateway, kind, caller="team-a"):
    page = (await gateway.get("/metrics")).text
    return sum(samples(page, "quartet_gateway_caller_tokens_total", caller=caller, kind=kind))


async def test_an_alias_hides_a_model_of_its_name_and_a_caller_needs_only_the_alias(tmp_path, caplog):
    (tmp_path / "team").write_text("-")
    aliases = {"speech": [LOCAL], "unlisted": [LOCAL]}
    callers = [CallerSettings(name="team", models=["speech", "typo"])]
    async with gateway_before(Worker(), aliases=aliases, callers=callers, api_key_folder=str(tmp_path)) as gateway:
        reply = await ask(gateway, model="speech")
        assert reply.choices[0].message.content == ANSWER
        assert reply.model == "org/chat"
        [listed] = (await gateway.client.models.list()).data
        assert (listed.id, listed.root, listed.task) == ("speech", "org/chat", "chat")
        async with gateway.http.post("/tokenize", json={"prompt": "the"}, headers={"x-api-key": "-"}) as response:
            assert (await response.json())["count"] > 0
        for hidden in ("unlisted", "org/chat"):
            with pytest.raises(openai.NotFoundError, match=r"The models are: speech\."):
                await ask(gateway, model=hidden)
    assert [line for line in caplog.messages if "no model has" in line] == [
        'gateway.callers lets "team" use "typo", but no model has that name.'
    ]


async def test_another_resource_answers_in_every_dialect_and_the_first_gateway_charges_for_it(tmp_path):
    limits = [CallerSettings(name="team-a", tokens_per_minute=1000)]
    stable_limits = {"callers": [CallerSettings(name="front", requests_per_minute=77)]}
    async with two_resources(tmp_path, stable_limits, callers=limits) as both:
        client = both.front.client
        raw = await client.chat.completions.with_raw_response.create(
            model="chat", messages=[{"role": "user", "content": "hi"}], extra_headers={"x-request-id": "one"}
        )
        whole = raw.parse()
        assert whole.choices[0].message.content == OTHER_ANSWER
        assert raw.headers["x-ratelimit-limit-tokens"] == "1000"
        assert "x-ratelimit-limit-requests" not in raw.headers
        assert both.far.request_ids["generate"] == {"one"}

        assert await text_of(ask(both.front, model="chat", stream=True)) == OTHER_ANSWER
        assert (await client.responses.create(model="chat", input="hi")).output_text == OTHER_ANSWER
        async with (
            anthropic.AsyncAnthropic(base_url=both.front.url, api_key="a", max_retries=0) as other_client,
            other_client.messages.stream(
                model="chat", max_tokens=50, messages=[{"role": "user", "content": "hi"}]
            ) as stream,
        ):
            assert await stream.get_final_text() == OTHER_ANSWER
        assert await charged(both.front, "completion") == 4 * whole.usage.completion_tokens
        assert await charged(both.front, "prompt") == 4 * whole.usage.prompt_tokens

        with pytest.raises(openai.BadRequestError, match="with times"):
            await client.audio.transcriptions.create(model="ears", file=b"the", timestamp_granularities=["segment"])
        transcript = await client.audio.transcriptions.create(model="ears", file=b"the cat")
        assert transcript.text == "the cat"
        page = (await both.front.get("/metrics")).text
        assert samples(page, "quartet_gateway_caller_audio_seconds_total", model="stable/speech") == [2]
        assert samples(page, "quartet_gateway_alias_requests_total", alias="chat", model="stable/org/chat") == [4]
        assert (await client.models.retrieve("ears")).task == "transcribe"
        assert not both.near.seen["generate"]


async def test_a_large_body_arrives_whole_and_a_wrong_one_gets_the_targets_error(tmp_path):
    async with two_resources(tmp_path) as both:
        with pytest.raises(openai.BadRequestError) as refusal:
            await ask(both.front, model="chat", temperature=9)
        assert refusal.value.param == "temperature"
        data = bytes(range(256)) * 4096
        with pytest.raises(openai.BadRequestError, match="context"):
            await ask(both.front, image(data), model="chat")
        assert both.far.seen["encode"][0].data == data


async def test_conversations_are_split_by_weight_and_each_stays_with_its_target(tmp_path):
    async with two_resources(tmp_path) as both:
        await both.point(LOCAL, both.remote(weight=3))

        async def answer(*turns, **options):
            roles = ("user", "assistant", "user")
            messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
            return await said(both.front.client.chat.completions.create(model="chat", messages=messages, **options))

        first = [await answer(f"Question {number}") for number in range(60)]
        assert 8 <= Counter(first)[ANSWER] <= 22
        assert [await answer(f"Question {number}", "Yes", "Why?") for number in range(60)] == first
        assert len({await answer(f"Question {number}", prompt_cache_key="one") for number in range(20)}) == 1

        await both.point(LOCAL.model_copy(update={"weight": 0}), both.remote())
        assert {await answer(f"Question {number}") for number in range(20)} == {OTHER_ANSWER}


@pytest.mark.parametrize("streams", [True, False])
async def test_a_client_that_leaves_ends_the_work_in_the_other_resource_and_is_charged(tmp_path, streams):
    async with two_resources(tmp_path) as both:
        both.far.cues["token 3"] = asyncio.Event()
        body = {"model": "chat", "messages": [{"role": "user", "content": "hi"}], "stream": streams}
        async with aiohttp.ClientSession(headers={"x-api-key": "a"}) as session:
            asking = asyncio.ensure_future(session.post(f"{both.front.url}/v1/chat/completions", json=body))
            await until(lambda: both.far.reached["token 3"])
            await asyncio.sleep(25 * relay.PROGRESS_SECONDS)
            asking.cancel()
        await until(lambda: not both.far.open["generate"])
        await both.front.shows("/metrics", 'model="stable/org/chat",status="499"} 1')
        assert await charged(both.front, "completion") == 2


async def test_an_error_in_the_middle_of_a_stream_is_passed_on_and_counted(tmp_path):
    async with two_resources(tmp_path) as both:
        both.far.cues["token 3"] = Failure(400, "It broke.")
        with pytest.raises(openai.APIError, match="It broke"):
            await text_of(ask(both.front, model="chat", stream=True))
        await both.front.shows("/metrics", 'alias="chat",model="stable/org/chat",status="400"} 1')


async def test_a_target_that_is_wrong_says_why_and_the_others_answer_for_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        nobody = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with two_resources(tmp_path, {"aliases": {"loop": [LOCAL]}}) as both:
        for target, cause in (
            (both.remote(url=nobody), "no gateway answers"),
            (both.remote(key_secret=None), "wants an API key"),
            (both.remote("missing"), "no such model"),
            (both.remote("loop"), "cannot form a loop"),
        ):
            [view] = await both.point(target)
            assert cause in view["error"]
            with pytest.raises(openai.InternalServerError, match=cause) as refusal:
                await ask(both.front, model="chat")
            assert refusal.value.code == "target_failed"
            await both.point(target.model_copy(update={"weight": 1000}), LOCAL)
            assert await said(ask(both.front, model="chat")) == ANSWER


async def test_a_request_goes_on_to_the_next_target_before_the_gateway_knows_that_one_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "POLL_SECONDS", 1000)
    async with two_resources(tmp_path) as both:
        await both.point(LOCAL, both.remote(weight=1_000_000))
        assert await said(ask(both.front, model="chat")) == OTHER_ANSWER
        (tmp_path / "stable/front").write_text("another")
        await asyncio.sleep(1.1)  # for which a gateway keeps the keys that it has read
        assert await said(ask(both.front, model="chat")) == ANSWER


async def test_a_new_key_is_taken_without_a_restart_and_no_key_is_shown(tmp_path, caplog):
    async with two_resources(tmp_path) as both:
        (tmp_path / "stable/front").write_text("second-secret")
        await both.front.shows("/status", "wants an API key")
        both.keys_file.write_text(json.dumps({"stable-key": "second-secret"}))
        await both.front.shows("/status", '"name":"stable/org/chat","weight":1,"state":"ready"')
        assert await said(ask(both.front, model="chat")) == OTHER_ANSWER
        assert "second-secret" not in (await both.front.get("/status")).text + caplog.text


@pytest.mark.parametrize(("isolate_caches", "salts"), [(False, 1), (True, 2)])
async def test_callers_whose_caches_are_apart_stay_apart_in_the_other_resource(tmp_path, isolate_caches, salts):
    async with two_resources(tmp_path, isolate_caches=isolate_caches) as both:
        for key in "aba":
            both.front.client = both.front.client.with_options(api_key=key)
            await ask(both.front, model="chat")
        assert len({request.generation.cache_salt for request in both.far.seen["generate"]}) == salts


async def test_a_key_that_is_taken_away_is_no_longer_sent(tmp_path):
    async with two_resources(tmp_path) as both:
        await ask(both.front, model="chat")
        both.keys_file.unlink()
        with pytest.raises(openai.APIStatusError):
            while True:
                await ask(both.front, model="chat")


async def test_what_a_lost_target_had_done_is_not_charged_when_the_next_one_answers(tmp_path, monkeypatch):
    async def lost_at_work(response, exchange, target):
        exchange.context.usage.add_tokens(2, 3, 0)
        raise ConnectionResetError

    async with two_resources(tmp_path) as both:
        await both.point(LOCAL, both.remote(weight=1_000_000))
        monkeypatch.setattr(forwarding, "_pass_on", lost_at_work)
        usage = (await ask(both.front, model="chat")).usage
        await both.front.shows("/metrics", "caller_tokens_total{")
        assert await charged(both.front, "completion") == usage.completion_tokens
