import asyncio
import base64
import io
import json

import aiohttp
import openai
import pytest

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.contract.report import ModelReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway import app
from quartet_server.gateway.pipelines.transcription import WINDOWS_AT_ONCE
from quartet_server.gateway.routing import discovery
from quartet_server.gateway.routing.failover import ATTEMPTS
from quartet_server.wire.messages import Failure, MediaRef
from tests.unit.gateway.scripted import ANSWER, END, MODELS, TOKENIZER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


def image(data=b"abc", **options):
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}", **options}}


def audio(words=b"what"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(words).decode(), "format": "wav"}}


def ask(gateway, *parts, model="org/chat", **options):
    messages = [{"role": "user", "content": list(parts) or "hi"}]
    return asyncio.ensure_future(gateway.client.chat.completions.create(model=model, messages=messages, **options))


async def said(asking):
    return (await asking).choices[0].message.content


def transcribe(gateway, words=b"hello", **options):
    return asyncio.ensure_future(gateway.client.audio.transcriptions.create(model="speech", file=words, **options))


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(discovery, "REPORT_INTERVAL", 0.05)
    monkeypatch.setattr(discovery, "HURRIED_INTERVAL", 0.01)


@pytest.fixture
def worker():
    return Worker()


@pytest.fixture
async def gateway(worker):
    async with gateway_before(worker) as gateway:
        yield gateway


@pytest.mark.parametrize(
    ("options", "text", "generated", "finish"),
    [
        ({}, ANSWER, ANSWER + "<|end|>", "stop"),
        ({"stop": "t 日"}, "the cat sa", "the cat sat 日本語", "stop"),
        ({"max_completion_tokens": 2, "stop": ["cat!"]}, "the cat", "the cat", "length"),
    ],
)
async def test_an_answer_is_the_same_streamed_or_whole(gateway, worker, options, text, generated, finish):
    options = {**options, "extra_body": {"return_token_ids": True}}
    whole = await ask(gateway, **options)
    *chunks, last = [
        c async for c in await ask(gateway, stream=True, stream_options={"include_usage": True}, **options)
    ]
    choices = [chunk.choices[0] for chunk in chunks]
    ids = TOKENIZER.encode(generated).ids
    assert whole.choices[0].message.content == "".join(choice.delta.content or "" for choice in choices) == text
    assert whole.choices[0].token_ids == [token for choice in choices for token in choice.token_ids] == ids
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == TOKENIZER.encode("hi").ids
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [finish]
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == (finish, len(ids))
    assert (last.choices, last.usage) == ([], whole.usage)
    await until(lambda: not worker.open.total())


@pytest.mark.parametrize("stop", [None, "t 日", "at s", "the", "本語 o", "mat!"])
async def test_the_bytes_of_the_logprobs_join_to_the_content(gateway, stop):
    whole = (await ask(gateway, logprobs=True, top_logprobs=1, stop=stop)).choices[0]
    chunks = [chunk async for chunk in await ask(gateway, logprobs=True, top_logprobs=1, stop=stop, stream=True)]
    scores = whole.logprobs.content
    assert scores == [score for chunk in chunks for score in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(score.bytes) for score in scores).decode() == whole.message.content
    assert [score.logprob for score in scores] == [-count for count in range(1, len(scores) + 1)]
    assert all((top.token, top.logprob) == ("<|end|>", -9999) for score in scores for top in score.top_logprobs)


