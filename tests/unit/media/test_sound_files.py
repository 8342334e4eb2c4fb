"""Writing speech as a sound file, streamed or whole."""

import io

import numpy as np
import pytest
import soundfile

from quartet_server.media.audio import decode_audio
from quartet_server.media.sound_files import RATE, SoundWriter


def written(file_format, rate=22_050, **options):
    """Writes two seconds of a tone in ten parts, and returns the bytes that each call gave."""
    writer = SoundWriter(file_format, rate, **options)
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)
    return [*(writer.write(part.astype("<f4").tobytes()) for part in np.split(tone, 10)), writer.finish()]


def assert_is_the_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.12, rel=0.02)
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(440, abs=4)


@pytest.mark.parametrize("file_format", ["mp3", "opus", "aac", "flac", "wav"])
def test_each_format_is_one_file_that_begins_before_its_end_is_known(file_format):
    parts = written(file_format)
    file = b"".join(parts)
    assert_is_the_tone(decode_audio(file, RATE, 60).samples, 2)
    assert len(b"".join(parts[:5])) > len(file) / 3
    headers = sum(file.count(magic) for magic in (b"RIFF", b"fLaC", b"OpusHead"))
    assert headers == (0 if file_format in ("mp3", "aac") else 1)


@pytest.mark.parametrize("file_format", ["wav", "flac"])
def test_a_whole_file_has_its_length_in_its_header(file_format):
    info = soundfile.info(io.BytesIO(b"".join(written(file_format, whole=True))))
    assert info.frames == 2 * RATE
    assert info.samplerate == RATE
    assert info.channels == 1


@pytest.mark.parametrize("speed", [0.25, 0.8, 1, 2, 4])
def test_pcm_is_24_khz_and_a_speed_keeps_the_pitch(speed):
    assert_is_the_tone(np.frombuffer(b"".join(written("pcm", speed=speed)), "<i2"), 2 / speed)
