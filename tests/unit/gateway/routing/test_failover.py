"""How an answer outlives the call that began it."""

import asyncio

import openai
import pytest
from msgspec.structs import replace

from quartet_server.contract.report import ModelReport
from quartet_server.gateway.pipelines import chat
from quartet_server.gateway.routing.attempts import ATTEMPTS
from quartet_server.wire import client
from quartet_server.wire.messages import Failure, Paused
from tests.unit.gateway.client_calls import ask, audio, image, said, text_of, transcribe
from tests.unit.gateway.scripted import ANSWER, CARDS, TOKENIZER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize("moment", ["image prepared", "image encoded", "audio encoded", "token 1"])
async def test_a_pod_lost_before_the_first_token_costs_nothing(moment):
    doomed = Worker()
    busy = Worker()
    doomed.cues[moment] = "die"
    busy.models["speech"].running = 50
    async with gateway_before(doomed, busy) as gateway:
        await gateway.sees(doomed)
        assert await said(ask(gateway, audio() if "audio" in moment else image())) == ANSWER
        assert not doomed.alive


@pytest.mark.parametrize(("cue", "reason"), [("die", "lost"), (Paused(), "full")])
async def test_a_stream_goes_on_in_another_pod_with_its_media_and_its_transcript(pair, cue, reason):
    gateway, first, second = pair
    first.cues["token 4"] = cue
    assert await text_of(ask(gateway, image(), audio(b"a"), stream=True)) == ANSWER
    (resumed,) = second.seen["generate"]
    assert resumed.generation.prompt == first.seen["generate"][-1].generation.prompt
    assert resumed.generation.sampling == first.seen["generate"][-1].generation.sampling
    assert len(resumed.generation.generated) == 3
    assert len(resumed.generation.media) == 1
    await gateway.shows("/metrics", f'moves_total{{model="org/chat",reason="{reason}"}} 1')
    await until(lambda: not (first.open + second.open).total())


async def test_a_transcription_goes_on_in_another_pod(pair):
    gateway, first, _ = pair
    first.cues["token 2"] = "die"
    assert (await transcribe(gateway, b"sat cat mat")).text == "sat cat mat"


async def test_a_pod_that_falls_silent_is_left(worker, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.3)
    async with gateway_before(worker) as gateway:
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


async def test_a_stream_waits_for_a_pod_longer_than_a_new_request_does(worker):
    async with gateway_before(worker, hold_seconds=0.05) as gateway:
        worker.cues["token 3"] = "die"
        await gateway.shows("/readyz", "ok")
        answer = asyncio.ensure_future(text_of(ask(gateway, stream=True)))
        await until(lambda: not worker.alive)
        with pytest.raises(openai.InternalServerError, match="not ready within"):
            await ask(gateway)
        worker.cues = {}
        worker.alive = True
        assert await answer == ANSWER


@pytest.fixture
def renders(monkeypatch):
    """The fingerprint of the model for which each chat prompt is made."""
    fingerprints = []
    chat_prompt = chat.chat_prompt

    def counted(model, *arguments, **options):
        fingerprints.append(model.card.fingerprint)
        return chat_prompt(model, *arguments, **options)

    monkeypatch.setattr(chat, "chat_prompt", counted)
    return fingerprints


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("moment", ["image prepared", "image encoded", "token 1", "token 4"])
async def test_a_prompt_is_rendered_once_across_a_lost_encoder_or_decode_pod(pair, renders, moment, choices):
    gateway, first, second = pair
    first.cues[moment] = "die"
    answer = await ask(gateway, image(), n=choices)
    assert [choice.message.content for choice in answer.choices] == [ANSWER] * choices
    assert not first.alive
    assert renders == ["f"]
    assert second.seen["generate"][-1].generation.media[0].pod == second.address
    await until(lambda: not (first.open + second.open).total())


async def test_failed_encodes_and_failed_generations_share_one_allowance_of_attempts(gateway, worker, renders):
    worker.cues = {"image prepared": Failure(503, "A rank stopped answering.")}
    worker.cues["token 1"] = worker.cues["image prepared"]
    asking = ask(gateway, image())
    await until(lambda: worker.reached["image prepared"])
    del worker.cues["image prepared"]
    with pytest.raises(openai.InternalServerError, match="stopped answering"):
        await asking
    assert len(worker.seen["encode"]) == ATTEMPTS
    assert len(worker.seen["generate"]) < ATTEMPTS
    assert renders == ["f"]
    await gateway.shows("/metrics", f'retries_total{{model="org/chat"}} {ATTEMPTS - 1}')


async def test_a_rollout_before_the_first_token_gets_a_prompt_for_the_new_model(renders):
    old = Worker()
    new = Worker()
    new.models["org/chat"] = ModelReport(state="ready", fingerprint="new", running=50)
    new.cards["org/chat"] = replace(CARDS["org/chat"], fingerprint="new", chat_template="new<image>")
    old.cues["token 1"] = "die"
    new.alive = False
    async with gateway_before(old, new) as gateway:
        await gateway.shows("/v1/models/org/chat", "task")  # so the old version's card is known first
        new.alive = True
        await gateway.sees(new)
        assert await said(ask(gateway, image(b"a"))) == ANSWER
    (call,) = new.seen["generate"]
    assert renders == ["f", "new"]
    assert call.generation.fingerprint == "new"
    assert call.generation.prompt == TOKENIZER.encode("new<image>").ids
