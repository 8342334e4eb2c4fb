"""Finds a speaker's turns in the voice detector's verdicts. Times are counted in its frames."""

from dataclasses import dataclass
from typing import Literal

LEAST_SPEECH_FRAMES = 3
"""A click or a bump is shorter, and must not interrupt an answer."""
HYSTERESIS = 0.15
"""As Silero advises, speech ends only this far under the threshold at which it begins."""


@dataclass
class TurnFinder:
    frame: int = 0
    """How many frames it has been given."""
    start: int | None = None
    """The first frame of the turn that is under way."""
    pause: int | None = None
    """The first frame of the pause that the turn is in, which will end it unless the speaker goes on."""
    _speech_frames: int = 0

    def push(self, probability: float, threshold: float, silence_frames: int) -> Literal["started", "stopped"] | None:
        """Takes the next frame. After "stopped", the caller reads `start` and `pause`, and calls `end_turn`."""
        self.frame += 1
        is_speech = probability >= threshold
        if self.start is None:
            self._speech_frames = self._speech_frames + 1 if is_speech else 0
            if self._speech_frames < LEAST_SPEECH_FRAMES:
                return None
            self.start = self.frame - self._speech_frames
            return "started"
        if is_speech:
            self.pause = None
        elif self.pause is None and probability < max(threshold - HYSTERESIS, threshold / 2):
            self.pause = self.frame - 1
        return "stopped" if self.pause is not None and self.frame - self.pause >= silence_frames else None

    def end_turn(self) -> None:
        self.start = self.pause = None
        self._speech_frames = 0
