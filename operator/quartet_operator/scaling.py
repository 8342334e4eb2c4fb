"""Autoscaling: decides how many pods a role, or the gateway, should have. The reconciler applies the count."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from quartet_operator.spec.duration import seconds
from quartet_operator.spec.gateway import GatewayAutoscalingSpec
from quartet_operator.spec.pod_groups import AutoscalingSpec, ScalingBounds
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role

TARGET_KV_USE = 0.8
"""Decode is scaled to keep each model's KV cache no fuller than this."""


def demand(report: WorkerReport, target: int) -> float:
    """The number of pods that this pod's work would fill, if each should have `target` requests in hand."""
    if Role.DECODE not in report.stages:
        return report.load / target
    models = report.models.values()
    running = sum(model.running for model in models)
    waiting = sum(model.waiting for model in models)
    # Running streams are no queue, however many they are. Once some wait, the running ones show what a pod can take.
    queue_demand = (running + waiting) / max(running, target) if waiting else 0
    kv_demand = max((model.kv_use / TARGET_KV_USE for model in models), default=0)
    return max(queue_demand, kv_demand)


def is_in_use(report: WorkerReport, delay: float) -> bool:
    """Whether the pod is loading a model, or has served a request in the last `delay` seconds.

    Unlike `demand`, this also sees the requests that came and went between two reports.
    """
    models = report.models.values()
    return any(model.state == "loading" or (model.parts and model.idle_seconds < delay) for model in models)


def is_fetching(report: WorkerReport) -> bool:
    """Whether the pod is downloading a model. That can outlast the request that woke it, and must not be cut short."""
    return any(model.downloaded is not None or model.downloaded_bytes is not None for model in report.models.values())


class _Recommendation(NamedTuple):
    """The number of pods that the load called for at one time."""

    time: float
    replicas: int


@dataclass
class Scaler:
    """The autoscaler of one role, or of the gateway.

    It scales up when two rounds of reports in a row call for more pods, so that one burst starts none. It scales down
    only as far as the highest recommendation of the last `scaleDownDelay`, like an HPA's stabilization window.
    """

    replicas: int
    _window: deque[_Recommendation] = field(default_factory=deque)

    def clamp(self, policy: ScalingBounds) -> int:
        """Brings the count within the policy's bounds, and returns it."""
        if policy.max_replicas is not None:
            self.replicas = min(self.replicas, policy.max_replicas)
        self.replicas = max(self.replicas, policy.min_replicas)
        return self.replicas

    def update(
        self, policy: AutoscalingSpec, readings: Collection[WorkerReport | None], wanted: bool, now: float
    ) -> int:
        """Takes in one round of reports, and returns the new count.

        `readings` has the report of each ready pod, or None for one that did not answer. `wanted` says that a gateway
        has a request for the role, which starts its first pod at once.
        """
        reports = [report for report in readings if report]
        delay = seconds(policy.scale_down_delay)
        demands = [demand(report, policy.target_queue) if report else None for report in readings]
        in_use = any(is_in_use(report, delay) for report in reports)
        return self._follow(policy, demands, now, floor=int(wanted), in_use=in_use)

    def update_gateway(self, policy: GatewayAutoscalingSpec, open_requests: Collection[int | None], now: float) -> int:
        """Takes in the open requests of each ready gateway, or None for one that did not say. Returns the new count."""
        demands = [None if count is None else count / policy.target_requests for count in open_requests]
        return self._follow(policy, demands, now, floor=0, in_use=False)

    def _follow(
        self, policy: ScalingBounds, demands: Collection[float | None], now: float, floor: int, in_use: bool
    ) -> int:
        """Moves the count toward the sum of the pods' demands. While a pod is `in_use`, the last one is kept."""
        delay = seconds(policy.scale_down_delay)
        total_demand = sum(filter(None, demands))
        recommended = max(math.ceil(round(total_demand, 6)), floor)  # rounded, or a float's error could add a pod
        if None in demands:  # a pod that did not answer may be busy
            recommended = max(recommended, self.replicas)

        if not self._window:  # after the operator's start, the past is taken to have needed the pods that there are
            self._window.append(_Recommendation(now, self.replicas))
        recommended_twice = min(recommended, self._window[-1].replicas)
        self._window.append(_Recommendation(now, recommended))
        while now - self._window[0].time > delay:
            self._window.popleft()

        needed_lately = max(recommendation.replicas for recommendation in self._window)
        if in_use:
            needed_lately = max(needed_lately, 1)
        kept = min(self.replicas, needed_lately)
        self.replicas = max(kept, recommended_twice, floor)
        return self.clamp(policy)
