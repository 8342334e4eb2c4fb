"""Speech in the Realtime API's own coding, and Whisper's reading of it."""

import io
import wave

import numpy as np

from quartet_server.media.audio import decode_audio
from tests.support import sounds

RATE = 24_000


def _wav(pcm, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


def _pcm(samples):
    return (np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def speech(text):
    return _pcm(decode_audio(_wav(_pcm(sounds.spoken(text)), sounds.RATE), RATE).samples)


def transcript(pods, pcm):
    return pods.client.audio.transcriptions.create(model="whisper", file=("heard.wav", _wav(pcm, RATE))).text
