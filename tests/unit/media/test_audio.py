"""Decoding recordings, and cutting them into windows at their pauses."""

import io
import socket
import struct

import av
import numpy as np
import pytest

from quartet_server.media import audio
from quartet_server.media.audio_plan import AudioNeeds, plan_audio
from quartet_server.media.preparation import Preparation, ReleasedError, never_stop
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode

RATE = 16_000


def decoded(data, rate, limit=1800):
    return audio.decode_audio(data, rate, limit).samples


def speech_windows(samples, rate, seconds):
    return [window for window in audio.windows(samples, rate, seconds) if not audio.is_silent(window, rate)]


def tone(seconds, rate=RATE, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def quiet(seconds):
    return np.zeros(int(seconds * RATE), dtype=np.float32)


def wav(samples, rate=RATE, *, length=None):
    """Returns a WAV file of `samples`, which are [time] or [time, channels], in the type to store.

    `length` takes the place of both true sizes in the header, as when a recorder streams the file.
    """
    channels = samples[:1].size or 1
    frame_bytes = channels * samples.itemsize
    encoding = 3 if samples.dtype.kind == "f" else 1  # IEEE float, or PCM
    fmt = struct.pack("<HHIIHH", encoding, channels, rate, rate * frame_bytes, frame_bytes, 8 * samples.itemsize)
    riff_size = struct.pack("<I", 36 + samples.nbytes if length is None else length)
    data_size = struct.pack("<I", samples.nbytes if length is None else length)
    return b"RIFF%bWAVEfmt \x10\0\0\0%bdata%b" % (riff_size, fmt, data_size) + samples.tobytes()


def pcm16(samples):
    return (samples * 32767).astype("<i2")


def encoded(container_format, codec, rate, layout="stereo", seconds=2):
    """Returns a file of a tone that is the same in every channel."""
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        interleaved = tone(seconds, rate).repeat(av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(interleaved[None], format="flt", layout=layout)
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_is_tone(samples, seconds, amplitude=0.5):
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.1)
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(440, abs=2)
    assert samples.std() == pytest.approx(amplitude / np.sqrt(2), rel=0.1)


def refusal(data):
    """Returns the message of the 400 that decoding this file must give."""
    with pytest.raises(ServingError) as caught:
        decoded(data, RATE)
    assert caught.value.status == 400
    return caught.value.message


def test_a_wav_in_the_models_own_format_is_exact():
    stored = np.random.default_rng(0).integers(-32768, 32768, 50_001, dtype="<i2")
    assert np.array_equal(decoded(wav(stored), RATE), stored / 32768)


@pytest.mark.parametrize(
    ("container_format", "codec", "rate", "layout"),
    [
        ("webm", "libopus", 48_000, "mono"),
        ("ogg", "libopus", 48_000, "stereo"),
        ("ipod", "aac", 44_100, "stereo"),
        ("adts", "aac", 44_100, "mono"),
        ("ipod", "alac", 44_100, "stereo"),
        ("mp3", "libmp3lame", 22_050, "stereo"),
        ("flac", "flac", 96_000, "7.1"),
        ("wav", "pcm_s24le", 44_100, "5.1"),
        ("wav", "pcm_u8", 11_025, "mono"),
        ("wav", "pcm_mulaw", 8_000, "mono"),
        ("wav", "pcm_f64le", 192_000, "stereo"),
        ("aiff", "pcm_s16be", 32_000, "stereo"),
    ],
)
def test_any_format_rate_and_layout_gives_the_same_sound(container_format, codec, rate, layout):
    assert_is_tone(decoded(encoded(container_format, codec, rate, layout), RATE), seconds=2)


@pytest.mark.parametrize(("channels", "sounding"), [(2, 1), (3, 2), (6, 3), (11, 10)])
def test_every_channel_is_heard(channels, sounding):
    stored = np.zeros((44_100, channels), dtype="<i2")
    stored[:, sounding] = pcm16(tone(1, 44_100))
    assert_is_tone(decoded(wav(stored, 44_100), RATE), seconds=1, amplitude=0.5 / channels)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.6), (-1, 1, 0), (1, 1, -1, -1), (0, 0, 1, 0, -1, 0)])
def test_channels_of_opposite_polarity_add_up(gains):
    stored = pcm16(tone(1, 44_100)[:, None] * gains + 0.1)  # an offset that they share must not hide it
    samples = decoded(wav(stored, 44_100), RATE)
    assert_is_tone(samples - samples.mean(), seconds=1, amplitude=0.5 * np.abs(gains).mean())


