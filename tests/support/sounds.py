"""Sounds that a test makes, at 16 kHz: speech from Piper, and noises and music that hold none."""

import functools
import io
import wave
from pathlib import Path

import numpy as np
import pytest

from quartet_server.media.audio import decode_audio
from tests.support.deployment import PIPER

RATE = 16_000


@functools.cache
def _voice():
    from huggingface_hub import hf_hub_download

    piper = pytest.importorskip("piper")
    owner, name, folder = PIPER.split("/", 2)
    model, _ = (
        Path(hf_hub_download(f"{owner}/{name}", f"{folder}/en_US-ljspeech-medium.{ending}"))
        for ending in ("onnx", "onnx.json")
    )
    return piper.PiperVoice.load(model), piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)


@functools.cache
def spoken(text):
    """Returns Piper's reading of a text, which is the same every time."""
    voice, without_noise = _voice()
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        voice.synthesize_wav(text, writer, without_noise)
    return decode_audio(file.getvalue(), RATE).samples


def at_level(samples, decibels):
    """Scales samples to an RMS, in dBFS."""
    return (samples * 10 ** (decibels / 20) / samples.std()).astype(np.float32)


def _noise(rng, time, slope):
    spectrum = np.fft.rfft(rng.standard_normal(len(time)))
    return np.fft.irfft(spectrum / np.maximum(1, np.arange(len(spectrum))) ** slope, len(time))


def _harmonics(cycles, count):
    return sum(np.sin(2 * np.pi * harmonic * cycles) / harmonic for harmonic in range(1, count + 1))


def _tune(rng, time, harmonics, decay=0, vibrato=0, chord=(0,)):
    note_seconds = rng.choice([0.2, 0.25, 0.4, 0.5])
    number, within = np.divmod(time, note_seconds)
    semitones = rng.choice([0, 2, 4, 5, 7, 9, 11, 12], int(number[-1]) + 1)[number.astype(int)]
    hertz = rng.choice([110, 165, 262, 440]) * 2 ** (semitones / 12) * (1 + vibrato * np.sin(2 * np.pi * 5.5 * time))
    envelope = np.exp(-decay * within) * np.minimum(1, 100 * np.minimum(within, note_seconds - within))
    return envelope * sum(_harmonics(hertz.cumsum() / RATE * 2 ** (step / 12), harmonics) for step in chord)


def _drums(rng, time):
    return 0.3 * rng.standard_normal(len(time)) * np.exp(-30 * (time % 0.25)) + _harmonics(60 * time, 1) * np.exp(
        -12 * (time % 0.5)
    )


NOT_SPEECH = {
    "hiss": lambda rng, time: _noise(rng, time, 0),
    "pink noise": lambda rng, time: _noise(rng, time, 0.5),
    "rumble": lambda rng, time: _noise(rng, time, 1),
    "hum": lambda rng, time: _harmonics(rng.choice([50, 60, 100, 120]) * time, 7),
    "tone": lambda rng, time: _harmonics(rng.uniform(100, 2000) * time, 1),
    "beeps": lambda rng, time: _harmonics(rng.uniform(300, 2000) * time, 3) * (time % 0.6 < 0.3),
    "siren": lambda rng, time: _harmonics(np.cumsum(700 + 300 * np.sin(rng.uniform(2, 20) * time)) / RATE, 1),
    "clicks": lambda rng, time: 1.0 * (rng.random(len(time)) < 3e-4),
    "piano": lambda rng, time: _tune(rng, time, 6, decay=4),
    "chords": lambda rng, time: _tune(rng, time, 4, decay=2, chord=(0, 4, 7)),
    "flute": lambda rng, time: _tune(rng, time, 2, vibrato=0.005),
    "violin": lambda rng, time: _tune(rng, time, 8, vibrato=0.01),
    "band": lambda rng, time: 2 * _drums(rng, time) + _tune(rng, time, 4, decay=2, chord=(0, 3, 7)),
}


def without_speech(kind, seconds=8, seed=0):
    """Returns one of `NOT_SPEECH`, with a peak of 1."""
    samples = NOT_SPEECH[kind](np.random.default_rng(seed), np.arange(int(seconds * RATE)) / RATE)
    return (samples / np.abs(samples).max()).astype(np.float32)
