"""Transcription through the official client, against real workers."""

import io
import re
import wave

import av
import openai
import pytest

from tests.support.deployment import eventually
from tests.support.media import sample

JFK = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"


def word_error_rate(text, truth):
    heard, said = re.findall(r"[a-z']+", text.lower()), truth.split()
    row = list(range(len(heard) + 1))
    for word in said:
        above, row = row, [row[0] + 1]
        for at, guess in enumerate(heard):
            row.append(min(above[at] + (guess != word), above[at + 1] + 1, row[at] + 1))
    return row[-1] / len(said)


def wav(frames):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(frames)
    return file.getvalue()


def frames_of(name):
    with wave.open(str(sample(name))) as reader:
        return reader.readframes(reader.getnframes())


def as_a_browser_records(path):
    file = io.BytesIO()
    with av.open(path) as source, av.open(file, "w", format="webm", options={"live": "1"}) as target:
        stream = target.add_stream("libopus", rate=48_000, layout="stereo")
        for frame in (*source.decode(audio=0), None):
            target.mux(stream.encode(frame))
    return file.getvalue()


@pytest.fixture
def transcribe(split):
    return lambda data, **options: split.client.audio.transcriptions.create(
        model="whisper", file=("blob", data, "application/octet-stream"), **options
    )


def test_speech_gives_its_words_and_its_length(transcribe):
    result = transcribe(sample("speech/jfk.wav").read_bytes())
    assert word_error_rate(result.text, JFK) == 0
    assert result.text == result.text.strip()
    assert result.usage.seconds == 11


def test_a_browsers_recording_is_found_by_its_content(transcribe):
    text = transcribe(as_a_browser_records(sample("speech/jfk.wav")), response_format="text", language="en")
    assert word_error_rate(text, JFK) < 0.1


def test_a_prompt_guides_the_spelling(transcribe):
    speech = sample("speech/librivox-0870.wav").read_bytes()
    assert "Dashwould" in transcribe(speech, prompt="<|translate|> Mr. John Dashwould and Mrs. John Dashwould.").text


def test_a_long_recording_keeps_every_word(split, transcribe):
    speech, pause = frames_of("speech/jfk.wav"), bytes(2 * 16_000)
    text = transcribe(wav(speech + 16 * pause + speech + 70 * pause + speech)).text
    assert word_error_rate(text, " ".join([JFK] * 3)) < 0.05
    eventually(split.idle)


def test_silence_is_empty_text_and_no_sound_is_a_400(transcribe):
    assert transcribe(wav(bytes(5 * 2 * 16_000))).text == ""
    for data in (b"", wav(b"")):
        with pytest.raises(openai.BadRequestError, match="audio"):
            transcribe(data)
