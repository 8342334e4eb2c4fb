"""Sampled frames are the ones that decoding the whole file gives, in every container, and bad files are refused."""

import io
import random

import av
import numpy as np
import pytest

from quartet_server.media.preparation import never_stop
from quartet_server.media.video import decode_frames, read_index, upright_size
from quartet_server.media.video_plan import check_work, decoding_cost
from quartet_server.wire.errors import ServingError
from tests.support.prompts import sound, wav
from tests.support.videos import encode_video

LIMIT = 1 << 24
FILES = {
    "h264": {"g": "10", "bf": "3"},
    "h264 with open groups": {"x264-params": "open-gop=1:keyint=10:bframes=3:b-adapt=0:scenecut=0"},
    "h264 in matroska": {"container": "matroska", "g": "10"},
    "hevc": {"codec": "libx265", "pix_fmt": "yuv420p10le", "x265-params": "keyint=10:log-level=none"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "g": "10"},
    "vp8": {"container": "webm", "codec": "libvpx", "g": "10"},
    "av1": {"codec": "libsvtav1", "g": "10"},
    "mpeg4 in avi": {"container": "avi", "codec": "mpeg4", "g": "10", "bf": "2"},
    "mjpeg": {"container": "mov", "codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "gif": {"container": "gif", "codec": "gif", "pix_fmt": "rgb8"},
}


def moving(count=36):
    stripes = np.random.default_rng(0).integers(256, size=(4, 20, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
    return [np.ascontiguousarray(stripes[:, 3 * number :][:, :96]) for number in range(count)]


def sampled(file, frames):
    found = {}
    for places, pixels in decode_frames(file, read_index(file, LIMIT, never_stop), frames, never_stop):
        found |= dict.fromkeys(places, pixels)
    return [found[place] for place in range(len(frames))]


def every_frame(file):
    with av.open(io.BytesIO(file)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", FILES)
def test_any_sample_has_the_frames_that_a_whole_decoding_gives(name):
    file = encode_video(moving(), **FILES[name])
    expected = every_frame(file)
    index = read_index(file, LIMIT, never_stop)
    assert (len(index), index.rate, index.width, index.height) == (36, 10, 96, 64)
    for seed in range(12):
        frames = sorted(random.Random(seed).choices(range(36), k=1 + seed % 4))
        np.testing.assert_array_equal(sampled(file, frames), [expected[frame] for frame in frames])


def test_only_the_frames_since_a_keyframe_are_decoded():
    index = read_index(encode_video(moving(), g="10", bf="0", sc_threshold="0"), LIMIT, never_stop)
    assert np.flatnonzero(index.packets_to_decode([2, 31])).tolist() == [0, 1, 2, 30, 31]


def test_a_frames_number_follows_time_where_the_rate_varies():
    """Nine frames come in the first second, and the tenth stays on show until the eleventh comes at ten seconds."""
    file = encode_video(moving(11), times=[*range(0, 1000, 100), 10_000], bf="0")
    index = read_index(file, LIMIT, never_stop)
    (at_five_seconds,) = sampled(file, [round(5 * index.rate)])
    np.testing.assert_array_equal(at_five_seconds, every_frame(file)[9])


def test_a_video_from_a_phone_is_turned_upright():
    file = encode_video(moving(3), rotation=-90)
    assert upright_size(file, read_index(file, LIMIT, never_stop), never_stop) == (64, 96)
    np.testing.assert_array_equal(sampled(file, [1])[0], np.rot90(every_frame(file)[1], -1))


def test_limits_are_applied_before_any_frame_is_decoded():
    file = encode_video([np.zeros((720, 1280, 3), np.uint8)] * 12, preset="ultrafast")
    for limit in (1000, 900_000):
        with pytest.raises(ServingError, match=f"limit (of|is) {limit}"):
            read_index(file, limit, never_stop)
    index = read_index(file, LIMIT, never_stop)
    check_work(index, [9], 10)
    with pytest.raises(ServingError, match=r"12 frames of 1280 x 720 pixels.* 12 megapixels.* limit is 10"):
        check_work(index, [11], 10)
    with pytest.raises(ServingError, match="Ask for fewer frames"):
        decoding_cost(index, range(12), [(2000, 2000)], 200 << 20)


def test_a_file_that_is_damaged_or_is_no_video_gets_a_400():
    whole = encode_video(moving(), container="matroska")
    with pytest.raises(ServingError, match="cannot be read"):
        sampled(wav(sound(0, 0.1)).encode(), [0])
    with pytest.raises(ServingError, match="cannot be read"):
        sampled(encode_video(moving())[:2000], [0])
    with pytest.raises(ServingError, match="codec is msmpeg4"):
        sampled(encode_video(moving(), container="avi", codec="msmpeg4"), [0])
    refusals = set()
    for seed in range(40):
        damaged = bytearray(whole)
        for place in random.Random(seed).sample(range(len(whole)), 30):
            damaged[place] ^= 0xFF
        try:
            sampled(bytes(damaged), [0, len(read_index(bytes(damaged), LIMIT, never_stop)) - 1])
        except ServingError as error:
            refusals.add((error.status, error.code))
    assert refusals == {(400, "invalid_video")}