async def test_a_stream_has_no_usage_or_ids_unless_asked(gateway):
    body = {"model": "org/chat", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    async with gateway.http.post("/v1/chat/completions", json=body) as response:
        events = await response.text()
    assert response.content_type == "text/event-stream"
    assert events.endswith('"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
    assert "usage" not in events
    assert "token_ids" not in events


async def test_each_stage_is_sent_its_part():
    visual, hearing, prefill, decode = workers = [Worker(stage) for stage in Role]
    async with gateway_before(*workers) as gateway:
        assert await said(ask(gateway, image(b"ab"), audio(b"what now"), image(b"c", detail="high"))) == ANSWER
    assert {(call.data, call.detail) for call in visual.seen["encode"]} == {(b"ab", "low"), (b"c", "high")}
    *windows, chat = decode.seen["generate"]
    assert {(call.prefill_pod, *call.generation.media) for call in windows} == {
        (None, MediaRef(word, 1, pod=hearing.address)) for word in ("what", "now")
    }
    assert chat.prefill_pod == prefill.address
    assert [(ref.pod, ref.key) for ref in chat.generation.media] == [(visual.address, key) for key in ("6162", "63")]
    assert chat.generation.prompt == TOKENIZER.encode("<image><image>what now<image>").ids
    assert chat.generation.max_tokens == 100 - len(chat.generation.prompt)


async def test_media_is_encoded_at_once_and_held_until_the_first_token(gateway, worker):
    worker.cues = {moment: asyncio.Event() for moment in ("image prepared", "audio prepared", "token 1", "token 3")}
    asking = ask(gateway, image(), image(), audio(b""))
    await until(lambda: worker.open["encode"] == 3)
    worker.cues["image prepared"].set()
    worker.cues["audio prepared"].set()
    await until(lambda: worker.reached["token 1"] and worker.open["encode"] < 3)
    assert worker.open["encode"] == 2
    assert worker.seen["generate"][0].prefill_pod is None
    worker.cues["token 1"].set()
    await until(lambda: not worker.open["encode"])
    worker.cues["token 3"].set()
    assert await said(asking) == ANSWER


async def test_a_prompt_that_is_too_long_does_not_wait_for_its_images(gateway, worker):
    worker.cues["image encoded"] = asyncio.Event()
    with pytest.raises(openai.BadRequestError, match=r"has 120 tokens.* holds 100"):
        await ask(gateway, image(b"x" * 120), stream=True)
    await until(lambda: not worker.open.total())


async def test_one_bad_item_ends_the_work_on_the_others(gateway, worker):
    worker.cues = {"audio encoded": asyncio.Event(), "image prepared": Failure(400, "It is a PDF.", "invalid_image")}
    with pytest.raises(openai.BadRequestError, match="It is a PDF") as caught:
        await ask(gateway, audio(), image(), stream=True)
    assert caught.value.code == "invalid_image"
    await until(lambda: not worker.open.total())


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
    assert "open_requests 0.0" in (await gateway.get("/metrics"))[1]


async def test_a_burst_is_spread_over_the_pods():
    workers = [Worker(), Worker()]
    async with gateway_before(*workers) as gateway:
        for worker in workers:
            await gateway.shows("/status", f'"pod":"{worker.address}"')
        workers[0].cues["token 2"] = workers[1].cues["token 2"] = go = asyncio.Event()
        burst = [ask(gateway) for _ in range(8)]
        await until(lambda: sum(worker.open["generate"] for worker in workers) == 8)
        go.set()
        assert {await said(asking) for asking in burst} == {ANSWER}
    assert [len(worker.seen["generate"]) for worker in workers] == [4, 4]


@pytest.mark.parametrize("moment", ["image prepared", "image encoded", "audio encoded", "token 1"])
async def test_a_pod_lost_before_the_first_token_costs_nothing(moment):
    doomed, busy = Worker(), Worker()
    doomed.cues[moment] = "die"
    busy.models["speech"].running = 50
    async with gateway_before(doomed, busy) as gateway:
        await gateway.shows("/status", f'"pod":"{doomed.address}"')
        assert await said(ask(gateway, audio() if "audio" in moment else image())) == ANSWER
        assert not doomed.alive


async def test_a_stream_that_no_pod_can_go_on_with_ends_in_an_error_event(gateway, worker):
    worker.cues["token 3"] = Failure(503, "A rank stopped answering.")
    text = ""
    with pytest.raises(openai.APIError, match="stopped answering"):
        async for chunk in await ask(gateway, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "the cat"


@pytest.mark.parametrize(("status", "calls"), [(429, 1), (503, ATTEMPTS)])
async def test_a_workers_refusal_comes_before_any_stream_and_says_when_to_retry(gateway, worker, status, calls):
    worker.cues["token 1"] = Failure(status, "The queue is full.")
    with pytest.raises(openai.APIStatusError, match="The queue is full") as caught:
        await ask(gateway, stream=True)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (status, "2")
    assert len(worker.seen["generate"]) == calls


async def test_a_request_is_held_while_its_model_loads(worker):
    ready, worker.models = worker.models, dict.fromkeys(worker.models, ModelReport(state="loading"))
    async with gateway_before(worker) as gateway:
        asking = ask(gateway)
        await gateway.shows("/metrics", "held_requests 1.0")
        assert (await gateway.get("/readyz"))[0] == 503
        worker.models = ready
        assert await said(asking) == ANSWER
        assert (await gateway.get("/readyz"))[0] == 200


async def test_a_stage_with_no_pod_refuses_at_the_deadline_and_only_those_who_need_it():
    async with gateway_before(Worker(Role.PREFILL, Role.DECODE), hold_seconds=0.05) as gateway:
        await gateway.shows("/v1/models/org/chat", "task")
        assert await said(ask(gateway)) == ANSWER
        with pytest.raises(openai.InternalServerError, match="No pod runs the visual stage"):
            await ask(gateway, image())


@pytest.mark.parametrize("cause", ["No such repository", "Line 1 of its chatTemplate"])
async def test_a_failed_model_gives_its_cause_and_the_others_serve(worker, cause):
    models = [GatewayModel(name="org/chat", chat_template="{% if %}"), MODELS[1]]
    if cause == "No such repository":
        worker.models["org/chat"] = ModelReport(state="failed", error=cause)
    async with gateway_before(worker, models=models) as gateway:
        with pytest.raises(openai.InternalServerError, match=cause) as caught:
            await ask(gateway)
        assert (caught.value.status_code, caught.value.code) == (503, "model_failed")
        assert (await transcribe(gateway)).text == "hello"
        status = json.loads((await gateway.get("/status"))[1])
    assert (status["ready"], status["models"]["org/chat"]["state"]) == (True, "failed")
    assert cause in status["models"]["org/chat"]["error"]


async def test_a_chat_template_in_the_settings_replaces_the_models(worker):
    async with gateway_before(worker, models=[GatewayModel(name="org/chat", chat_template="<|end|>")]) as gateway:
        assert (await ask(gateway, extra_body={"return_token_ids": True})).prompt_token_ids == [END]


@pytest.mark.parametrize("transcriber", [None, "org/chat"])
async def test_audio_needs_a_speech_model(worker, transcriber):
    async with gateway_before(worker, models=[GatewayModel(name="org/chat", transcribe_with=transcriber)]) as gateway:
        with pytest.raises(openai.BadRequestError, match="transcribeWith"):
            await ask(gateway, audio())


async def test_readiness_outlasts_the_pods_and_ends_with_the_drain(gateway, worker, monkeypatch):
    await gateway.shows("/readyz", "ok")
    worker.alive = False
    await gateway.shows("/status", '"report":null')
    assert (await gateway.get("/readyz"))[0] == 200
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    await gateway.service.drain()
    assert [(await gateway.get(path))[0] for path in ("/readyz", "/healthz")] == [503, 200]
    worker.alive = True
    assert await said(ask(gateway)) == ANSWER


async def test_windows_are_decoded_a_few_at_once_and_joined_in_order(gateway, worker):
    words = " ".join(str(7**power) for power in range(20, 0, -1))
    worker.cues["token 2"] = go = asyncio.Event()
    transcribing = transcribe(gateway, words.encode(), response_format="text")
    await until(lambda: worker.reached["token 2"] >= WINDOWS_AT_ONCE)
    assert worker.open == {"card": 0, "encode": 1, "generate": WINDOWS_AT_ONCE}
    go.set()
    assert await transcribing == words + "\n"
    assert {call.generation.sampling.temperature for call in worker.seen["generate"]} == {0}
    await until(lambda: not worker.open.total())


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


async def test_models_are_listed_and_found_by_names_with_slashes(gateway):
    assert [model.id async for model in gateway.client.models.list()] == ["org/chat", "speech"]
    assert (await gateway.client.models.retrieve("org/chat")).id == "org/chat"
    assert (await gateway.get("/v1/models/org/chat"))[0] == 200


async def endless():
    for _ in range(DEFAULT_LIMITS.body_bytes // 2**20 + 1):
        yield b" " * 2**20


async def test_every_error_has_openais_shape(gateway):
    chat, speech = "/v1/chat/completions", "/v1/audio/transcriptions"
    messages = [{"role": "user", "content": "hi"}]
    for method, path, options, status in [
        ("GET", "/v1/nothing", {}, 404),
        ("GET", "/v1/models/made-up", {}, 404),
        ("GET", chat, {}, 405),
        ("POST", chat, {"data": "{"}, 400),
        ("POST", chat, {"json": {"model": "made-up", "messages": messages}}, 404),
        ("POST", chat, {"json": {"model": "speech", "messages": messages}}, 400),
        ("POST", chat, {"data": io.BytesIO(bytes(DEFAULT_LIMITS.body_bytes + 1))}, 413),
        ("POST", chat, {"data": endless()}, 413),
        ("POST", chat, {"data": "{}", "compress": "gzip"}, 415),
        ("POST", speech, {"json": {}}, 400),
        ("POST", speech, {"data": "x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400),
        (
            "POST",
            speech,
            {"data": aiohttp.FormData({"model": "speech", "file": "a.wav"}, default_to_multipart=True)},
            400,
        ),
        ("POST", speech, {"data": {"model": "org/chat", "file": io.BytesIO(b"a")}}, 400),
    ]:
        async with aiohttp.request(method, str(gateway.client.base_url.join(path)), **options) as response:
            assert response.status == status, (path, await response.text())
            assert (await response.json())["error"].keys() == {"message", "type", "param", "code"}
    assert "made-up" not in (await gateway.get("/metrics"))[1]
