"""Carries out `residency`'s plans. The operator and `quartet serve` both call it every few seconds."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from quartet_operator.memory import planner
from quartet_operator.memory.planner import Action
from quartet_operator.notice import Notice
from quartet_server.contract.eviction import size_text
from quartet_server.contract.report import MemoryOrder, MemoryResult, WorkerReport
from quartet_server.contract.settings import MemoryPolicy

STALE_SECONDS = 10

Order = Callable[[str, MemoryOrder], Awaitable[MemoryResult | None]]
"""Given a pod. None if it does not answer."""

_WORDS = {
    "release": ("Released", "Released {size} that model {model} could spare on {roles}, since {why}."),
    "evict": ("Evicted", "Evicted model {model} from {roles}, freeing {size}, since {why}."),
    "load": ("Reloading", "Reloading model {model} ({size}) on {roles}, since {why}."),
}


class Steward:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._roomy_since: dict[str, float] = {}

    async def tend(self, readings: Mapping[str, WorkerReport | None], policy: MemoryPolicy) -> list[Notice]:
        """`readings` has every serving worker, and None for one that has not just answered."""
        clock = asyncio.get_running_loop().time
        reports = {pod: report for pod, report in readings.items() if report and not report.draining}
        complete, began = None not in readings.values(), clock()
        notices = []

        async def carry_out(action: Action) -> None:
            nonlocal complete
            order = MemoryOrder(action=action.verb, model=action.model)
            results = dict(
                zip(action.pods, await asyncio.gather(*(self._order(p, order) for p in action.pods)), strict=True)
            )
            complete &= None not in results.values()
            reports.update({pod: result.report for pod, result in results.items() if result})
            if done := [result for result in results.values() if result and result.done]:
                reason, text = _WORDS[action.verb]
                roles = " and ".join(dict.fromkeys(result.report.role for result in done))
                size = size_text(sum(result.size for result in done))
                notices.append(
                    Notice(reason, text.format(model=f'"{action.model}"', roles=roles, size=size, why=action.why))
                )

        await asyncio.gather(*map(carry_out, planner.releases(reports, policy)))
        if not complete or clock() - began > STALE_SECONDS:  # a part that was not seen may be in use
            self._roomy_since = {}
            return notices
        evictions = planner.evictions(reports, policy)
        candidates = [] if evictions or notices else planner.loadable(reports, policy)
        loads, self._roomy_since = planner.lasting(self._roomy_since, candidates, clock(), policy)
        await asyncio.gather(*map(carry_out, [*evictions, *loads]))
        return notices
