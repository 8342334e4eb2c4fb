"""Telling speech from other sound."""

import numpy as np
import pytest

from quartet_server.media.speech_presence import has_speech
from tests.support.sounds import NOT_SPEECH, RATE, at_level, spoken, without_speech

SENTENCE = "The train to the coast leaves at half past nine."


@pytest.mark.parametrize("kind", NOT_SPEECH)
def test_noise_and_music_are_not_speech_at_any_level(kind):
    for seed, gain in enumerate((1, 0.03, 0.001)):
        assert not has_speech(gain * without_speech(kind, seed=seed))


@pytest.mark.parametrize("samples", [[], [0.5], [0.0] * RATE, [0.2] * RATE], ids=["none", "one", "zeros", "offset"])
def test_silence_is_not_speech(samples):
    assert not has_speech(np.array(samples, np.float32))


@pytest.mark.parametrize("decibels", [-15, -45, -70])
def test_speech_is_found_at_any_level(decibels):
    assert has_speech(at_level(spoken(SENTENCE), decibels))


@pytest.mark.parametrize("kind", ["hiss", "hum", "piano", "band"])
def test_speech_is_found_under_sound_that_is_as_loud(kind):
    speech = at_level(spoken(SENTENCE), -25)
    assert has_speech(speech + at_level(without_speech(kind), -25)[: len(speech)])


@pytest.mark.parametrize("word", ["No.", "Yes.", "Up.", "Six.", "What?"])
def test_one_short_word_is_found_alone_and_in_a_long_hiss(word):
    samples = spoken(word)
    samples = samples[np.flatnonzero(np.abs(samples) > 0.05)[0] :][: int(0.3 * RATE)]
    hiss = at_level(without_speech("hiss", seconds=10), -50)
    hiss[7 * RATE :][: len(samples)] += at_level(samples, -30)
    assert has_speech(samples)
    assert has_speech(hiss)


def test_a_bang_does_not_hide_faint_speech():
    bang = without_speech("hiss", seconds=0.2)
    assert has_speech(np.concatenate([bang, np.zeros(RATE, np.float32), at_level(spoken(SENTENCE), -70)]))
