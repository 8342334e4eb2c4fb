"""Small files that are costly to decode, in a pod of 2Gi whose memory is measured from outside."""

import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from PIL import Image

from tests.support.chat import check
from tests.support.deployment import eventually, serve
from tests.support.prompts import picture, user
from tests.unit.media.test_audio import encoded
from tests.unit.media.test_image_plan import jpeg_that_claims
from tests.unit.media.test_images import png, saved

pytestmark = pytest.mark.long

BUDGET = 2 << 30


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    spec = {
        "models": [zoo.model("idefics3"), zoo.model("whisper")],
        "decode": {"resources": {"limits": {"memory": BUDGET}}},
        "gateway": {"limits": {"transcriptionSeconds": 20}},
    }
    with serve(tmp_path_factory.mktemp("heavy_media"), spec) as deployment:
        yield deployment


def describe(pods, file):
    image = {"url": "data:image/jpeg;base64," + base64.b64encode(file).decode(), "detail": "low"}
    messages = [user([{"type": "image_url", "image_url": image}])]
    options = {"temperature": 0, "max_tokens": 4, "extra_body": {"disable_prompt_cache": True}}
    return pods.client.chat.completions.create(model="idefics3", messages=messages, **options).choices


def high_water_bytes(process):
    (line,) = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) << 10


def test_photos_of_108_megapixels_are_answered_within_the_budget_and_beside_an_ordinary_one(pods, zoo):
    processes = [*pods.ranks("decode"), *pods.processes("quartet_server.worker")]
    huge, small = (saved(Image.new("RGB", size, "navy"), "JPEG") for size in [(12_000, 9000), (120, 90)])
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(describe, [pods] * 4, [huge] * 4)
        check(pods, "idefics3", zoo["idefics3"], [picture(1), "What is this?"])
        assert list(answers) == [describe(pods, small)] * 4
    assert sum(map(high_water_bytes, processes)) < 0.75 * BUDGET
    eventually(pods.idle)


REFUSED = {
    "the limit for a side is 100,000": png(10_000_000, 1, 1, 0, bytes(1_250_000)),
    "the limit in this pod is": jpeg_that_claims(12_000, 9000, progressive=True, subsampling=0),
}


@pytest.mark.parametrize("limit", REFUSED)
def test_an_image_that_cannot_be_taken_gets_a_400_with_the_limit(pods, limit):
    with pytest.raises(openai.BadRequestError, match=limit) as refusal:
        describe(pods, REFUSED[limit])
    assert refusal.value.code == "invalid_image"


def test_a_recording_past_the_limit_gets_a_400_with_the_limit(pods):
    with pytest.raises(openai.BadRequestError, match="limit of 20 seconds"):
        pods.client.audio.transcriptions.create(model="whisper", file=encoded("flac", "flac", 8000, "mono", 25))
