"""Carries out the memory planner's decisions. The operator and `quartet serve` both run a round every few seconds."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from quartet_operator.memory import planner
from quartet_operator.memory.planner import MemoryAction
from quartet_operator.notice import Notice
from quartet_server.contract.eviction import size_text
from quartet_server.contract.report import MemoryOrder, MemoryResult, WorkerReport
from quartet_server.contract.settings import MemoryPolicy

STALE_SECONDS = 10
"""If a round's releases take longer than this, its reports are too old to evict by."""

SendOrder = Callable[[str, MemoryOrder], Awaitable[MemoryResult | None]]
"""Sends an order to the given pod. Returns the result, or None if the pod does not answer."""

_REASON_AND_MESSAGE = {
    "release": ("Released", 'Released {size} that model "{model}" could spare on {roles}, since {why}.'),
    "evict": ("Evicted", 'Evicted model "{model}" from {roles}, freeing {size}, since {why}.'),
    "load": ("Reloading", 'Reloading model "{model}" ({size}) on {roles}, since {why}.'),
}


@dataclass
class _Round:
    """What is known, and what has been done, in one round of the controller."""

    reports: dict[str, WorkerReport]
    """The latest report of each pod. The result of every order brings a newer one."""
    all_answered: bool
    notices: list[Notice] = field(default_factory=list)


class MemoryController:
    """Keeps one deployment's workers between their memory watermarks, by ordering releases, evictions and loads."""

    def __init__(self, send_order: SendOrder) -> None:
        self._send_order = send_order
        self._room_since: dict[str, float] = {}
        """The time since which there has been room to reload each evicted model."""

    async def run_round(self, readings: Mapping[str, WorkerReport | None], policy: MemoryPolicy) -> list[Notice]:
        """Orders what these reports call for, and returns a notice of each action that the pods carried out.

        `readings` has every serving worker, with None for one that has not just answered.
        """
        clock = asyncio.get_running_loop().time
        started = clock()
        this_round = _Round(
            reports={pod: report for pod, report in readings.items() if report and not report.draining},
            all_answered=None not in readings.values(),
        )
        await self._carry_out_all(planner.plan_releases(this_round.reports, policy), this_round)

        # A release concerns one pod, but evictions and reloads need the whole picture: an unseen part may be in use.
        if not this_round.all_answered or clock() - started > STALE_SECONDS:
            self._room_since = {}
            return this_round.notices

        actions = planner.plan_evictions(this_round.reports, policy)
        had_to_free_memory = bool(actions or this_round.notices)
        candidates = [] if had_to_free_memory else planner.reload_candidates(this_round.reports, policy)
        reload, self._room_since = planner.choose_reload(self._room_since, candidates, clock(), policy)
        if reload:
            actions.append(reload)
        await self._carry_out_all(actions, this_round)
        return this_round.notices

    async def _carry_out_all(self, actions: Iterable[MemoryAction], this_round: _Round) -> None:
        await asyncio.gather(*(self._carry_out(action, this_round) for action in actions))

    async def _carry_out(self, action: MemoryAction, this_round: _Round) -> None:
        order = MemoryOrder(action=action.verb, model=action.model)
        results = await asyncio.gather(*(self._send_order(pod, order) for pod in action.pods))
        for pod, result in zip(action.pods, results, strict=True):
            if result:
                this_round.reports[pod] = result.report
            else:
                this_round.all_answered = False
        # A pod may decline an order, for example because the model has become busy since its report.
        carried_out = [result for result in results if result and result.done]
        if carried_out:
            this_round.notices.append(_notice(action, carried_out))


def _notice(action: MemoryAction, results: list[MemoryResult]) -> Notice:
    reason, message = _REASON_AND_MESSAGE[action.verb]
    roles = " and ".join(dict.fromkeys(result.report.role for result in results))
    size = size_text(sum(result.size for result in results))
    return Notice(reason, message.format(model=action.model, roles=roles, size=size, why=action.why))
