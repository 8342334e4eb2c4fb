"""Which pods can serve a model, and which of them should. These are decisions only: `discovery` does the waiting."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from quartet_server.contract.report import ANSWERABLE, WIRE_VERSION, AdapterReport, ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.wire.affinity import AffinityIndex, PrefixHashes

# What loading a model costs, counted in requests: only a pod this much less busy is made to load what another has.
_LOAD_PENALTY = {"reloading": 16, "draining": 32, "evicted": 32}
_ADAPTER_PENALTY = 4


@dataclass
class WorkerPod:
    """What the gateway knows of one worker pod."""

    address: str
    report: WorkerReport | None = None
    """The pod's latest report, or None while it does not answer."""
    calls: int = 0
    """The calls that this gateway has open on the pod."""
    calls_at_report: int = 0
    """How many of this gateway's calls the report's load already includes."""
    last_chosen: int = 0
    """The number of the last call that went to the pod, by which equally loaded pods take turns."""
    suspicions: int = 0
    """The failures that the pod may have caused, and that no report asked for since has cleared."""
    affinity: AffinityIndex = field(default_factory=AffinityIndex)
    """The prompts and files that the pod was sent lately, and so may have cached."""

    @property
    def suspect(self) -> bool:
        return self.suspicions > 0

    @property
    def load(self) -> int:
        """Other gateways' work as last reported, plus this gateway's as it is now."""
        reported = self.report.load if self.report else 0
        return max(reported - self.calls_at_report, 0) + self.calls

    def runs(self, stage: Role) -> bool:
        return self.report is not None and stage in self.report.stages

    def knows(self, features: Collection[str]) -> bool:
        """Says whether the pod's release has all of these features."""
        return self.report is not None and all(feature in self.report.features for feature in features)

    def state(self, model: str) -> str | None:
        """Returns the model's state on this pod, or None if the pod reports no such model."""
        if self.report is None or model not in self.report.models:
            return None
        return self.report.models[model].state

    def adapter(self, model: str, name: str) -> AdapterReport | None:
        model_report = self.report.models.get(model) if self.report else None
        return model_report.adapters.get(name) if model_report else None

    def has_adapter(self, model: str, fingerprint: str, *, in_memory: bool = False) -> bool:
        model_report = self.report.models.get(model) if self.report else None
        reports = model_report.adapters.values() if model_report else ()
        return any(each.fingerprint == fingerprint and (each.resident or not in_memory) for each in reports)

    def expect(self, model: str) -> None:
        """Notes that a request will reload the model here, so that the next ones start no second load elsewhere."""
        if self.report and self.state(model) == "evicted":
            self.report.models[model].state = "reloading"

    def offer(self, stage: Role, model: str) -> ModelReport | None:
        """Returns what the pod reports of the model, provided that it may be sent new work for this stage."""
        report = self.report
        if report is None or self.suspect or report.draining:
            return None
        if stage not in report.stages or report.wire != WIRE_VERSION:
            return None
        offer = report.models.get(model)
        if offer and offer.state == "failed" and offer.on_trial:
            return None
        return offer


class Availability(NamedTuple):
    """A model's state across all pods, as `/status` shows it."""

    state: Literal["ready", "evicted", "reloading", "asleep", "loading", "failed", "unavailable"]
    error: str | None = None


def eligible(pods: Collection[WorkerPod], stage: Role, model: str, fingerprint: str) -> list[WorkerPod]:
    """Returns the pods that can run this stage for this version of the model."""
    return [pod for pod in pods if _served_fingerprint(pod, stage, model) == fingerprint]


def best(pods: Collection[WorkerPod], model: str, hashes: PrefixHashes, adapter: str = "") -> WorkerPod:
    """Returns the least loaded pod, allowing for what each has in memory and may have cached. Equals take turns."""

    def cost(pod: WorkerPod) -> tuple[tuple[float, int], int]:
        load = pod.load + _LOAD_PENALTY.get(pod.state(model) or "", 0)
        if adapter and not pod.has_adapter(model, adapter, in_memory=True):
            load += _ADAPTER_PENALTY
        return pod.affinity.cost(load, hashes), pod.last_chosen

    return min(pods, key=cost)


