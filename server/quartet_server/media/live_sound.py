"""Decodes sound that arrives in pieces and has no header, and wraps stretches of it as recordings."""

import io
import wave

import numpy as np
from numpy.typing import NDArray

from quartet_server.media import sound_files, voice_activity

RATE = voice_activity.RATE
SAMPLE_BYTES = 2

_CODINGS = {
    "pcm": ("pcm_s16le", sound_files.RATE, 2),
    "pcmu": ("pcm_mulaw", sound_files.TELEPHONE_RATE, 1),
    "pcma": ("pcm_alaw", sound_files.TELEPHONE_RATE, 1),
}


class LiveDecoder:
    """Turns one stream of mono sound into 16-bit samples at `RATE`. A piece may end in the middle of a sample."""

    def __init__(self, coding: str) -> None:
        import av

        self.coding = coding
        codec, rate, self._sample_bytes = _CODINGS[coding]
        decoder = av.CodecContext.create(codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        decoder.sample_rate = rate
        decoder.layout = "mono"
        self._decoder = decoder
        self._resampler = av.AudioResampler(format="s16", layout="mono", rate=RATE, threads=1)
        self._rest = b""

    def push(self, data: bytes) -> NDArray[np.int16]:
        import av

        data = self._rest + data
        whole = len(data) - len(data) % self._sample_bytes
        self._rest = data[whole:]
        frames = self._decoder.decode(av.Packet(data[:whole])) if whole else []
        pieces = [resampled.to_ndarray()[0] for frame in frames for resampled in self._resampler.resample(frame)]
        return np.concatenate([np.empty(0, np.int16), *pieces], dtype=np.int16)


def as_wav(samples: bytes | bytearray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(SAMPLE_BYTES)
        writer.setframerate(RATE)
        writer.writeframes(samples)
    return file.getvalue()