def test_polarity_may_turn_in_the_middle_of_a_recording():
    stored = pcm16(np.concatenate([tone(3)[:, None] * (1, 1), tone(5)[:, None] * (1, -1)]))
    samples = decoded(wav(stored), RATE)
    assert_is_tone(samples[: 3 * RATE], seconds=3)
    assert_is_tone(samples[4 * RATE :], seconds=4)


def test_unrelated_channels_give_their_plain_mean():
    stored = np.random.default_rng(0).integers(-9000, 9000, (3 * RATE, 2), dtype="<i2")
    assert np.array_equal(decoded(wav(stored), RATE), stored.mean(axis=1) / 32768)


@pytest.mark.parametrize("length", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav_is_read_to_its_end(length):
    stored = pcm16(tone(3))
    assert np.array_equal(decoded(wav(stored, length=length), RATE), stored / 32768)


def test_recordings_joined_end_to_end_may_change_their_format():
    data = encoded("adts", "aac", 44_100, "mono", seconds=1) + encoded("adts", "aac", 44_100, "stereo", seconds=1)
    assert len(decoded(data, RATE)) / RATE == pytest.approx(2, abs=0.15)


def test_an_interrupted_recording_keeps_what_it_has():
    data = encoded("flac", "flac", 44_100, seconds=4)
    assert 1.5 < len(decoded(data[: len(data) // 2], RATE)) / RATE < 2.1


def test_samples_that_are_not_numbers_never_reach_the_model():
    stored = np.array([0.25, np.nan, np.inf, -1e30] * 100, dtype="<f4")
    assert decoded(wav(stored), RATE).tolist() == [0.25, 0.0, 1.0, -1.0] * 100


@pytest.mark.parametrize("data", [b"", b"not a recording" * 99, wav(pcm16(quiet(0)))], ids=["empty", "text", "header"])
def test_a_file_with_nothing_to_decode_is_refused(data):
    assert "audio" in refusal(data)


def test_a_film_without_sound_is_refused():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    assert "no sound track" in refusal(file.getvalue())


def test_the_limit_counts_decoded_samples():
    assert len(decoded(wav(pcm16(tone(2)), length=0xFFFFFFFF), RATE, limit=2)) == 2 * RATE
    with pytest.raises(ServingError, match="limit of 2 seconds"):
        decoded(wav(pcm16(tone(2.1)), length=0), RATE, limit=2)


@pytest.mark.parametrize("start", [0, 0.37, 2])
def test_a_clip_begins_at_its_sample_and_the_first_measures_the_whole(start):
    stored = pcm16(np.random.default_rng(0).uniform(-0.5, 0.5, 9 * RATE))
    samples, seconds = audio.decode_audio(wav(stored), RATE, 1800, (start, start + 1))
    assert np.array_equal(samples[:RATE], stored[round(start * RATE) :][:RATE] / 32768)
    assert len(samples) < 2 * RATE
    assert seconds == 9 or start


def test_an_absurd_sample_rate_is_refused_before_it_is_resampled():
    assert "longer than" in refusal(wav(pcm16(tone(1)), rate=1))
    assert "sample rate" in refusal(wav(pcm16(tone(1)), rate=1_000_000_007))


def planned(data, limit=1800, most_bytes=1 << 30, clip=None):
    request = Encode("m", "f", "audio", data, seconds_limit=limit, clip=clip)
    return plan_audio(request, AudioNeeds(RATE, 0), most_bytes, never_stop, lambda sound, _: sound)


def flac_that_states(seconds, true_seconds):
    """A FLAC file whose header has another length than its frames. The count of samples ends at byte 26."""
    data = encoded("flac", "flac", 8000, "mono", true_seconds)
    return data[:22] + struct.pack(">I", seconds * 8000) + data[26:]


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("mp3", "libmp3lame"),
        ("flac", "flac"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
        ("ipod", "aac"),
        ("adts", "aac"),
    ],
)
def test_a_recording_past_the_limit_is_refused_before_it_is_decoded(container_format, codec):
    data = encoded(container_format, codec, 8000, "mono", seconds=12)
    with pytest.raises(ServingError, match="limit of 9 seconds"):
        planned(data, limit=9)
    assert planned(data, limit=13).run(never_stop).seconds == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize("stated", [0, 1])
def test_a_header_that_hides_the_length_does_not_put_off_the_refusal(stated):
    with pytest.raises(ServingError, match="limit of 9 seconds"):
        planned(flac_that_states(stated, 12), limit=9)


def test_a_header_that_overstates_the_length_causes_no_refusal():
    preparation = planned(flac_that_states(100_000, 2), limit=14_400, most_bytes=64 << 20)
    assert preparation.cost.peak_bytes <= 64 << 20
    assert_is_tone(preparation.run(never_stop).samples, seconds=2)


@pytest.mark.parametrize("clip", [None, (0, 2)])
def test_a_recording_that_outgrows_its_header_is_planned_again_as_a_large_one(clip):
    first = planned(flac_that_states(1, 12), clip=clip)
    second = first.run(never_stop)
    assert first.cost.small
    assert isinstance(second, Preparation)
    assert not second.cost.small
    assert second.run(never_stop).seconds == 12


def test_a_recording_that_does_not_fit_in_memory_is_refused_unless_its_clip_does():
    data = wav(pcm16(tone(30)))
    most_bytes = planned(wav(pcm16(tone(10)))).cost.peak_bytes
    with pytest.raises(ServingError, match=r"the limit in this pod, which holds 1[12] seconds"):
        planned(data, most_bytes=most_bytes).run(never_stop)
    assert planned(data, most_bytes=most_bytes, clip=(0, 10)).run(never_stop).seconds == 30


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (wav(np.zeros((10, 200), "<i2")), "200 channels, and the limit is 64"),
        (wav(pcm16(quiet(0.01)), rate=1_000_000), "1000000 Hz, and the limit is 768000"),
        (encoded("caf", "alac", 10, "mono", seconds=500), "10 Hz, a frame is over the limit of 60 seconds"),
    ],
    ids=["channels", "fast", "slow"],
)
def test_an_absurd_format_is_refused_with_its_limit(data, cause):
    with pytest.raises(ServingError, match=cause):
        planned(data).run(never_stop)


def test_the_samples_of_all_channels_are_bounded(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 1000)
    with pytest.raises(ServingError, match="limit of 192,000 samples"):
        decoded(encoded("flac", "flac", 96_000, "7.1", seconds=1), RATE, limit=2)


def test_decoding_stops_at_the_next_packet():
    answers = iter([None, None])

    def keep_going():
        if next(answers, "stop"):
            raise ReleasedError

    with pytest.raises(ReleasedError):
        planned(encoded("flac", "flac", 8000, seconds=12)).run(keep_going)


def test_the_sound_of_a_film_is_heard():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        video = container.add_stream("mpeg4", width=64, height=64)
        sound = container.add_stream("aac", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(2)[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        container.mux([*video.encode(av.VideoFrame(64, 64, "yuv420p")), *video.encode(None)])
        container.mux([*sound.encode(frame), *sound.encode(None)])
    assert len(planned(file.getvalue()).run(never_stop).samples) / RATE == pytest.approx(2, abs=0.2)


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(wav(pcm16(tone(1))))
    monkeypatch.chdir(tmp_path)
    assert "not in a supported format" in refusal(b"ffconcat version 1.0\nfile other.wav\n")


def test_a_playlist_opens_no_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/part.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        assert "not in a supported format" in refusal(playlist.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_audio_that_fits_is_one_untouched_window():
    samples = np.concatenate([quiet(10), tone(1), quiet(19)])
    (window,) = speech_windows(samples, RATE, 30)
    assert np.array_equal(window, samples)


@pytest.mark.parametrize("level", [0.0, 0.2])
def test_silence_has_no_windows_whatever_its_offset(level):
    hiss = np.random.default_rng(0).normal(level, 1e-4, 70 * RATE).astype(np.float32)
    assert speech_windows(hiss, RATE, 30) == []


def test_long_audio_is_cut_in_its_pauses_and_not_in_a_words_short_gap():
    samples = np.concatenate([tone(24), 0.01 * tone(0.5), tone(4), quiet(0.06), tone(22), quiet(0.5), tone(12)])
    windows = speech_windows(samples, RATE, 30)
    first, second, _ = np.cumsum([len(window) for window in windows]) / RATE
    assert 24 < first < 24.5
    assert 50.56 < second < 51.06
    assert np.array_equal(np.concatenate(windows), samples)


@pytest.mark.parametrize("seconds", [30.001, 59, 60, 95.3])
def test_audio_with_no_pause_loses_nothing_and_leaves_no_scrap(seconds):
    samples = np.random.default_rng(0).normal(0, 0.1, int(seconds * RATE)).astype(np.float32)
    windows = speech_windows(samples, RATE, 30)
    assert all(RATE <= len(window) <= 30 * RATE for window in windows)
    assert np.array_equal(np.concatenate(windows), samples)


def test_a_long_silence_between_speech_is_dropped():
    windows = speech_windows(np.concatenate([tone(5), quiet(100), tone(5)]), RATE, 30)
    tone_power = 0.125
    seconds_of_tone = [round(float((window**2).sum()) / RATE / tone_power) for window in windows]
    assert seconds_of_tone == [5, 5]
