"""The sound that a client has sent and that is not yet a turn. Positions are samples since the session began."""

import math
from typing import NamedTuple

import numpy as np

from quartet_server.gateway import pools
from quartet_server.gateway.realtime.config import AudioFormat, AudioInput, TurnDetection
from quartet_server.gateway.realtime.turns import LEAST_SPEECH_FRAMES, TurnFinder
from quartet_server.media.live_sound import RATE, SAMPLE_BYTES, LiveDecoder, as_wav
from quartet_server.media.voice_activity import FRAME_SAMPLES, FRAME_SECONDS, VoiceDetector
from quartet_server.wire.errors import ServingError

LEAST_COMMIT_MS = 100
LONGEST_TURN_SECONDS = 300
"""The detector ends a turn at this length, and the next begins at once."""
TAIL_FRAMES = 4
"""A turn's recording has this much of its last pause. So work on the turn can begin once a pause is this long."""
LONGEST_EARLY_SECONDS = 30
"""The pauses of a longer turn start no work, since all of it would be transcribed again at each."""

_SAMPLES_PER_MS = RATE // 1000
_RESAMPLER_DELAY_MS = 5
_SLICE_BYTES = 64 << 10


class SpeechStarted(NamedTuple):
    start_ms: int


class SpeechPaused(NamedTuple):
    """The turn may be over. If it is, this is its recording."""

    recording: bytes


class SpeechResumed(NamedTuple):
    """The pause that was announced has not ended the turn."""


class SpeechStopped(NamedTuple):
    end_ms: int
    recording: bytes


Heard = SpeechStarted | SpeechPaused | SpeechResumed | SpeechStopped


class InputBuffer:
    """One thread uses it at a time."""

    def __init__(self, most_seconds: int) -> None:
        self._most_seconds = most_seconds
        self._decoder: LiveDecoder | None = None
        self._samples = bytearray()
        self._first = 0
        """The position of the first sample that is held."""
        self._detector: VoiceDetector | None = None
        self._origin = 0
        """The position of the detector's first frame."""
        self._turns = TurnFinder()
        self._announced_pause: int | None = None

    @property
    def nbytes(self) -> int:
        return len(self._samples)

    def append(self, data: bytes, config: AudioInput) -> list[Heard]:
        if self._decoder is None or self._decoder.coding != config.format.coding:
            self._decoder = LiveDecoder(config.format.coding)
        detection = config.turn_detection
        held_ms = (self._end - self._first) / _SAMPLES_PER_MS + len(data) / config.format.bytes_per_ms
        if detection is None and held_ms > 1000 * self._most_seconds:
            message = f"The buffer would be longer than the limit of {self._most_seconds} seconds. Commit or clear it."
            raise ServingError(400, message, code="input_audio_buffer_too_long", param="audio")
        heard: list[Heard] = []
        for offset in range(0, len(data), _SLICE_BYTES):
            pools.stop_if_abandoned()
            samples = self._decoder.push(data[offset : offset + _SLICE_BYTES])
            if detection and self._detector is None:
                self._detector = VoiceDetector()
                self._origin = self._end
                self._turns = TurnFinder()
            self._samples += samples.tobytes()
            if detection and self._detector:
                for probability in self._detector.push(np.divide(samples, 32768, dtype=np.float32)):
                    heard += self._follow(probability, detection)
        return heard + self._new_pause()

    def stop_detecting(self) -> None:
        self._detector = None
        self._end_turn()

    def commit(self) -> bytes:
        """Returns all that is held as a recording."""
        held_ms = (self._end - self._first) // _SAMPLES_PER_MS
        if held_ms + _RESAMPLER_DELAY_MS < LEAST_COMMIT_MS:
            message = f"The buffer has {held_ms} ms of sound, and a turn needs at least {LEAST_COMMIT_MS}."
            raise ServingError(400, message, code="input_audio_buffer_commit_empty")
        recording = as_wav(self._samples)
        self.clear()
        return recording

    def clear(self) -> None:
        self._drop_until(self._end)
        self.stop_detecting()

    @property
    def _end(self) -> int:
        return self._first + len(self._samples) // SAMPLE_BYTES

    def _position(self, frame: int) -> int:
        return self._origin + frame * FRAME_SAMPLES

    def _follow(self, probability: float, detection: TurnDetection) -> list[Heard]:
        turns = self._turns
        change = turns.push(probability, detection.threshold, math.ceil(detection.silence_ms / 1000 / FRAME_SECONDS))
        now = self._position(turns.frame)
        padding = detection.prefix_padding_ms * _SAMPLES_PER_MS
        if turns.start is None:
            self._drop_until(now - LEAST_SPEECH_FRAMES * FRAME_SAMPLES - padding)
            return []
        if change == "started":
            self._drop_until(self._position(turns.start) - padding)
            return [SpeechStarted(self._first // _SAMPLES_PER_MS)]
        heard: list[Heard] = []
        if self._announced_pause not in (None, turns.pause):
            self._announced_pause = None
            heard.append(SpeechResumed())
        longest = min(LONGEST_TURN_SECONDS, self._most_seconds) * RATE - FRAME_SAMPLES
        if change == "stopped" or now - self._first >= longest:
            heard.append(SpeechStopped(now // _SAMPLES_PER_MS, self._recording()))
            self._drop_until(max(now - padding, self._position(turns.pause or turns.frame)))
            self._end_turn()
        return heard

    def _new_pause(self) -> list[Heard]:
        turns = self._turns
        if turns.pause is None or turns.pause == self._announced_pause or turns.frame - turns.pause < TAIL_FRAMES:
            return []
        if self._end - self._first > LONGEST_EARLY_SECONDS * RATE:
            return []
        self._announced_pause = turns.pause
        return [SpeechPaused(self._recording())]

    def _recording(self) -> bytes:
        turns = self._turns
        end = turns.frame if turns.pause is None else min(turns.frame, turns.pause + TAIL_FRAMES)
        return as_wav(self._samples[: (self._position(end) - self._first) * SAMPLE_BYTES])

    def _drop_until(self, position: int) -> None:
        if position > self._first:
            del self._samples[: (position - self._first) * SAMPLE_BYTES]
            self._first = position

    def _end_turn(self) -> None:
        self._turns.end_turn()
        self._announced_pause = None


def decoded_bytes(size: int, sound_format: AudioFormat) -> int:
    return math.ceil(size / sound_format.bytes_per_ms) * _SAMPLES_PER_MS * SAMPLE_BYTES
