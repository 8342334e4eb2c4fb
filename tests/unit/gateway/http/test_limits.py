"""Each limit, from the spec to the refusal."""

import openai
import pytest

from quartet_operator.plan import gateway_settings
from quartet_operator.spec.resource import Spec
from tests.support.tools import TOOLS
from tests.unit.gateway.scripted import Worker, gateway_before
from tests.unit.gateway.test_gateway import ask, audio, image, quick_reports, transcribe  # noqa: F401

LIMITS = {"bodySize": "8Ki", "jsonDepth": 8, "mediaItems": 2, "imagePixels": 77, "audioSeconds": 5, "choices": 3}
LIMITS |= {"transcriptionSeconds": 9, "schemaSize": 200, "speechCharacters": 10}


@pytest.fixture
async def limited():
    spec = Spec.model_validate({"models": [{"uri": "hf://a/b"}], "gateway": {"limits": LIMITS}})
    async with gateway_before(worker := Worker(), limits=gateway_settings(spec, {}).limits) as gateway:
        yield gateway, worker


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
async def test_a_request_past_a_limit_reaches_no_worker(limited, parts, options, cause):
    gateway, worker = limited
    with pytest.raises(openai.APIStatusError, match=cause):
        await ask(gateway, *parts, **options)
    assert not worker.seen["encode"] + worker.seen["generate"]


async def test_a_text_to_speak_is_limited(limited):
    with pytest.raises(openai.BadRequestError, match="11 characters, and the limit is 10"):
        await limited[0].client.audio.speech.create(model="speech", voice="alloy", input="Hello there")


async def test_a_request_at_the_limits_passes_and_the_encoders_are_told_theirs(limited):
    gateway, worker = limited
    assert len((await ask(gateway, image(), audio(), n=3)).choices) == 3
    await transcribe(gateway)
    told = [call.pixel_limit if call.kind == "image" else call.seconds_limit for call in worker.seen["encode"]]
    assert sorted(told) == [5, 9, 77]
