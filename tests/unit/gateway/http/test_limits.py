"""Each limit, from the spec to the refusal."""

import asyncio

import openai
import pytest

from quartet_operator.plan import gateway_settings
from quartet_operator.spec.resource import Spec
from quartet_server.gateway import memory
from quartet_server.gateway.http import exchange, limits
from tests.support.tools import TOOLS
from tests.unit.gateway.client_calls import ask, audio, image, said, transcribe
from tests.unit.gateway.scripted import ANSWER, gateway_before, until

pytestmark = pytest.mark.timeout(60)
LIMITS = {
    "bodySize": "8Ki",
    "jsonDepth": 8,
    "mediaItems": 2,
    "imagePixels": 77,
    "audioSeconds": 5,
    "choices": 3,
    "transcriptionSeconds": 9,
    "schemaSize": 200,
    "speechCharacters": 10,
}


@pytest.fixture
async def limited(worker):
    spec = Spec.model_validate({"models": [{"uri": "hf://a/b"}], "gateway": {"limits": LIMITS}})
    async with gateway_before(worker, limits=gateway_settings(spec, {}).limits) as gateway:
        yield gateway


@pytest.mark.parametrize(
    ("parts", "options", "cause"),
    [
        ([image(bytes(8192))], {}, "limit of 8192 B"),
        ([], {"metadata": {"a": [[[[[[[1]]]]]]]}}, "8 levels"),
        ([image(), image(), audio()], {}, "limit is 2"),
        ([], {"n": 4}, "limit is 3"),
        ([], {"tools": TOOLS}, "limit is 200"),
    ],
)
async def test_a_request_past_a_limit_reaches_no_worker(limited, worker, parts, options, cause):
    with pytest.raises(openai.APIStatusError, match=cause):
        await ask(limited, *parts, **options)
    assert not worker.seen["encode"] + worker.seen["generate"]


async def test_a_text_to_speak_is_limited(limited):
    with pytest.raises(openai.BadRequestError, match="11 characters, and the limit is 10"):
        await limited.client.audio.speech.create(model="speech", voice="alloy", input="Hello there")


async def test_a_request_at_the_limits_passes_and_the_encoders_are_told_theirs(limited, worker):
    assert len((await ask(limited, image(), audio(), n=3)).choices) == 3
    await transcribe(limited)
    told = [call.pixel_limit if call.kind == "image" else call.seconds_limit for call in worker.seen["encode"]]
    assert sorted(told) == [5, 9, 77]


@pytest.mark.parametrize("full_of", ["requests", "bytes"])
async def test_a_full_gateway_refuses_until_it_has_room(pair, monkeypatch, full_of):
    gateway, first, _ = pair
    if full_of == "requests":
        monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 1)
    else:
        monkeypatch.setattr(limits, "REQUEST_BYTES", 300 << 20)
        monkeypatch.setattr(exchange, "REQUEST_BYTES", 300 << 20)
        monkeypatch.setattr(memory, "MAX_QUEUE_SECONDS", 0)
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
