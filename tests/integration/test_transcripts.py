"""Transcripts that can be trusted, with real weights: no words for noise, no loops, and the times of words."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

from quartet_server.media.audio import decode_audio
from tests.support.deployment import WHISPER, eventually, serve
from tests.support.media import sample, word_error_rate
from tests.support.sounds import NOT_SPEECH, RATE, at_level, spoken, without_speech
from tests.unit.media.test_audio import pcm16, wav

STORY = "The train to the coast leaves at nine. Bring a warm coat, because the wind is cold in the evening."
RECORDINGS = {
    "jfk": "and so my fellow americans ask not what your country can do for you ask what you can do for your country",
    "librivox-0870": "and mister john dashwood had then leisure to consider how much there might be prudently in his "
    "power to do for them",
    "librivox-0880": "he was not an ill disposed young man",
    "librivox-0930": "he might even have been made amiable himself",
}
BABBLE = {"piper": lambda samples: shuffled(samples, seed=0), "jfk": lambda samples: samples[::-1]}
WORDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


def speech(name):
    return spoken(STORY) if name == "piper" else decode_audio(sample(f"speech/{name}.wav").read_bytes(), RATE).samples


def shuffled(samples, seed):
    tenths = samples[: len(samples) // 1600 * 1600].reshape(-1, 1600)
    return np.random.default_rng(seed).permutation(tenths).ravel()


def transcribe(deployment, samples, **options):
    return deployment.client.audio.transcriptions.create(model="whisper", file=wav(pcm16(samples)), **options)


def compression_ratio(text):
    return len(text.encode()) / len(zlib.compress(text.encode()))


@pytest.fixture(scope="module")
def reference():
    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER, device="cpu")

    def run(samples, return_timestamps=False, **options):
        stored = pcm16(samples) / np.float32(32768)
        options = {"task": "transcribe", "num_beams": 1, **options}
        return pipeline(stored, return_timestamps=return_timestamps, generate_kwargs=options)

    return run


def assert_same_words(words, chunks, offset=0.0):
    """Returns the differences in time, which are to be within 0.1 seconds."""
    assert [word.word for word in words] == [chunk["text"].strip() for chunk in chunks]
    times = np.array([(word.start, word.end) for word in words]) - offset
    differences = np.abs(times - [chunk["timestamp"] for chunk in chunks])
    assert differences.max() <= 0.1 + 1e-6
    return differences


def test_sound_without_speech_gives_no_text_unless_the_filter_is_off(split):
    for number, kind in enumerate(NOT_SPEECH):
        assert transcribe(split, without_speech(kind, seconds=5) * 0.9 / 10 ** (number % 3)).text == "", kind
    hiss = at_level(without_speech("hiss", seconds=5), -50)
    assert transcribe(split, hiss, **WORDS).words == []
    assert transcribe(split, hiss, extra_body={"vad_filter": False}).text


@pytest.mark.parametrize("name", ["piper", *(pytest.param(name, marks=pytest.mark.long) for name in RECORDINGS)])
def test_quiet_and_noisy_speech_is_heard_as_it_is_without_the_filter(split, name):
    clean = speech(name)
    noisy = 0.5 * (clean + at_level(without_speech("hiss", seconds=12), 20 * np.log10(clean.std()) - 10)[: len(clean)])
    for condition, samples in {"clean": clean, "26 dB quieter": clean / 20, "under noise": noisy}.items():
        text = transcribe(split, samples).text
        error_rate = word_error_rate(text, RECORDINGS.get(name, STORY))
        print(f"{name}, {condition}: word error rate {error_rate:.3f}")
        assert text == transcribe(split, samples, extra_body={"vad_filter": False}).text
        assert error_rate < 0.7


def test_one_word_is_heard(split):
    assert word_error_rate(transcribe(split, spoken("Hello."), language="en").text, "hello") == 0


def test_speech_with_its_inverse_in_the_other_channel_is_heard(split):
    samples = speech("piper")
    assert transcribe(split, np.stack([samples, -samples], axis=1)).text == transcribe(split, samples).text != ""


@pytest.mark.parametrize("name", ["piper", pytest.param("jfk", marks=pytest.mark.long)])
def test_what_loops_in_transformers_does_not_here_and_is_the_same_every_time(split, reference, name):
    babble = BABBLE[name](speech(name))
    assert compression_ratio(reference(babble, max_new_tokens=100)["text"]) > 2.4
    text = transcribe(split, babble).text
    *deltas, _ = transcribe(split, babble, stream=True)
    timed = transcribe(split, babble, **WORDS)
    assert text == "".join(event.delta for event in deltas) != ""
    assert compression_ratio(text) <= 2.4
    assert compression_ratio(timed.text) <= 2.4
    assert timed.words


def test_a_speaker_who_repeats_a_sentence_keeps_every_word(split, reference):
    sentence = np.concatenate([spoken("Please stand clear of the closing doors."), np.zeros(RATE // 2, np.float32)])
    samples = np.tile(sentence, 4)
    expected = reference(samples)["text"].strip()
    assert compression_ratio(expected) > 2.4
    assert transcribe(split, samples).text == expected


@pytest.mark.parametrize("name", ["piper", *(pytest.param(name, marks=pytest.mark.long) for name in RECORDINGS)])
def test_words_are_timed_as_in_transformers(split, reference, name):
    samples = speech(name)
    differences = assert_same_words(transcribe(split, samples, **WORDS).words, reference(samples, "word")["chunks"])
    print(f"{name}: {len(differences)} words, mean {differences.mean():.4f} s, greatest {differences.max():.2f} s")


@pytest.mark.long
def test_words_are_timed_in_a_later_clip_of_a_long_recording(split, reference):
    samples = np.zeros(150 * RATE, np.float32)
    for second in (1, 131):
        samples[second * RATE :][: len(speech("piper"))] = speech("piper")
    result = transcribe(split, samples, **WORDS)
    start = result.segments[-1].seek / 100
    later_words = [word for word in result.words if word.start >= start]
    assert start > 100
    assert " ".join(word.word for word in result.words) == result.text
    assert_same_words(later_words, reference(samples[round(start * RATE) :][: 30 * RATE], "word")["chunks"], start)


@pytest.mark.long
def test_words_are_timed_by_several_ranks_and_after_their_loss(tmp_path, reference):
    samples = speech("piper")
    expected = reference(samples, "word")["chunks"]
    spec = {"models": [{"name": "whisper", "uri": f"hf://{WHISPER}"}], "audio": {}, "decode": {"tensorParallel": 2}}
    with serve(tmp_path, spec) as pods, ThreadPoolExecutor(1) as pool:
        assert_same_words(transcribe(pods, samples, **WORDS).words, expected)
        with pods.suspended("decode"):
            transcribing = pool.submit(transcribe, pods, samples, **WORDS)
            eventually(
                lambda: sum(pods.metric("decode", f"quartet_requests_{state}") for state in ("running", "waiting"))
            )
            pods.ranks("decode")[0].kill()
        assert_same_words(transcribing.result().words, expected)
        assert pods.gateway_metric("retries_total")
