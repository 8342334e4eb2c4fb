"""A video's plans against the kernel's count of the memory that its decoding takes."""

import numpy as np
import pytest

from quartet_server.contract.roles import Role
from quartet_server.media.preparation import never_stop
from quartet_server.wire.messages import Encode, VideoOptions
from tests.support.engine import torch_backend
from tests.support.families import load_encoder
from tests.support.video_models import save_video_model
from tests.support.videos import encode_video
from tests.unit.media.test_planned_memory import assert_keeps_to_its_plan

pytestmark = pytest.mark.long

CODECS = {
    "h264 with 16 references": {"preset": "ultrafast", "refs": "16", "bf": "3"},
    "10-bit hevc": {"codec": "libx265", "pix_fmt": "yuv420p10le", "preset": "ultrafast"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "deadline": "realtime", "cpu-used": "8"},
}


@pytest.mark.parametrize("name", CODECS)
def test_decoding_a_video_of_1080p_keeps_to_its_plans(tmp_path, name):
    save_video_model(tmp_path, "qwen2_5_vl")
    encoder = load_encoder(tmp_path, Role.VISUAL, torch_backend())
    frames = [np.full((1080, 1920, 3), 8 * number, np.uint8) for number in range(24)]
    request = Encode("m", "f", "video", encode_video(frames, **CODECS[name]), video=VideoOptions(frames=6))
    del frames

    def reading():
        return encoder.plan(request, 200 << 20, never_stop)

    assert_keeps_to_its_plan(reading)
    decoding = reading().run(never_stop)
    assert_keeps_to_its_plan(lambda: decoding)
