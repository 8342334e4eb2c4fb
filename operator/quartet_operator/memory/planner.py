"""Decides from the workers' reports what each pod should release, evict and load. `controller` acts on the decisions.

Every pod has a memory budget and two watermarks. A pod above the high watermark is under pressure, and is brought down
to the low one in two steps, the cheaper first:

1. `plan_releases`: idle models give up the memory that they can spare, and keep their weights.
2. `plan_evictions`: if the pod is still above the high watermark, whole models are unloaded.

When there is room again, `reload_candidates` and `choose_reload` bring evicted models back before a request has to wait
for them. A reload must fit under the low watermark, and the room must have lasted for `minResidency`. That, and the gap
between the watermarks, keeps a model from being evicted and reloaded over and over.

KV pools fill a GPU, and shrink when their pod needs the room. So they do not count toward the watermarks.

The parts of a model are spread over the roles, and a request needs all of them. So a model is judged as one thing: it
is busy, or was lately used, if any role's part is or was.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from quartet_server.contract.eviction import CEILING, enough_of, eviction_order, release_order, size_text
from quartet_server.contract.report import ModelReport, WorkerReport
from quartet_server.contract.settings import MemoryPolicy

Reports = Mapping[str, WorkerReport]
"""The reports that the workers have just given, by pod."""


@dataclass(frozen=True)
class MemoryAction:
    """One thing to do to one model, on one or more pods."""

    verb: Literal["release", "evict", "load"]
    model: str
    pods: tuple[str, ...]
    why: str
    """The cause, as a clause that follows "since" in an Event's message."""


def plan_releases(reports: Reports, policy: MemoryPolicy) -> list[MemoryAction]:
    """Has the idle models of each pod under pressure release memory, until the pod would be at the low watermark."""
    actions = []
    for pod, report in _under_pressure(reports, policy):
        excess = _bytes_over_low_watermark(report, policy)
        for name in release_order(report.models):
            if excess <= 0:
                break
            actions.append(MemoryAction("release", name, (pod,), _describe_pressure(report)))
            excess -= _relief_by_release(report.models[name])
    return actions


def plan_evictions(reports: Reports, policy: MemoryPolicy) -> list[MemoryAction]:
    """Evicts the models that have been idle too long, and then as many more as the pods under pressure need.

    The reports must be from after the releases, so that a pod which those have relieved loses no model.
    """
    actions = _evict_idle_models(reports, policy)
    # An eviction that is planned for one pod can take the model from others too, and counts towards their relief.
    evicted = {(pod, action.model) for action in actions for pod in action.pods}
    for pod, report in _under_pressure(reports, policy):
        sizes = {name: model.weight_bytes + _relief_by_release(model) for name, model in report.models.items()}
        already_freed = sum(size for name, size in sizes.items() if (pod, name) in evicted)
        excess = _bytes_over_low_watermark(report, policy) - already_freed
        remaining = {name: _across_roles(reports, pod, name) for name in report.models if (pod, name) not in evicted}
        for name in enough_of(eviction_order(remaining, policy.min_residency), sizes, excess):
            others = [other for other in _pods_holding(reports, name) if other != pod and (other, name) not in evicted]
            # Once a role loses its last copy, the model cannot answer without a load, so its other parts go as well.
            role_keeps_a_copy = any(reports[other].role == report.role for other in others)
            pods = (pod,) if role_keeps_a_copy else (pod, *others)
            actions.append(MemoryAction("evict", name, pods, _describe_pressure(report)))
            evicted.update((holder, name) for holder in pods)
    return actions


def reload_candidates(reports: Reports, policy: MemoryPolicy) -> list[MemoryAction]:
    """The evicted models that would now fit in every role that lacks them.

    The highest priority comes first, and then the most recently used. There are none while any request is waiting or
    any model is reloading, since the room that the reports show may be about to be taken.
    """
    all_parts = [model for report in reports.values() for model in report.models.values()]
    if any(part.waiting or part.state == "reloading" for part in all_parts):
        return []
    candidates = []
    rank_of = {}
    for name in _model_names(reports):
        pods = _pods_to_reload_on(reports, name, policy)
        if not pods or _has_failed(reports, name):
            continue
        model = _across_roles(reports, pods[0], name)
        if _idle_too_long(model, policy):  # it would only be evicted again
            continue
        candidates.append(MemoryAction("load", name, pods, f"there has been room for {policy.min_residency:g} s"))
        rank_of[name] = (-model.priority, model.idle_seconds)
    return sorted(candidates, key=lambda action: rank_of[action.model])


