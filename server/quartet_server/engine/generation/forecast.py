"""The forecast behind admission: how long answers will be, and how much KV they will then hold together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

MIN_EXPECTED_LENGTH = 64
MIN_WEIGHT = 0.04
WEIGHT_DECAY = 0.8
HEADROOM = 1.1  # an answer that has outgrown the average is expected to reach this multiple of its length


@dataclass
class AnswerLengths:
    """A moving average of the lengths of finished answers. It starts high, and the first few move it the most."""

    average: float = 2048.0
    weight: float = 0.5
    """How far the next answer moves the average toward its own length."""

    def observe(self, length: int) -> None:
        self.average += self.weight * (length - self.average)
        self.weight = max(MIN_WEIGHT, self.weight * WEIGHT_DECAY)

    def expected(self, produced: int) -> int:
        """Returns the final length to expect of an answer that has `produced` tokens so far."""
        return math.ceil(max(MIN_EXPECTED_LENGTH, self.average, HEADROOM * produced))


class Forecast(NamedTuple):
    """The KV slots that one sequence holds now, and how many more it will take before it ends."""

    held: int
    growth: int


def peak_tokens(forecasts: Iterable[Forecast]) -> int:
    """Returns the most KV slots that these sequences will hold at once, as the shorter ones finish.

    All grow by one slot a step, so the peak comes just as one of them ends. Those that still run at that moment are
    the ones with at least its growth, and each has grown by just that much.
    """
    peak = 0
    held = 0
    longest_first = sorted(forecasts, key=lambda forecast: -forecast.growth)
    for still_running, forecast in enumerate(longest_first, 1):
        held += forecast.held
        peak = max(peak, held + still_running * forecast.growth)
    return peak
