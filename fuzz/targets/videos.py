"""Video files: their index, and the decoding of sampled frames, which must have the size that the index gave."""

import io
from collections.abc import Iterator

import av
import numpy as np

from fuzz.refusals import may_be_refused
from fuzz.targets import Target
from quartet_server.media.preparation import never_stop
from quartet_server.media.video import decode_frames, read_index
from quartet_server.media.video_plan import check_work

_CODECS = {"mp4": "libx264", "mov": "mpeg4", "webm": "libvpx-vp9", "matroska": "ffv1", "avi": "mpeg4"}


def check(data: bytes) -> None:
    with may_be_refused():
        index = read_index(data, 1 << 20, never_stop)
        assert 0 < index.rate < float("inf")
        frames = [0, len(index) // 2, len(index) - 1]
        check_work(index, frames, 100)
        for _, pixels in decode_frames(data, index, frames, never_stop):
            assert sorted(pixels.shape[:2]) == sorted((index.width, index.height))


def seeds() -> Iterator[bytes]:
    for container_format, codec in _CODECS.items():
        file = io.BytesIO()
        with av.open(file, "w", format=container_format) as container:
            stream = container.add_stream(codec, rate=5, width=32, height=16)
            assert isinstance(stream, av.VideoStream)
            for level in range(0, 250, 50):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), level, np.uint8))))
            container.mux(stream.encode(None))
        yield file.getvalue()


TARGET = Target(check, seeds)
