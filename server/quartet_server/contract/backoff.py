"""How long to wait before trying something again. The operator and the pods all retry by this one rule."""

from dataclasses import dataclass

_MOST_DOUBLINGS = 32  # keeps the power finite after any number of failures


@dataclass(frozen=True)
class Backoff:
    """A wait that starts at `first_seconds` and doubles with each failure in a row, up to `longest_seconds`."""

    first_seconds: float
    longest_seconds: float

    def after(self, failures: int) -> float:
        """The seconds to wait after this many failures in a row. Before the first failure there is no wait."""
        if failures < 1:
            return 0
        return min(self.first_seconds * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), self.longest_seconds)