def choose_reload(
    room_since: Mapping[str, float], candidates: list[MemoryAction], now: float, policy: MemoryPolicy
) -> tuple[MemoryAction | None, dict[str, float]]:
    """Picks the first candidate, once there has been room for it for `min_residency` without a break.

    `room_since` says since when each model has been a candidate, and is returned brought up to date for the next call.
    At most one model is picked, because each candidate was fitted into the same free room.
    """
    room_since = {action.model: room_since.get(action.model, now) for action in candidates}
    if not candidates:
        return None, room_since
    first = candidates[0]
    if now - room_since[first.model] < policy.min_residency:
        return None, room_since
    del room_since[first.model]
    return first, room_since


def _evict_idle_models(reports: Reports, policy: MemoryPolicy) -> list[MemoryAction]:
    """Evicts each model from the pods on which it has been unused for `idleUnloadAfter`."""
    actions = []
    for name in _model_names(reports):
        copies = {pod: _across_roles(reports, pod, name) for pod in _pods_holding(reports, name)}
        # Given one model's copies by pod, `eviction_order` leaves out those that are pinned, in use or newly loaded.
        evictable = eviction_order(copies, policy.min_residency)
        pods = tuple(pod for pod in evictable if _idle_too_long(copies[pod], policy))
        if pods:
            actions.append(MemoryAction("evict", name, pods, f"it was unused for {policy.idle_unload_after:g} s"))
    return actions


def _pods_to_reload_on(reports: Reports, name: str, policy: MemoryPolicy) -> tuple[str, ...]:
    """One pod for each role that has no copy of its part of the model. It is empty if any of them has no room."""
    with_a_part = {
        pod: report for pod, report in reports.items() if name in report.models and report.models[name].parts
    }
    needed_roles = {report.role for report in with_a_part.values()}
    resident_roles = {reports[pod].role for pod in _pods_holding(reports, name)}
    pods = []
    for role in sorted(needed_roles - resident_roles):
        reports_of_role = {pod: report for pod, report in with_a_part.items() if report.role == role}
        roomiest = _pod_with_most_room(reports_of_role, name, policy)
        if roomiest is None:
            return ()
        pods.append(roomiest)
    return tuple(pods)


def _pod_with_most_room(reports: Reports, name: str, policy: MemoryPolicy) -> str | None:
    """The pod that would stay furthest under the low watermark with the model loaded. None if all would pass it."""
    spare_bytes = {}
    for pod, report in reports.items():
        model = report.models[name]
        # Reserved bytes are not in use yet, but the resident models may come to use them.
        under_ceiling = CEILING * report.device.budget_bytes - report.device.used_bytes  # no pool shrinks for this
        room = min(-_bytes_over_low_watermark(report, policy), under_ceiling)
        spare = room - report.device.reserved_bytes - model.load_bytes
        if model.state == "evicted" and spare >= 0:
            spare_bytes[pod] = spare
    return max(spare_bytes, key=lambda pod: spare_bytes[pod], default=None)


def _across_roles(reports: Reports, pod: str, name: str) -> ModelReport:
    """This pod's report on a model, combined with what the pods of the other roles say of the model's use.

    The other pods of the same role are left out, so that an unused replica can go while a busy one stays.
    """
    role = reports[pod].role
    here = reports[pod].models[name]
    elsewhere = [report.models[name] for report in reports.values() if report.role != role and name in report.models]
    # A pod that runs no stage of the model knows nothing of its use.
    parts = [part for part in (here, *elsewhere) if part.parts] or [here]
    return here.model_copy(
        update={
            "busy": any(part.busy for part in parts),
            "releasing": any(part.releasing for part in parts),
            "waiting": sum(part.waiting for part in parts),
            "idle_seconds": min(part.idle_seconds for part in parts),
            "resident_seconds": min((part.resident_seconds for part in parts if part.resident), default=0),
        }
    )


def _model_names(reports: Reports) -> list[str]:
    return list(dict.fromkeys(name for report in reports.values() for name in report.models))


def _pods_holding(reports: Reports, name: str) -> list[str]:
    return [pod for pod, report in reports.items() if name in report.models and report.models[name].resident]


def _has_failed(reports: Reports, name: str) -> bool:
    return any(name in report.models and report.models[name].state == "failed" for report in reports.values())


def _idle_too_long(model: ModelReport, policy: MemoryPolicy) -> bool:
    return policy.idle_unload_after is not None and model.idle_seconds >= policy.idle_unload_after


def _under_pressure(reports: Reports, policy: MemoryPolicy) -> Iterator[tuple[str, WorkerReport]]:
    """The pods that are above the high watermark, each with its report."""
    return ((pod, report) for pod, report in reports.items() if report.pressure > policy.high_watermark)


def _relief_by_release(model: ModelReport) -> int:
    return model.releasable_bytes - model.pool_bytes


def _bytes_over_low_watermark(report: WorkerReport, policy: MemoryPolicy) -> float:
    return report.pressure_bytes - policy.low_watermark * report.device.budget_bytes


def _describe_pressure(report: WorkerReport) -> str:
    return f"{report.role} was using {report.pressure:.0%} of {size_text(report.device.budget_bytes)}"
