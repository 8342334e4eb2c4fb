"""Chat through the official client, against four real workers."""

import base64
import io
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests.support.deployment import SMOLLM, eventually, fetch
from tests.support.media import sample

STORY = [{"role": "user", "content": "Translate into Japanese, with emoji: 猫が好きです 🐱"}]
WITH_IDS = {"return_token_ids": True}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:text/plain;base64,{base64.b64encode(data).decode()}"}}


def audio(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def plain_image(size):
    file = io.BytesIO()
    Image.new("RGB", size, "red").save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def chat(split):
    def create(messages=STORY, model="text", **options):
        options = {"temperature": 0, "max_tokens": 24, **options}
        return split.client.chat.completions.create(model=model, messages=messages, **options)

    return create


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_pretrained(SMOLLM)


def test_the_text_is_the_tokens_decoded_whether_streamed_or_not(split, chat, tokenizer):
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 32, "extra_body": {**WITH_IDS, "ignore_eos": True}}
    whole = chat(**options)
    with split.client.chat.completions.stream(
        model="text", messages=STORY, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    (choice,) = whole.choices
    assert streamed.choices[0].message.content == choice.message.content == tokenizer.decode(choice.token_ids)
    assert choice.finish_reason == "length"
    assert len(choice.token_ids) == 32
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens == len(whole.prompt_token_ids)
    assert whole.usage.total_tokens == len(whole.prompt_token_ids) + 32
    assert chat(**{**options, "seed": None}).choices[0].token_ids != choice.token_ids


def test_a_stop_string_across_tokens_ends_the_answer_and_the_work(split, chat, tokenizer):
    messages = user("Tell me about the sea.")
    ids = chat(messages, max_tokens=10, extra_body=WITH_IDS).choices[0].token_ids
    text = tokenizer.decode(ids)
    boundary = len(tokenizer.decode(ids[:8]))
    stop = text[boundary - 6 : boundary + 1]
    answer = chat(messages, stop=stop, max_tokens=4000, extra_body={"ignore_eos": True})
    assert answer.choices[0].message.content == text[: boundary - 6]
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == 9
    eventually(split.idle, seconds=20)


def test_a_returned_message_can_be_sent_back(chat, tokenizer):
    messages = [{"role": "developer", "content": "Be brief."}, *user("What is the capital of France?")]
    (choice,) = chat(messages, max_tokens=None, extra_body=WITH_IDS).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert choice.token_ids[-1] == tokenizer.token_to_id("<|im_end|>")
    for reply in (choice.message, choice.message.model_dump()):
        prompt = chat([*messages, reply, *user("And Spain?")], max_tokens=1, extra_body=WITH_IDS).prompt_token_ids
        assert f"assistant\n{choice.message.content}\nuser" in tokenizer.decode(prompt)


def test_a_photo_gets_its_known_answer(chat):
    answer = chat(user(image(sample("photos/chelsea.png").read_bytes()), "What animal is this?"), "chat")
    assert answer.choices[0].message.content.strip().startswith("A cat is present.")
    assert answer.usage.prompt_tokens == 80


def test_speech_enters_the_prompt_as_its_transcript(split, chat):
    speech = sample("speech/librivox-0880.wav").read_bytes()
    transcript = split.client.audio.transcriptions.create(model="whisper", file=speech).text
    spoken, typed = (
        chat(user("Repeat: ", part, " <image>"), "chat", max_tokens=4, extra_body=WITH_IDS)
        for part in (audio(speech), transcript)
    )
    assert "young man" in transcript
    assert spoken.prompt_token_ids == typed.prompt_token_ids
    assert spoken.choices == typed.choices


def test_bad_requests_do_not_disturb_a_running_stream(chat):
    options = {"max_tokens": 96, "extra_body": {"ignore_eos": True}}
    alone = chat(**options).choices[0].message.content
    stream = chat(stream=True, **options)
    for request, cause in [
        ({"model": "chat", "messages": user(image(b"%PDF-1.7"))}, "PDF"),
        ({"model": "chat", "messages": user(image(plain_image((64, 64))[:60]))}, "damaged"),
        ({"model": "chat", "messages": user(audio(b"not a recording"))}, "audio"),
        ({"messages": user(image(plain_image((1, 1))))}, "takes no images"),
        ({"messages": user(audio(b"RIFF"))}, "transcribeWith"),
        ({"messages": user("1" * 9000)}, r"has 90\d\d tokens.* holds \d+"),
        ({"messages": user("many words " * 2_000_000)}, r"has about \d+ tokens"),
        ({"model": "whisper"}, "does not chat"),
        ({"n": 129}, "the limit is 128"),
        ({"logit_bias": {"99999": 1}}, "lacks"),
        ({"modalities": ["text", "audio"]}, "speakWith"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(stream=True, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == alone


@pytest.mark.parametrize(
    ("role", "body"),
    [
        ("visual", lambda: {"model": "chat", "messages": user(image(plain_image((1093, 5))))}),
        ("audio", lambda: {"model": "chat", "messages": user(*[audio(sample("speech/jfk.wav").read_bytes())] * 8)}),
        ("prefill", lambda: {"model": "text", "messages": user("1" * 3000), "stream": True}),
        ("decode", lambda: {"model": "text", "messages": STORY}),
        ("decode", lambda: {"model": "text", "messages": STORY, "stream": True}),
    ],
)
def test_a_client_that_leaves_stops_all_work(split, role, body):
    """Left to run, each request would generate for minutes."""

    def progress():
        return split.metric(role, "quartet_generated_tokens_total" if role == "decode" else "quartet_requests_running")

    eventually(split.idle)
    before = progress()
    payload = json.dumps({**body(), "ignore_eos": True}).encode()
    address = urlsplit(split.url)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: q\r\nContent-Length: %d\r\n\r\n" % len(payload))
        client.sendall(payload)
        eventually(lambda: progress() > before)
    eventually(split.idle, seconds=30)
    assert "quartet_gateway_open_requests 0.0" in fetch(f"{split.url}/metrics")


def test_the_gateway_has_not_loaded_torch(split, chat):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    chat(max_tokens=1)
    (gateway,) = split.processes("quartet_server.gateway")
    assert not has_torch(gateway)
    assert any(map(has_torch, split.processes())), "the check would not see torch anywhere"
    assert gateway.memory_info().rss < 250e6


def test_the_status_lists_every_pod_and_model(split):
    eventually(lambda: all(model.state == "ready" for model in split.client.models.list()))
    status = split.status()
    assert sorted(pod["report"]["role"] for pod in status["pods"]) == ["audio", "decode", "prefill", "visual"]
    assert status["models"] == {
        name: {"state": "ready", "error": None} for name in ("chat", "text", "tools", "whisper", "voice")
    }
