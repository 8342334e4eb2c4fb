"""The list of models, the transcription route's options, and the shape of errors."""

import io

import aiohttp
import openai
import pytest

from quartet_server.contract.limits import DEFAULT_LIMITS
from tests.unit.gateway.client_calls import transcribe

pytestmark = pytest.mark.timeout(60)


async def test_models_are_listed_and_found_by_names_with_slashes(gateway):
    assert [model.id async for model in gateway.client.models.list()] == ["org/chat", "speech"]
    assert (await gateway.client.models.retrieve("org/chat")).id == "org/chat"
    assert (await gateway.get("/v1/models/org/chat")).status == 200


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"extra_body": {"timestamp_granularities": "word"}}, "timestamp_granularities"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"temperature": float("nan")}, "temperature"),
        ({"language": "de"}, "language"),
        ({"prompt": "Names"}, "prompt"),
    ],
)
async def test_a_transcription_option_that_cannot_be_obeyed_is_refused(gateway, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await transcribe(gateway, **options)
    assert caught.value.param == param


async def oversized_body():
    for _ in range(DEFAULT_LIMITS.body_bytes // 2**20 + 1):
        yield b" " * 2**20


async def test_every_error_has_openais_shape(gateway):
    chat = "/v1/chat/completions"
    transcriptions = "/v1/audio/transcriptions"
    messages = [{"role": "user", "content": "hi"}]
    for method, path, options, status in [
        ("GET", "/v1/nothing", {}, 404),
        ("GET", "/v1/models/made-up", {}, 404),
        ("GET", chat, {}, 405),
        ("POST", chat, {"data": "{"}, 400),
        ("POST", chat, {"json": {"model": "made-up", "messages": messages}}, 404),
        ("POST", chat, {"json": {"model": "speech", "messages": messages}}, 400),
        ("POST", chat, {"data": io.BytesIO(bytes(DEFAULT_LIMITS.body_bytes + 1))}, 413),
        ("POST", chat, {"data": oversized_body()}, 413),
        ("POST", chat, {"data": "{}", "compress": "gzip"}, 415),
        ("POST", transcriptions, {"json": {}}, 400),
        ("POST", transcriptions, {"data": "x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400),
        (
            "POST",
            transcriptions,
            {"data": aiohttp.FormData({"model": "speech", "file": "a.wav"}, default_to_multipart=True)},
            400,
        ),
        ("POST", transcriptions, {"data": {"model": "org/chat", "file": io.BytesIO(b"a")}}, 400),
    ]:
        async with aiohttp.request(method, str(gateway.client.base_url.join(path)), **options) as response:
            assert response.status == status, (path, await response.text())
            assert (await response.json())["error"].keys() == {"message", "type", "param", "code"}
    assert "made-up" not in (await gateway.get("/metrics")).text
