"""How long answers will be, and how much KV they will then hold together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

LEAST_LENGTH = 64
LEAST_WEIGHT = 0.04
WEIGHT_DECAY = 0.8
HEADROOM = 1.1
CROWDED = 0.85
"""From this share of the pool on, every request is taken to run to the end of its segment."""


@dataclass
class Lengths:
    """A moving average of the answers that finished. It starts high, and trusts the first few the most."""

    average: float = 2048.0
    weight: float = 0.5

    def observe(self, length: int) -> None:
        self.average += self.weight * (length - self.average)
        self.weight = max(LEAST_WEIGHT, self.weight * WEIGHT_DECAY)

    def expected(self, produced: int) -> int:
        return math.ceil(max(LEAST_LENGTH, self.average, HEADROOM * produced))


class Forecast(NamedTuple):
    held: int
    growth: int


def peak_tokens(forecasts: Iterable[Forecast]) -> int:
    """The most KV slots that these requests will hold at once, growing by one a step, as the shorter ones finish."""
    peak = held = 0
    for count, forecast in enumerate(sorted(forecasts, key=lambda forecast: -forecast.growth), 1):
        held += forecast.held
        peak = max(peak, held + count * forecast.growth)
    return peak
