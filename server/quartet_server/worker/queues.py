"""The bound on each model's queue in each stage, which counts a client's request once, however many calls it makes."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from quartet_server.contract.roles import Role
from quartet_server.wire.errors import overloaded
from quartet_server.worker.residency.entry import ModelEntry


@dataclass
class _Calls:
    """The open calls for one model in one stage, by claimant. A claimant with none has no entry."""

    open: Counter[str] = field(default_factory=Counter)
    waiting: Counter[str] = field(default_factory=Counter)
    """Those of the open calls that have not begun to run."""
    begun: set[str] = field(default_factory=set)
    """The claimants of open calls of which some call has run."""
    callers: dict[str, str] = field(default_factory=dict)
    """The caller of each claimant that has an open call."""

    def is_full_for(self, caller: str, max_waiting: int) -> bool:
        """Others' requests do not fill the queue for a caller who has less than an equal share of it."""
        if len(self.waiting) < max_waiting:
            return False
        waiting = Counter(self.callers[claimant] for claimant in self.waiting)
        return waiting[caller] >= max_waiting / len(waiting.keys() | {caller})


@dataclass
class Place:
    """One call's place: first in the queue, and then among those that run."""

    model: ModelEntry
    stage: Role
    _claimant: str
    _calls: _Calls
    running: bool = False

    @property
    def request_has_begun(self) -> bool:
        """Tells whether another call of the same request has run, so that refusing this one would waste that work."""
        return self._claimant in self._calls.begun

    def begin_running(self) -> None:
        self.running = True
        self._calls.begun.add(self._claimant)
        _count_out(self._calls.waiting, self._claimant)
        self.model.begin_running(self.stage)


class StageQueues:
    """Counts the calls that wait and run, and turns a new request away when too many others wait."""

    def __init__(self) -> None:
        self._calls: defaultdict[tuple[str, Role], _Calls] = defaultdict(_Calls)

    @contextlib.contextmanager
    def place(
        self, model: ModelEntry, stage: Role, claimant: str, max_waiting: int | None, caller: str = ""
    ) -> Iterator[Place]:
        """Gives a call a place for as long as the block lasts.

        It is refused if `max_waiting` other requests wait, unless its own request already has a place. So a request
        with more choices or images than the queue is long is answered, and none is refused half way.
        """
        calls = self._calls[model.name, stage]
        if max_waiting is not None and claimant not in calls.open and calls.is_full_for(caller, max_waiting):
            raise overloaded(f'{max_waiting} requests already wait for "{model.name}" in {stage}.')
        place = Place(model, stage, claimant, calls)
        calls.open[claimant] += 1
        calls.callers[claimant] = caller
        calls.waiting[claimant] += 1
        model.enter_queue(stage)
        try:
            yield place
        finally:
            _count_out(calls.open, claimant)
            if claimant not in calls.open:
                calls.begun.discard(claimant)
                del calls.callers[claimant]
            if place.running:
                model.finish_running()
            else:
                _count_out(calls.waiting, claimant)
                model.leave_queue(stage)


def _count_out(calls: Counter[str], claimant: str) -> None:
    calls[claimant] -= 1
    if not calls[claimant]:
        del calls[claimant]
