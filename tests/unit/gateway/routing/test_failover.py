"""Where the gateway sends work, and how an answer outlives the call that began it."""

import asyncio

import openai
import pytest

from quartet_server.contract.report import ModelReport
from quartet_server.contract.roles import Role
from quartet_server.gateway.admin import is_loopback
from quartet_server.gateway.http import limits
from quartet_server.wire import client
from quartet_server.wire.affinity import AffinityIndex, PrefixHashes
from quartet_server.wire.messages import Generation, MediaRef, Paused
from tests.unit.gateway.scripted import ANSWER, Worker, gateway_before, until
from tests.unit.gateway.test_gateway import ask, audio, image, quick_reports, said, transcribe  # noqa: F401

pytestmark = pytest.mark.timeout(60)


async def text_of(stream):
    chunks = [chunk async for chunk in await stream]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


async def sees(gateway, *workers):
    for worker in workers:
        await gateway.shows("/status", f'"pod":"{worker.address}"')


@pytest.fixture
async def pair():
    """The first pod gets all new requests, since the second is busy."""
    first, second = Worker(), Worker()
    second.models["speech"].running = 50
    async with gateway_before(first, second) as gateway:
        await sees(gateway, first, second)
        yield gateway, first, second


@pytest.mark.parametrize(("cue", "reason"), [("die", "lost"), (Paused(), "full")])
async def test_a_stream_goes_on_in_another_pod_with_its_media_and_its_transcript(pair, cue, reason):
    gateway, first, second = pair
    first.cues["token 4"] = cue
    assert await text_of(ask(gateway, image(), audio(b"a"), stream=True)) == ANSWER
    (resumed,) = second.seen["generate"]
    assert resumed.generation.prompt == first.seen["generate"][-1].generation.prompt
    assert resumed.generation.sampling == first.seen["generate"][-1].generation.sampling
    assert (len(resumed.generation.generated), len(resumed.generation.media)) == (3, 1)
    await gateway.shows("/metrics", f'moves_total{{model="org/chat",reason="{reason}"}} 1')
    await until(lambda: not (first.open + second.open).total())


async def test_a_transcription_goes_on_in_another_pod(pair):
    gateway, first, _ = pair
    first.cues["token 2"] = "die"
    assert (await transcribe(gateway, b"sat cat mat")).text == "sat cat mat"


async def test_a_pod_that_falls_silent_is_left(monkeypatch):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.3)
    async with gateway_before(worker := Worker()) as gateway:
        worker.cues["token 4"] = asyncio.Event()
        answer = asyncio.ensure_future(text_of(ask(gateway, stream=True)))
        await until(lambda: worker.reached["token 4"])
        worker.cues.clear()
        assert await answer == ANSWER


@pytest.mark.parametrize("other_is_ready", [True, False])
async def test_a_stream_leaves_a_draining_pod_once_another_can_take_it(pair, other_is_ready):
    gateway, first, second = pair
    first.cues["token 3"] = go = asyncio.Event()
    answer = asyncio.ensure_future(text_of(ask(gateway, stream=True)))
    await until(lambda: first.reached["token 3"])
    if not other_is_ready:
        second.models["org/chat"] = ModelReport(state="loading")
        await gateway.shows("/status", '"state":"loading"')
    first.draining = True
    await gateway.shows("/status", '"draining":true')
    go.set()
    assert await answer == ANSWER
    assert [len(call.generation.generated) for call in second.seen["generate"]] == [3] * other_is_ready


async def test_a_stream_waits_for_a_pod_longer_than_a_new_request_does():
    async with gateway_before(worker := Worker(), hold_seconds=0.05) as gateway:
        worker.cues["token 3"] = "die"
        await gateway.shows("/readyz", "ok")
        answer = asyncio.ensure_future(text_of(ask(gateway, stream=True)))
        await until(lambda: not worker.alive)
        with pytest.raises(openai.InternalServerError, match="not ready within"):
            await ask(gateway)
        worker.cues, worker.alive = {}, True
        assert await answer == ANSWER


