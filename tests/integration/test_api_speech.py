"""Piper's voice, judged by what Whisper hears."""

import base64
import io
import json
import wave

import openai
import pytest

from tests.support.deployment import eventually, fetch
from tests.support.media import word_error_rate
from tests.support.prompts import RATE, user

SENTENCES = [
    "The train to the city leaves early in the morning.",
    "Please bring a warm coat and something to read.",
    "My sister lives in a small house near the river.",
    "We can talk about it after dinner tomorrow.",
    "There is nothing better than a good cup of coffee.",
]


@pytest.fixture
def say(split):
    return lambda text, **more: split.client.audio.speech.create(
        **{"model": "voice", "voice": "alloy", **more}, input=text
    )


@pytest.fixture
def hear(split):
    return lambda file: split.client.audio.transcriptions.create(model="whisper", file=file, language="en").text


def wav_of(pcm):
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, 24_000, 0, "NONE", ""))
        output.writeframes(pcm)
    return file.getvalue()


def test_five_sentences_are_one_mp3_that_whisper_understands(say, hear, record_property):
    reply = say(" ".join(SENTENCES))
    rate = word_error_rate(hear(reply.content), " ".join(SENTENCES))
    record_property("word error rate", rate)
    assert rate < 0.15
    assert reply.response.headers["content-type"] == "audio/mpeg"
    assert reply.content[0] == 0xFF


def test_several_sentences_have_one_header(say):
    assert say("Yes. No. Perhaps.", response_format="wav").content.count(b"RIFF") == 1


def test_events_carry_each_sentence_as_it_is_made_and_speed_shortens_it(say, hear):
    text = " ".join(SENTENCES[:3])
    lines = say(text, response_format="pcm", stream_format="sse").text.split("\n\n")
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines if line)
    pcm = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert len(deltas) >= 3
    assert done["type"] == "speech.audio.done"
    assert done["finish_reason"] == "stop"
    assert word_error_rate(hear(wav_of(pcm)), text) < 0.3
    assert len(say(text, response_format="pcm", speed=2).content) < 0.8 * len(pcm)


def test_voices_are_listed_and_what_piper_cannot_obey_is_refused(split, say):
    (voice,) = json.loads(fetch(f"{split.url}/v1/audio/voices"))["data"]
    assert voice["model"] == "voice"
    assert voice["id"] == "ljspeech"
    assert say("Yes [[\x01].", voice="ljspeech").content
    for options, cause in [
        ({"voice": "nobody"}, "It has: ljspeech"),
        ({"extra_body": {"seed": 1}}, "own noise"),
        ({"instructions": "Whisper."}, "instructions"),
        ({"model": "text"}, "does not speak"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            say("Yes.", **options)


def test_a_chat_answer_is_spoken_whole_or_streamed_and_can_be_sent_back(split, hear):
    messages = [user("What is the capital of France?")]
    options = {"model": "chat", "temperature": 0, "max_tokens": 24, "modalities": ["text", "audio"]}
    create = split.client.chat.completions.create
    message = create(messages=messages, audio={"voice": "alloy", "format": "wav"}, **options).choices[0].message
    assert "Paris" in message.content
    assert message.audio.transcript == message.content
    assert "aris" in hear(base64.b64decode(message.audio.data))

    with split.client.chat.completions.stream(
        messages=messages, audio={"voice": "alloy", "format": "pcm16"}, **options
    ) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.audio.transcript == streamed.content == message.content
    assert len(base64.b64decode(streamed.audio.data)) > RATE
    assert create(model="chat", messages=[*messages, message, user("And Spain?")], max_tokens=1).choices


def test_a_voice_is_evicted_and_reloaded_like_any_model(split, say):
    eventually(split.idle)
    result = split.order("audio", "evict", "voice")
    assert result["size"] > 60e6
    assert result["report"]["models"]["voice"]["state"] == "evicted"
    with split.growth("audio", "model_loads", model="voice") as grown:
        assert say("Yes.").content
    assert grown == [1]
