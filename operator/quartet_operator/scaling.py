"""How many pods a role should have. Decisions only: the reconciler applies them."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from quartet_operator.spec.duration import seconds
from quartet_operator.spec.resource import Autoscaling
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role

KV_TARGET = 0.8


def demand(report: WorkerReport, target: int) -> float:
    """The pods that this one's work would fill."""
    if Role.DECODE not in report.stages:
        return report.load / target
    models = report.models.values()
    running, waiting = sum(it.running for it in models), sum(it.waiting for it in models)
    # Running streams are no queue, however many they are. Once some wait, the running ones show what a pod can take.
    queued = (running + waiting) / max(running, target) if waiting else 0
    return max([queued, *(it.kv_use / KV_TARGET for it in models)])


def is_in_use(report: WorkerReport, delay: float) -> bool:
    """It also sees the requests that came and went between two readings."""
    return any(it.state == "loading" or (it.parts and it.idle_seconds < delay) for it in report.models.values())


@dataclass
class Scaler:
    """Of one role. It goes up when two readings in a row ask for that, and down to the most that the delay has seen."""

    replicas: int
    _asked: deque[tuple[float, int]] = field(default_factory=deque)

    def within(self, policy: Autoscaling) -> int:
        self.replicas = max(policy.min_replicas, min(self.replicas, policy.max_replicas or self.replicas))
        return self.replicas

    def update(self, policy: Autoscaling, readings: Collection[WorkerReport | None], wanted: bool, now: float) -> int:
        """`readings` has None for a ready pod that did not answer. `wanted`: a gateway has a request for the role."""
        reports, delay = [it for it in readings if it], seconds(policy.scale_down_delay)
        asked = math.ceil(round(sum(demand(it, policy.target_queue) for it in reports), 6))
        asked = max(asked, wanted, self.replicas if len(reports) < len(readings) else 0)
        if not self._asked:  # after the operator's start, the past is taken to have needed what there is
            self._asked.append((now, self.replicas))
        rising = max(min(asked, self._asked[-1][1]), wanted)
        self._asked.append((now, asked))
        while now - self._asked[0][0] > delay:
            self._asked.popleft()
        staying = max(*(count for _, count in self._asked), any(is_in_use(it, delay) for it in reports))
        self.replicas = int(max(rising, min(self.replicas, staying)))
        return self.within(policy)
