"""The policy by which callers share a runner. Within each caller's part, `engine.fairness` decides among requests.

A higher priority goes first. Among equals, the caller who holds least goes first, so that nobody gains by sending more
requests, or longer ones. With one caller, nothing here changes anything.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from quartet_server.wire.claim import Caller


class Holding(NamedTuple):
    """What some jobs hold, as shares of all that the runner has."""

    places: float
    tokens: float

    @property
    def load(self) -> float:
        """The larger share counts, as in dominant resource fairness."""
        return round(max(self), 9)  # so that sums of equal shares are equal


def total(holdings: Sequence[Holding]) -> Holding:
    return Holding(sum(holding.places for holding in holdings), sum(holding.tokens for holding in holdings))


def next_caller(waiting: Iterable[Caller], loads: Mapping[Caller, float]) -> Caller:
    """Chooses among callers, which are given in the order in which they have waited."""
    return min(waiting, key=lambda caller: (-caller.priority, loads.get(caller, 0)))


def donors(
    jobs: Mapping[Caller, Sequence[Holding]], spare: Mapping[Caller, int], caller: Caller, wanted: Holding
) -> list[Caller]:
    """Returns which other callers are to give up a job, one at a time, for as long as one of `caller` lacks room.

    Each gives up its last `spare` jobs at most, from the end, and never its only one. A lower priority gives first. An
    equal one is never left with less than `caller` will hold, so no place is taken back.
    """
    load_after = total([*jobs.get(caller, ()), wanted]).load
    offers = []
    for donor, holdings in jobs.items():
        if donor == caller or donor.priority > caller.priority:
            continue
        left = total(holdings)
        for holding in holdings[:0:-1][: spare.get(donor, 0)]:
            load_before = left.load
            left = Holding(left.places - holding.places, left.tokens - holding.tokens)
            if donor.priority == caller.priority and left.load < load_after:
                break
            offers.append((donor, load_before))
    return [donor for donor, _ in sorted(offers, key=lambda offer: (offer[0].priority, -offer[1]))]


def share_rows(wanted: Mapping[Caller, int], budget: int) -> Counter[Caller]:
    """Divides a step's prompt rows. Callers of one priority get equally many, as far as they want them."""
    granted: Counter[Caller] = Counter()
    for priority in sorted({caller.priority for caller in wanted}, reverse=True):
        equals = sorted((caller for caller in wanted if caller.priority == priority), key=wanted.__getitem__)
        for done, caller in enumerate(equals):
            granted[caller] = min(wanted[caller], math.ceil(budget / (len(equals) - done)))
            budget -= granted[caller]
    return granted


def tile_weight(callers_of_requests: Sequence[Caller], caller: Caller) -> float:
    """Returns what a tile costs a request of this caller in an encoder's queue, beside that of the average request."""
    requests = Counter(callers_of_requests)
    return requests[caller] * len(requests) / requests.total()
