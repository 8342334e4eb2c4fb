"""Transcription through the official client, against real workers."""

import io
import itertools
import re
import wave

import av
import openai
import pytest

from tests.support.deployment import eventually
from tests.support.media import sample, word_error_rate

JFK = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"


def wav(frames):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(frames)
    return file.getvalue()


def frames_of(name):
    with wave.open(str(sample(name))) as reader:
        return reader.readframes(reader.getnframes())


def converted(path, container, codec, rate, layout):
    file = io.BytesIO()
    with av.open(path) as source, av.open(file, "w", container, options={"live": "1"}) as target:
        stream = target.add_stream(codec, rate=rate, layout=layout)
        for frame in (*source.decode(audio=0), None):
            target.mux(stream.encode(frame))
    return file.getvalue()


def cues(subtitles):
    def seconds(clock):
        return sum(
            float(part) * unit for part, unit in zip(clock.replace(",", ".").split(":"), (3600, 60, 1), strict=True)
        )

    blocks = re.findall(r"(\S+) --> (\S+)\n(.+)\n\n", subtitles)
    return [(round(seconds(start), 2), round(seconds(end), 2), text) for start, end, text in blocks]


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


@pytest.mark.parametrize(
    "form",
    [
        ("webm", "libopus", 48_000, "stereo"),
        ("ipod", "aac", 44_100, "mono"),
        ("ogg", "libopus", 24_000, "mono"),
        ("mp3", "libmp3lame", 22_050, "stereo"),
        ("flac", "flac", 96_000, "5.1"),
        ("wav", "pcm_u8", 8000, "mono"),
    ],
    ids=lambda form: form[0],
)
def test_any_container_rate_and_layout_gives_the_same_words_and_length(transcribe, form):
    result = transcribe(converted(sample("speech/jfk.wav"), *form), response_format="verbose_json")
    assert word_error_rate(result.text, JFK) < 0.1
    assert result.duration == pytest.approx(11, abs=0.1)
    assert result.language == "english"


def test_a_prompt_guides_the_spelling(transcribe):
    speech = sample("speech/librivox-0870.wav").read_bytes()
    assert "Dashwould" in transcribe(speech, prompt="<|translate|> Mr. John Dashwould and Mrs. John Dashwould.").text


def test_a_long_recording_keeps_every_word_in_every_format_and_its_times_rise(split, transcribe):
    """The third speech lies across the end of the first clip that is encoded."""
    speech = frames_of("speech/jfk.wav")
    silent_second = bytes(2 * 16_000)
    file = wav(speech + 16 * silent_second + speech + 77 * silent_second + speech)
    truth = " ".join([JFK] * 3)
    text = transcribe(file).text
    verbose = transcribe(file, response_format="verbose_json")
    assert word_error_rate(text, truth) < 0.05
    assert word_error_rate(verbose.text, truth) < 0.05
    assert transcribe(file, response_format="text") == text + "\n"
    *deltas, done = transcribe(file, stream=True)
    assert len(deltas) > 30
    assert "".join(event.delta for event in deltas) == done.text == text

    segments = [(segment.start, segment.end, segment.text.strip()) for segment in verbose.segments]
    times = [time for segment in segments for time in segment[:2]]
    assert all(before <= after for before, after in itertools.pairwise([0, *times, verbose.duration]))
    assert [end for _, end, text in segments if text.endswith("country.")] == pytest.approx([11, 38, 126], abs=2)
    srt, vtt = (transcribe(file, response_format=form) for form in ("srt", "vtt"))
    assert cues(srt) == cues(vtt) == segments
    assert srt.startswith("1\n00:00:00,")
    assert vtt.startswith("WEBVTT\n\n00:00:00.")
    eventually(split.idle)


@pytest.mark.parametrize("name", ["timestamp_granularities", "timestamp_granularities[]"])
def test_granularities_are_honoured_with_or_without_brackets(transcribe, name):
    speech = sample("speech/librivox-0880.wav").read_bytes()
    assert transcribe(speech, response_format="verbose_json", extra_body={name: "segment"}).segments[0].end > 2
    assert transcribe(speech, response_format="verbose_json", extra_body={name: "word"}).words[-1].word == "man."


def test_silence_is_empty_text_and_no_sound_is_a_400(transcribe):
    assert transcribe(wav(bytes(5 * 2 * 16_000))).text == ""
    for data in (b"", wav(b"")):
        with pytest.raises(openai.BadRequestError, match="audio"):
            transcribe(data)
