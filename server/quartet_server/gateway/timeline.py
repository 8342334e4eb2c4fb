"""Where a request's time went, as the gateway saw it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from quartet_server.contract.roles import Role


@dataclass
class Timeline:
    began: float = field(default_factory=time.monotonic)
    spans: list[dict[str, Any]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


current: ContextVar[Timeline] = ContextVar("timeline")
"""Of the request that this task, or the one that started it, answers."""


@contextmanager
def timed(stage: Role | str, model: str | None = None) -> Iterator[None]:
    timeline = current.get(Timeline())
    start = timeline.seconds
    try:
        yield
    finally:
        span = {"stage": stage, "model": model, "start": round(start, 4), "end": round(timeline.seconds, 4)}
        timeline.spans.append(span)
