"""The policy by which requests share a runner: who starts next, who gives way, and whose rows go into a step.

It is all pure functions over *claimants*. A claimant is one request of a client, however many choices, texts or
sentences it has. Short work passes long work, and each way of passing is bounded, so that long work still finishes.
Where requests are of several callers, `engine.caller_shares` first divides the runner among those.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quartet_server.engine import caller_shares
from quartet_server.wire.claim import UNNAMED, Caller

OLDEST_PROMPT_SHARE = 0.25
"""The oldest prompt gets at least this share of a step's prompt rows, however many shorter ones come."""
NEAR_STEPS = 2
"""A first token is near if its prompt would need at most this many more steps, alone."""


class Applicant(NamedTuple):
    """A claimant that waits, with the next of its jobs."""

    running: int
    """How many places the claimant has already."""
    resumed: bool
    """Whether the job has run before, and was paused."""
    size: int
    """The job's work, in any unit that all applicants share."""
    passed_by: int = 0
    """The work that has been started ahead of the job while it was its turn."""

    @property
    def precedence(self) -> tuple[int, bool]:
        """The lowest goes first."""
        return self.running, not self.resumed


class Turn(NamedTuple):
    """Who is to start next, by index."""

    due: int
    """The applicant whose turn it is. While it cannot start, none but `passing` may."""
    passing: int | None
    """A shorter applicant that may start ahead of it."""


def next_turn(applicants: Sequence[Applicant]) -> Turn:
    """Chooses among applicants, which are given in the order in which they have waited.

    The shortest of those with equal precedence passes the first, until that one has been passed by its own size.
    """
    best = min(applicant.precedence for applicant in applicants)
    equals = [index for index, applicant in enumerate(applicants) if applicant.precedence == best]
    due = equals[0]
    shortest = min(equals, key=lambda index: applicants[index].size)
    patience = applicants[due].size - applicants[due].passed_by
    return Turn(due, shortest if shortest != due and applicants[shortest].size <= patience else None)


def donors(places: Mapping[str, int], claimant: str) -> list[str]:
    """Returns who is to give up places, one at a time, for as long as a job of `claimant` lacks room.

    The claimant with the most gives first. None is left with fewer than `claimant` will have, so no place is ever
    taken back, and nobody loses their last.
    """
    places_after = places.get(claimant, 0) + 1
    spare = [(nth, donor) for donor, count in places.items() for nth in range(places_after + 1, count + 1)]
    return [donor for _, donor in sorted(spare, key=lambda place: -place[0])]


class Rows(NamedTuple):
    """One claimant's rows in a step."""

    streams: int
    """One row for each of this many sequences that decode."""
    prompt: int


class Demand(NamedTuple):
    """The rows that a claimant has ready."""

    rows: Rows
    begun: bool
    """Whether its answer has a first token."""
    caller: Caller = UNNAMED


def share_step(
    demands: Sequence[Demand], prompt_budget: int, cheap_rows: int, awaited_priority: int | None = None, turn: int = 0
) -> list[Rows]:
    """Divides a step among claimants, which are given oldest first.

    Every stream gets its row. The oldest prompt gets its share of `prompt_budget`, and the rest is divided among the
    callers, each of whose part goes to its shortest.

    A request that gets its first token from the step waits for all of it. So then no other claimant has more streams,
    or more prompt rows, than those requests have rows together, or than the `cheap_rows` that cost next to nothing.
    With `awaited_priority`, such a token may come from another pod during the step, and would wait for its end too.
    A higher priority is held back for neither. `turn` grows by each token that is generated.
    """
    prompt_rows = _share_prompt_rows(demands, prompt_budget)
    shares = [Rows(demand.rows.streams, rows) for demand, rows in zip(demands, prompt_rows, strict=True)]
    first_tokens = [
        (demand.caller.priority, sum(share))
        for demand, share in zip(demands, shares, strict=True)
        if share == demand.rows and not demand.begun
    ]
    if first_tokens:
        priority, _ = max(first_tokens)
        most = max(sum(rows for _, rows in first_tokens), cheap_rows)
        shares = [
            share if demand.caller.priority > priority else Rows(min(share.streams, most), min(share.prompt, most))
            for demand, share in zip(demands, shares, strict=True)
        ]
    elif awaited_priority is not None:
        shares = [
            share if demand.caller.priority > awaited_priority else Rows(min(share.streams, cheap_rows), share.prompt)
            for demand, share in zip(demands, shares, strict=True)
        ]
    if len({demand.caller for demand in demands}) < 2:
        return shares
    return _level_callers(demands, shares, NEAR_STEPS * prompt_budget, cheap_rows, turn)


def _level_callers(
    demands: Sequence[Demand], shares: list[Rows], near_rows: int, cheap_rows: int, turn: int
) -> list[Rows]:
    """While a caller's first token is near, no caller of its priority or a lower has more rows than it has."""
    rows: Counter[Caller] = Counter()
    near = []
    for demand, share in zip(demands, shares, strict=True):
        rows[demand.caller] += sum(share)
        if not demand.begun and any(share) and demand.rows.prompt <= near_rows:
            near.append(demand.caller)
    if not near:
        return shares
    favoured = caller_shares.next_caller(near, rows)
    most = max(rows[favoured], cheap_rows)
    levelled = list(shares)
    for caller, count in rows.items():
        if count <= most or caller.priority > favoured.priority:
            continue
        own = [index for index, demand in enumerate(demands) if demand.caller == caller]
        left = most
        first = turn % len(own)  # so that its streams take turns
        for index in own[first:] + own[:first]:
            levelled[index] = Rows(min(shares[index].streams, left), 0)
            left -= levelled[index].streams
        for index in own:
            levelled[index] = levelled[index]._replace(prompt=min(shares[index].prompt, left))
            left -= levelled[index].prompt
    return levelled


def _share_prompt_rows(demands: Sequence[Demand], budget: int) -> list[int]:
    wanted = [demand.rows.prompt for demand in demands]
    granted = [0] * len(wanted)
    prompts = [index for index, rows in enumerate(wanted) if rows]
    if not prompts:
        return granted
    oldest = prompts[0]
    granted[oldest] = min(wanted[oldest], math.ceil(OLDEST_PROMPT_SHARE * budget))
    wanted_by_caller: Counter[Caller] = Counter()
    for index in prompts:
        wanted_by_caller[demands[index].caller] += wanted[index] - granted[index]
    budgets = caller_shares.share_rows(wanted_by_caller, budget - granted[oldest])
    for index in sorted(prompts, key=lambda index: wanted[index]):
        caller = demands[index].caller
        rows = min(wanted[index] - granted[index], budgets[caller])
        granted[index] += rows
        budgets[caller] -= rows
    return granted
