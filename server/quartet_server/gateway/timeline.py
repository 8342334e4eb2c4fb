"""Where a request's time went, as the gateway saw it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from quartet_server.contract.roles import Role


@dataclass(frozen=True)
class TimedStep:
    """One step of a request. Its times are seconds since the request arrived, and clients see these field names."""

    stage: Role | str
    model: str | None
    start: float
    end: float


@dataclass
class Timeline:
    """The steps of one request, in the order in which they ended."""

    began: float = field(default_factory=time.monotonic)
    steps: list[TimedStep] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The time since the request arrived."""
        return time.monotonic() - self.began

    @contextmanager
    def timed(self, stage: Role | str, model: str | None = None) -> Iterator[None]:
        """Records the block as a step, whether or not it succeeds."""
        start = self.seconds
        try:
            yield
        finally:
            self.steps.append(TimedStep(stage, model, round(start, 4), round(self.seconds, 4)))
