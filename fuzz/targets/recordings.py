"""Sound files: their planning and decoding, whose samples must keep to the limits of length and level."""

import io
from collections.abc import Iterator

import av
import numpy as np

from fuzz.refusals import may_be_refused
from fuzz.targets import Target
from quartet_server.media.audio import Sound
from quartet_server.media.audio_plan import AudioNeeds, plan_audio
from quartet_server.media.preparation import Preparation, never_stop
from quartet_server.wire.messages import Encode

_RATE = 16_000
_SECONDS_LIMIT = 20


def check(data: bytes) -> None:
    request = Encode("m", "f", "audio", data, seconds_limit=_SECONDS_LIMIT)
    with may_be_refused():
        outcome: Sound | Preparation[Sound]
        outcome = plan_audio(request, AudioNeeds(_RATE, 0), 1 << 30, never_stop, lambda sound, _: sound)
        while isinstance(outcome, Preparation):
            outcome = outcome.run(never_stop)
        assert 0 < len(outcome.samples) <= (_SECONDS_LIMIT + 1) * _RATE
        assert np.abs(outcome.samples).max() <= 1


def seeds() -> Iterator[bytes]:
    codecs = {
        "wav": "pcm_f32le",
        "au": "pcm_mulaw",
        "aiff": "pcm_s16be",
        "caf": "alac",
        "flac": "flac",
        "mp3": "libmp3lame",
        "ogg": "libopus",
        "webm": "libopus",
        "mp4": "aac",
        "adts": "aac",
        "mpegts": "aac",
    }
    tone = np.sin(np.arange(800, dtype=np.float32))[None] / 2
    for container_format, codec in codecs.items():
        file = io.BytesIO()
        with av.open(file, "w", format=container_format) as container:
            stream = container.add_stream(codec, rate=8000, layout="mono")
            assert isinstance(stream, av.AudioStream)
            frame = av.AudioFrame.from_ndarray(tone, format="flt", layout="mono")
            frame.sample_rate = 8000
            frame.pts = 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
        yield file.getvalue()


TARGET = Target(check, seeds)
