"""Spoken conversations with trained weights and the real voice detector, through the `openai` package."""

import base64
import contextlib

import numpy as np
import pytest

from tests.support.deployment import PIPER, SMOLLM, WHISPER, eventually, serve
from tests.support.live_speech import RATE, speech, transcript
from tests.support.sounds import without_speech

QUESTION = "What is the capital of France?"
STORY = "Tell me a long story about a dragon."
PAUSE = bytes(2 * RATE)


@contextlib.contextmanager
def calling(pods, model="chat", speed=1, **session):
    with pods.client.realtime.connect(model=model) as call:
        audio = {"input": {"transcription": {"model": "whisper-1"}}, "output": {"speed": speed}}
        call.send({"type": "session.update", "session": {"temperature": 0, "audio": audio, **session}})
        until(call, "session.updated")
        yield call


def say(call, sound):
    for start in range(0, len(sound), 4800):
        call.input_audio_buffer.append(audio=base64.b64encode(sound[start : start + 4800]).decode())


def until(call, kind):
    """Returns the events up to the next of this type, and that one."""
    events = []
    for event in call:
        assert event.type != "error", event
        events.append(event)
        if event.type == kind:
            return events
    raise AssertionError(f"The session ended before {kind}.")


def outcome(events):
    """Returns the user's words, the answer's words, and the answer's sound."""
    assert events[-1].response.status != "failed", events[-1]
    (heard,) = (event.transcript for event in events if event.type.endswith("input_audio_transcription.completed"))
    words = "".join(event.delta for event in events if event.type == "response.output_audio_transcript.delta")
    sound = b"".join(base64.b64decode(event.delta) for event in events if event.type == "response.output_audio.delta")
    return heard, words, sound


def test_a_spoken_question_gets_the_chat_routes_answer_aloud(split):
    with calling(split, max_output_tokens=16) as call:
        say(call, speech(QUESTION) + PAUSE)
        heard, words, sound = outcome(until(call, "response.done"))
    assert heard == QUESTION
    messages = [{"role": "user", "content": QUESTION}]
    expected = split.client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=16)
    assert words.strip() == expected.choices[0].message.content.strip()
    assert "Paris" in transcript(split, sound)


def test_a_transcription_session_finds_each_turn_among_noises(split):
    hiss = (1000 * without_speech("hiss", seconds=2)).astype("<i2").tobytes()
    hum = (3000 * without_speech("hum", seconds=2)).astype("<i2").tobytes()
    with calling(split, "whisper", type="transcription") as call:
        say(call, hiss + speech(QUESTION) + hum + PAUSE + speech(STORY) + PAUSE)
        heard = []
        while STORY not in heard:
            heard.append(until(call, "conversation.item.input_audio_transcription.completed")[-1].transcript)
    assert [words for words in heard if words] == [QUESTION, STORY]


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    models = [
        {"name": "chat", "uri": f"hf://{SMOLLM}", "transcribeWith": "whisper", "speakWith": "voice"},
        {"name": "whisper", "uri": f"hf://{WHISPER}"},
        {"name": "voice", "uri": f"hf://{PIPER}"},
    ]
    with serve(tmp_path_factory.mktemp("realtime"), {"models": models, "audio": {}, "decode": {}}) as pods:
        yield pods


@pytest.mark.long
def test_a_turn_outlives_the_decode_and_audio_workers_as_it_is_heard_and_as_it_is_answered(pods):
    def kill_both_at_work(role):
        eventually(lambda: sum(pods.metric(role, f"quartet_requests_{state}") for state in ("waiting", "running")))
        for worker in [pods.listener(*pods.pods(each)) for each in ("decode", "audio")]:
            worker.kill()

    with calling(pods, speed=4, max_output_tokens=150) as call:
        say(call, speech(STORY) + PAUSE)
        _, expected_words, expected_sound = outcome(until(call, "response.done"))

    with calling(pods, speed=4, max_output_tokens=150) as call:
        with pods.suspended("audio"):
            say(call, speech(STORY) + PAUSE)
            kill_both_at_work("audio")
        outcomes = [outcome(until(call, "response.done"))]

    eventually(pods.healthy)  # a voice that had yet to load would sound only after the last token
    with calling(pods, speed=4, max_output_tokens=150) as call:
        say(call, speech(STORY) + PAUSE)
        events = until(call, "response.output_audio.delta")
        with pods.suspended("decode"):
            kill_both_at_work("decode")
        outcomes.append(outcome(events + until(call, "response.done")))

    for heard, words, sound in outcomes:
        assert (heard, words) == (STORY, expected_words)
        assert np.isclose(len(sound), len(expected_sound), rtol=0.05)  # Piper draws each sound's length at random
    assert pods.gateway_metric("moves_total", reason="lost") >= 1


@pytest.mark.long
def test_speaking_over_an_answer_ends_its_work_in_every_pod(pods):
    def generated():
        return pods.metric("decode", "quartet_generated_tokens_total", model="chat")

    eventually(pods.healthy)
    before = generated()
    with calling(pods) as call:
        say(call, speech(STORY) + PAUSE)
        until(call, "response.output_audio.delta")
        with pods.suspended("decode"):
            say(call, speech(QUESTION)[:RATE])
            response = until(call, "response.done")[-1].response
        eventually(lambda: generated() > before and pods.idle())
    assert (response.status, response.status_details.reason) == ("cancelled", "turn_detected")
    assert generated() - before < 200  # the whole story is longer
