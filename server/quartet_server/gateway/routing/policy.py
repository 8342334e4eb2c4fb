"""Which pods can serve a model, and which of them should. These are decisions only: `fleet` does the waiting."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from quartet_server.contract.report import ANSWERABLE, WIRE_VERSION, ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.wire.affinity import AffinityIndex, PrefixHashes

# What a load is worth, in requests: only a pod this much less busy is made to load a model that another has.
_ABSENCE = {"reloading": 16, "draining": 32, "evicted": 32}


@dataclass
class WorkerPod:
    address: str
    report: WorkerReport | None = None
    """None while it does not answer."""
    calls: int = 0
    """That this gateway has open there."""
    calls_at_report: int = 0
    last_chosen: int = 0
    doubts: int = 0
    """The failures that it may have caused, and that no report asked for since has cleared."""
    history: AffinityIndex = field(default_factory=AffinityIndex)

    @property
    def doubted(self) -> bool:
        return self.doubts > 0

    @property
    def load(self) -> int:
        """Others' work as last reported, and this gateway's as it is now."""
        return max((self.report.load if self.report else 0) - self.calls_at_report, 0) + self.calls

    def runs(self, stage: Role) -> bool:
        return self.report is not None and stage in self.report.stages

    def state(self, model: str) -> str | None:
        return self.report.models[model].state if self.report and model in self.report.models else None

    def expect(self, model: str) -> None:
        """It is being sent a request, so the next ones should follow that instead of starting a load elsewhere."""
        if self.report and self.state(model) == "evicted":
            self.report.models[model].state = "reloading"

    def offers(self, stage: Role, model: str) -> ModelReport | None:
        if self.report is None or self.doubted or self.report.draining or stage not in self.report.stages:
            return None
        offer = self.report.models.get(model) if self.report.wire == WIRE_VERSION else None
        return None if offer and offer.state == "failed" and offer.on_trial else offer


class Availability(NamedTuple):
    state: Literal["ready", "evicted", "reloading", "asleep", "loading", "failed", "unavailable"]
    error: str | None = None


def able(pods: Collection[WorkerPod], stage: Role, model: str, fingerprint: str) -> list[WorkerPod]:
    return [pod for pod in pods if _ready_with(pod, stage, model) == fingerprint]


def best(pods: Collection[WorkerPod], model: str, marks: PrefixHashes) -> WorkerPod:
    """The least loaded, allowing for what each has in memory and may have cached. Equals take turns."""

    def cost(pod: WorkerPod) -> tuple[tuple[float, int], int]:
        return pod.history.cost(pod.load + _ABSENCE.get(pod.state(model) or "", 0), marks), pod.last_chosen

    return min(pods, key=cost)


def home(pods: Collection[WorkerPod], model: str) -> Role:
    return known_home(pods, model) or Role.DECODE


def known_home(pods: Collection[WorkerPod], model: str) -> Role | None:
    """The stage that gives its card and its answer."""
    known = (it for pod in pods if pod.report and (it := pod.report.models.get(model)) and it.state in ANSWERABLE)
    return next((it.home for it in known), None)


def fingerprints(pods: Collection[WorkerPod], model: str) -> list[str]:
    """The versions of a model whose cards can be had, that of the least loaded pod first. A rollout has two."""
    in_order, stage = sorted(pods, key=lambda pod: (pod.load, pod.last_chosen)), home(pods, model)
    return list(dict.fromkeys(filter(None, (_ready_with(pod, stage, model) for pod in in_order))))


def complete_version(pods: Collection[WorkerPod], model: str, stages: Collection[Role]) -> str | None:
    """A fingerprint for which each of the stages has a pod."""
    for fingerprint in fingerprints(pods, model):
        if all(able(pods, stage, model, fingerprint) for stage in stages):
            return fingerprint
    return None


def availability(pods: Collection[WorkerPod], model: str, stages: Collection[Role]) -> Availability:
    if fingerprint := complete_version(pods, model, stages):
        now = [{pod.state(model) for pod in able(pods, stage, model, fingerprint)} for stage in (*stages, Role.PREFILL)]
        absent = [states for states in now if states and not states & {"ready", "draining"}]
        return Availability(
            "ready" if not absent else "reloading" if "reloading" in set().union(*absent) else "evicted"
        )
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


def is_asleep(pods: Collection[WorkerPod], model: str, stages: Collection[Role], sleepers: Collection[Role]) -> bool:
    """Whether all that it lacks are stages that a request would wake, or has woken."""
    lacking = {stage for stage in stages if not any(_ready_with(pod, stage, model) for pod in pods)}
    return bool(lacking) and lacking <= set(sleepers)


def _ready_with(pod: WorkerPod, stage: Role, model: str) -> str | None:
    offer = pod.offers(stage, model)
    return offer.fingerprint if offer and offer.state in ANSWERABLE else None
