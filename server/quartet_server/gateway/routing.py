"""Which pods can serve a model, and which of them should. These are decisions only: `fleet` does the waiting."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from quartet_server.contract.report import ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.wire.affinity import History, Marks


@dataclass
class Pod:
    address: str
    report: WorkerReport | None = None
    """None while it does not answer."""
    calls: int = 0
    """That this gateway has open there."""
    calls_at_report: int = 0
    last_chosen: int = 0
    doubts: int = 0
    """The failures that it may have caused, and that no report asked for since has cleared."""
    history: History = field(default_factory=History)

    @property
    def doubted(self) -> bool:
        return self.doubts > 0

    @property
    def load(self) -> int:
        """Others' work as last reported, and this gateway's as it is now."""
        return max((self.report.load if self.report else 0) - self.calls_at_report, 0) + self.calls

    def runs(self, stage: Role) -> bool:
        return self.report is not None and stage in self.report.stages

    def offers(self, stage: Role, model: str) -> ModelReport | None:
        if self.report is None or self.doubted or self.report.draining or stage not in self.report.stages:
            return None
        return self.report.models.get(model)


class Availability(NamedTuple):
    state: Literal["ready", "loading", "failed", "unavailable"]
    error: str | None = None


def able(pods: Collection[Pod], stage: Role, model: str, fingerprint: str) -> list[Pod]:
    return [pod for pod in pods if _ready_with(pod, stage, model) == fingerprint]


def best(pods: Collection[Pod], marks: Marks) -> Pod:
    """The least loaded, once what each may have cached is taken off. Equals take turns."""
    return min(pods, key=lambda pod: (pod.history.cost(pod.load, marks), pod.last_chosen))


def fingerprints(pods: Collection[Pod], model: str) -> list[str]:
    """The versions of a model that can be decoded, that of the least loaded pod first. A rollout has two."""
    in_order = sorted(pods, key=lambda pod: (pod.load, pod.last_chosen))
    return list(dict.fromkeys(filter(None, (_ready_with(pod, Role.DECODE, model) for pod in in_order))))


def complete_version(pods: Collection[Pod], model: str, stages: Collection[Role]) -> str | None:
    """A fingerprint for which each of the stages has a pod."""
    for fingerprint in fingerprints(pods, model):
        if all(able(pods, stage, model, fingerprint) for stage in stages):
            return fingerprint
    return None


def availability(pods: Collection[Pod], model: str, stages: Collection[Role]) -> Availability:
    if complete_version(pods, model, stages):
        return Availability("ready")
    offers = {stage: [offer for pod in pods if (offer := pod.offers(stage, model))] for stage in stages}
    states = {stage: {offer.state for offer in offers[stage]} for stage in stages}
    for stage in stages:
        if states[stage] == {"failed"}:
            return Availability("failed", offers[stage][0].error or f"The {stage} pod gave no cause.")
    for stage in stages:
        if not states[stage]:
            return Availability("unavailable", f"No pod runs the {stage} stage.")
    if any("loading" in found for found in states.values()):
        return Availability("loading")
    return Availability("unavailable", "Its pods have loaded different weights or settings.")


def _ready_with(pod: Pod, stage: Role, model: str) -> str | None:
    offer = pod.offers(stage, model)
    return offer.fingerprint if offer and offer.state == "ready" else None
