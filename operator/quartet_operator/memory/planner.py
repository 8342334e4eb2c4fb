"""From the workers' reports to what each should release, evict and load. Decisions only: `steward` acts on them.

A model is one thing, however many pods hold its parts: it is busy, or was used, wherever any part is or was.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from quartet_server.contract.eviction import enough_of, eviction_order, release_order, size_text
from quartet_server.contract.report import ModelReport, WorkerReport
from quartet_server.contract.settings import MemoryPolicy

Reports = Mapping[str, WorkerReport]
"""By pod. Each was read just now."""


@dataclass(frozen=True)
class Action:
    verb: Literal["release", "evict", "load"]
    model: str
    pods: tuple[str, ...]
    why: str


def releases(reports: Reports, policy: MemoryPolicy) -> list[Action]:
    actions = []
    for pod, report in _pressed(reports, policy):
        excess = _excess(report, policy)
        for name in release_order(report.models):
            if excess > 0:
                actions.append(Action("release", name, (pod,), _pressure(report)))
                excess -= report.models[name].releasable_bytes
    return actions


def evictions(reports: Reports, policy: MemoryPolicy) -> list[Action]:
    """For reports that were read after the releases, so a pod that those have relieved loses no model."""
    actions = []
    gone: set[tuple[str, str]] = set()

    def evict(name: str, pods: list[str], why: str) -> None:
        if pods := [pod for pod in pods if (pod, name) not in gone]:
            gone.update((pod, name) for pod in pods)
            actions.append(Action("evict", name, tuple(pods), why))

    for name in _names(reports):
        seen = {pod: _whole(reports, pod, name) for pod in _holders(reports, name)}
        if unused := [pod for pod in eviction_order(seen, policy.min_residency) if _unused(seen[pod], policy)]:
            evict(name, unused, f"it was unused for {policy.idle_unload_after:g} s")
    for pod, report in _pressed(reports, policy):
        sizes = {name: it.weight_bytes + it.releasable_bytes for name, it in report.models.items()}
        excess = _excess(report, policy) - sum(size for name, size in sizes.items() if (pod, name) in gone)
        models = {name: _whole(reports, pod, name) for name in report.models if (pod, name) not in gone}
        for name in enough_of(eviction_order(models, policy.min_residency), sizes, excess):
            others = [it for it in _holders(reports, name) if it != pod and (it, name) not in gone]
            last_of_role = not any(reports[other].role == report.role for other in others)
            evict(name, [pod, *others] if last_of_role else [pod], _pressure(report))
    return actions


def loadable(reports: Reports, policy: MemoryPolicy) -> list[Action]:
    """The models that would fit in every role that lacks them, the most deserving first."""
    if any(it.waiting or it.state == "reloading" for report in reports.values() for it in report.models.values()):
        return []
    found = []
    for name in _names(reports):
        parts = {pod: report for pod, report in reports.items() if name in report.models and report.models[name].parts}
        lacking = {it.role for it in parts.values()} - {reports[pod].role for pod in _holders(reports, name)}
        places = [
            _roomiest({p: it for p, it in parts.items() if it.role == role}, name, policy) for role in sorted(lacking)
        ]
        failed = any(name in report.models and report.models[name].state == "failed" for report in reports.values())
        if places and all(places) and not failed and not _unused(whole := _whole(reports, places[0], name), policy):
            action = Action("load", name, tuple(places), f"there has been room for {policy.min_residency:g} s")
            found.append((-whole.priority, whole.idle_seconds, action))
    return [action for *_, action in sorted(found, key=lambda entry: entry[:2])]


def lasting(
    since: Mapping[str, float], candidates: list[Action], now: float, policy: MemoryPolicy
) -> tuple[list[Action], dict[str, float]]:
    """One of those that have had room for `min_residency`, and since when each of the others has."""
    since = {action.model: since.get(action.model, now) for action in candidates}
    due = [action for action in candidates[:1] if now - since[action.model] >= policy.min_residency]
    return due, {name: time for name, time in since.items() if not due or name != due[0].model}


def _names(reports: Reports) -> list[str]:
    return list(dict.fromkeys(name for report in reports.values() for name in report.models))


def _holders(reports: Reports, name: str) -> list[str]:
    return [pod for pod, report in reports.items() if name in report.models and report.models[name].resident]


def _whole(reports: Reports, pod: str, name: str) -> ModelReport:
    """As this pod has it, with what the pods of the other roles know of its use."""
    own = reports[pod].models[name]
    parts = [own, *(it.models[name] for it in reports.values() if it.role != reports[pod].role and name in it.models)]
    parts = [part for part in parts if part.parts] or [own]
    return own.model_copy(
        update={
            "busy": any(part.busy for part in parts),
            "releasing": any(part.releasing for part in parts),
            "waiting": sum(part.waiting for part in parts),
            "idle_seconds": min(part.idle_seconds for part in parts),
            "resident_seconds": min((part.resident_seconds for part in parts if part.resident), default=0),
        }
    )


def _unused(model: ModelReport, policy: MemoryPolicy) -> bool:
    return policy.idle_unload_after is not None and model.idle_seconds >= policy.idle_unload_after


def _pressed(reports: Reports, policy: MemoryPolicy) -> Iterator[tuple[str, WorkerReport]]:
    return ((pod, report) for pod, report in reports.items() if report.device.share > policy.high_watermark)


def _excess(report: WorkerReport, policy: MemoryPolicy) -> float:
    return report.device.used_bytes - policy.low_watermark * report.device.budget_bytes


def _pressure(report: WorkerReport) -> str:
    return f"{report.role} was using {report.device.share:.0%} of {size_text(report.device.budget_bytes)}"


def _roomiest(reports: Reports, name: str, policy: MemoryPolicy) -> str:
    """The pod that would stay furthest under the low watermark, or nothing."""
    spare = {
        pod: -_excess(report, policy) - report.device.reserved_bytes - report.models[name].load_bytes
        for pod, report in reports.items()
        if report.models[name].state == "evicted"
    }
    return max((pod for pod in spare if spare[pod] >= 0), key=spare.__getitem__, default="")
