"""Work on a file whose cost is known before it begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

SMALL_FILE_BYTES = 2 << 20

ResultT_co = TypeVar("ResultT_co", covariant=True)

KeepGoing = Callable[[], None]
"""Called between the pieces of long work. It raises if the work is to stop."""


class ReleasedError(Exception):
    """Stops work whose result nobody wants any more."""


@dataclass(frozen=True)
class Cost:
    """What a piece of work takes."""

    peak_bytes: int
    """The most memory that it holds at once, its result included and its file not."""
    small: bool
    """It takes a fraction of a second, and so is not to wait for work that takes longer."""


@dataclass(frozen=True)
class Preparation(Generic[ResultT_co]):
    """The planned work that turns a file into a model's inputs.

    If the file turns out to be more than its header said, `run` returns a costlier preparation to run in its place.
    """

    cost: Cost
    run: "Callable[[KeepGoing], ResultT_co | Preparation[ResultT_co]]"


def header_cost(data: bytes) -> Cost:
    """The cost of reading a file's header. Some decoders copy the whole file, twice, before they look at it."""
    return Cost(2 * len(data), small=len(data) <= SMALL_FILE_BYTES)


def never_stop() -> None:
    """The `KeepGoing` of work that runs to its end."""