async def test_decode_computes_prompts_only_while_no_prefill_pod_is_up():
    prefill, decode = Worker(Role.PREFILL), Worker(Role.DECODE)
    async with gateway_before(prefill, decode) as gateway:
        for prefill.alive in (True, False, True):
            await (sees(gateway, prefill, decode) if prefill.alive else gateway.shows("/status", '"report":null'))
            assert await said(ask(gateway)) == ANSWER
    calls = [(call.prefill_pod, call.fallback) for call in decode.seen["generate"]]
    assert calls == [(prefill.address, False), (None, True), (prefill.address, False)]


@pytest.mark.parametrize(("bypass", "expected"), [(False, [0, 4]), (True, [2, 2])])
async def test_repeats_go_to_the_pods_that_have_them(bypass, expected):
    encoders, decoders = [Worker(Role.VISUAL) for _ in range(2)], [Worker(Role.PREFILL, Role.DECODE) for _ in range(2)]
    async with gateway_before(*encoders, *decoders) as gateway:
        await sees(gateway, *encoders, *decoders)
        for _ in range(4):
            await ask(gateway, image(b"x" * 70), extra_body={"disable_prompt_cache": bypass})
    assert sorted(len(worker.seen["encode"]) for worker in encoders) == expected
    assert sorted(len(worker.seen["generate"]) for worker in decoders) == expected


@pytest.mark.parametrize(
    ("prompt", "key", "cost"),
    [([1] * 512, "a", 8), ([1] * 256 + [2] * 999, "a", 9), ([1] * 4096, "a", 6), ([1] * 512, "b", 10)],
    ids=["512 tokens", "the shared start", "at most four", "another image"],
)
def test_a_prefix_outweighs_some_load(prompt, key, cost):
    def marks(prompt, key):
        return PrefixHashes.of_prompt(Generation("m", "f", [9, *prompt], 1, media=[MediaRef(key, 1, token=9)]))

    history = AffinityIndex()
    history.note(marks([1] * 4096, "a"))
    assert history.cost(10, marks(prompt, key))[0] == cost


async def test_decode_is_told_of_the_answers_that_a_stop_string_ended(pair):
    gateway, first, _ = pair
    stopped = await ask(gateway, stop="sat")
    for _ in range(2):
        await ask(gateway)
    assert [call.stopped for call in first.seen["generate"]] == [[], [stopped.usage.completion_tokens], []]


@pytest.mark.parametrize(("limit", "value"), [("MAX_OPEN_REQUESTS", 1), ("MAX_OPEN_BYTES", 6000)])
async def test_a_full_gateway_refuses_until_it_has_room(pair, monkeypatch, limit, value):
    gateway, first, _ = pair
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.setattr(limits, "OPEN_BODIES", 0)
    first.cues["token 2"] = go = asyncio.Event()
    waiting = ask(gateway, user="x" * 4000)
    await until(lambda: first.reached["token 2"])
    with pytest.raises(openai.RateLimitError) as caught:
        await ask(gateway, user="x" * 4000)
    assert caught.value.response.headers["retry-after"] == "2"
    go.set()
    await waiting
    await gateway.shows("/metrics", "open_requests 0.0")
    assert await said(ask(gateway, user="x" * 4000)) == ANSWER


@pytest.mark.parametrize(
    ("query", "token", "status"),
    [
        ("role=decode", "wrong", 401),
        ("role=gateway", "token", 400),
        ("role=decode&seconds=nan", "token", 400),
        ("role=decode&seconds=61", "token", 400),
        ("role=decode&second=1", "token", 400),
    ],
)
async def test_a_wrong_call_to_the_profiler_is_refused(pair, query, token, status):
    async with pair[0].http.post(f"/admin/profile?{query}", headers={"Authorization": f"Bearer {token}"}) as response:
        assert (response.status, (await response.json())["error"]["type"]) == (status, "invalid_request_error")


def test_only_loopback_counts_as_a_forwarded_port():
    hosts = ["127.0.0.1", "::1", "::ffff:127.0.0.1", "192.0.2.7", "::ffff:192.0.2.7"]
    assert list(map(is_loopback, hosts)) == [True, True, True, False, False]
