"""The jobs that wait for a runner, kept by claimant, and started in the order that `fairness` decides."""

from bisect import insort
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from quartet_server.engine.caller_shares import next_caller
from quartet_server.engine.fairness import Applicant, next_turn
from quartet_server.wire.claim import UNNAMED, Caller

JobT = TypeVar("JobT")


def claimant_of(job_id: int, claimant: str) -> str:
    """Returns the claimant that a job counts under. A job that names none is a claimant by itself."""
    return claimant or f"job {job_id}"


@dataclass(eq=False)
class _Entry(Generic[JobT]):
    id: int
    job: JobT
    claimant: str
    size: int
    resumed: bool
    caller: Caller
    passed_by: int = 0


class FairQueue(Generic[JobT]):
    """Claimants take turns. Each one's own jobs start in the order of their arrival, the resumed ones first."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Entry[JobT]] = {}
        self._by_claimant: dict[str, list[_Entry[JobT]]] = {}
        """The claimant that has waited longest for its next start is first."""

    def __len__(self) -> int:
        return len(self._by_id)

    def add(
        self, job_id: int, job: JobT, claimant: str, size: int, resumed: bool = False, caller: Caller = UNNAMED
    ) -> None:
        entry = _Entry(job_id, job, claimant, size, resumed, caller)
        self._by_id[job_id] = entry
        insort(self._by_claimant.setdefault(claimant, []), entry, key=lambda queued: not queued.resumed)

    def remove(self, job_id: int) -> JobT | None:
        """Forgets a job, and returns it, if it waits."""
        entry = self._by_id.pop(job_id, None)
        if entry is None:
            return None
        self._by_claimant[entry.claimant].remove(entry)
        if not self._by_claimant[entry.claimant]:
            del self._by_claimant[entry.claimant]
        return entry.job

    def take(
        self,
        places: Mapping[str, int],
        loads: Callable[[], Mapping[Caller, float]],
        can_start: Callable[[JobT], bool] = lambda _: True,
    ) -> JobT | None:
        """Removes and returns the next job, if it can start.

        `places` says how many each claimant has already, and `loads` how much each caller holds.
        """
        entries = [queued[0] for queued in self._by_claimant.values()]
        if not entries:
            return None
        callers = dict.fromkeys(entry.caller for entry in entries)
        if len(callers) > 1:
            caller = next_caller(callers, loads())
            entries = [entry for entry in entries if entry.caller == caller]
        turn = next_turn(
            [Applicant(places.get(entry.claimant, 0), entry.resumed, entry.size, entry.passed_by) for entry in entries]
        )
        due = entries[turn.due]
        if turn.passing is not None and can_start(entries[turn.passing].job):
            due.passed_by += entries[turn.passing].size
            return self._start(entries[turn.passing])
        return self._start(due) if can_start(due.job) else None

    def _start(self, entry: _Entry[JobT]) -> JobT:
        self._by_claimant[entry.claimant] = self._by_claimant.pop(entry.claimant)  # its next job is last in turn
        self.remove(entry.id)
        return entry.job