def home(pods: Collection[WorkerPod], model: str) -> Role:
    """Returns the model's home stage, which is taken to be decode until a pod says otherwise."""
    return known_home(pods, model) or Role.DECODE


def known_home(pods: Collection[WorkerPod], model: str) -> Role | None:
    """Returns the stage that gives the model's card and its answers, once a pod has loaded the model and knows."""
    for pod in pods:
        model_report = pod.report.models.get(model) if pod.report else None
        if model_report and model_report.state in ANSWERABLE:
            return model_report.home
    return None


def fingerprints(pods: Collection[WorkerPod], model: str) -> list[str]:
    """Returns the versions of a model whose cards can be had, the least loaded pod's first. A rollout has two."""
    stage = home(pods, model)
    by_load = sorted(pods, key=lambda pod: (pod.load, pod.last_chosen))
    served = (_served_fingerprint(pod, stage, model) for pod in by_load)
    return list(dict.fromkeys(filter(None, served)))


def complete_version(pods: Collection[WorkerPod], model: str, stages: Collection[Role]) -> str | None:
    """Returns a fingerprint for which each of the stages has a pod."""
    for fingerprint in fingerprints(pods, model):
        if all(eligible(pods, stage, model, fingerprint) for stage in stages):
            return fingerprint
    return None


def availability(pods: Collection[WorkerPod], model: str, stages: Collection[Role]) -> Availability:
    """Says whether the pods can answer a request that needs these stages, and if not, why."""
    fingerprint = complete_version(pods, model, stages)
    if fingerprint:
        return _residency(pods, model, stages, fingerprint)
    offers = {stage: list(filter(None, (pod.offer(stage, model) for pod in pods))) for stage in stages}
    states = {stage: {offer.state for offer in offers[stage]} for stage in stages}
    for stage in stages:
        if states[stage] == {"failed"}:
            return Availability("failed", offers[stage][0].error or f"The {stage} pod gave no cause.")
    for stage in stages:
        if not states[stage]:
            return Availability("unavailable", f"No pod runs the {stage} stage.")
    if any("loading" in states[stage] for stage in stages):
        return Availability("loading")
    return Availability("unavailable", "Its pods have loaded different weights or settings.")


def adapter_offer(pods: Collection[WorkerPod], model: str, fingerprint: str, name: str) -> AdapterReport:
    """Returns what the least loaded pod that has the adapter ready says of it. It has failed only if all say so."""
    by_load = sorted(eligible(pods, home(pods, model), model, fingerprint), key=lambda pod: (pod.load, pod.last_chosen))
    loading = AdapterReport(state="loading")
    offers = (pod.adapter(model, name) or loading for pod in by_load)
    return min(offers, key=lambda offer: ("ready", "loading", "failed").index(offer.state), default=loading)


def is_asleep(pods: Collection[WorkerPod], model: str, stages: Collection[Role], sleepers: Collection[Role]) -> bool:
    """Says whether all that the model lacks are stages that a request would wake, or has woken."""
    lacking = {stage for stage in stages if not any(_served_fingerprint(pod, stage, model) for pod in pods)}
    return bool(lacking) and lacking <= set(sleepers)


def _residency(pods: Collection[WorkerPod], model: str, stages: Collection[Role], fingerprint: str) -> Availability:
    """Says whether a version that has pods for every stage is in their memory, or must be loaded again first."""
    absent: set[str | None] = set()
    for stage in (*stages, Role.PREFILL):
        states = {_state_for_clients(pod.offer(stage, model)) for pod in eligible(pods, stage, model, fingerprint)}
        if "ready" not in states:
            absent |= states
    if not absent:
        return Availability("ready")
    return Availability("reloading" if "reloading" in absent else "evicted")


def _state_for_clients(offer: ModelReport | None) -> str | None:
    """A model whose new requests wait for its next turn is not ready, even while its weights are in memory."""
    if offer is None:
        return None
    return "reloading" if offer.state == "draining" or offer.awaits_room else offer.state


def _served_fingerprint(pod: WorkerPod, stage: Role, model: str) -> str | None:
    offer = pod.offer(stage, model)
    return offer.fingerprint if offer and offer.state in ANSWERABLE else None
