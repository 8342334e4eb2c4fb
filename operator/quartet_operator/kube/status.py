"""From what was observed to the resource's status, and to the Events that a change of it deserves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from quartet_operator.health import GatewayView, load_failures, model_statuses
from quartet_operator.kube.names import Object, Owner
from quartet_operator.kube.pods import gpu_limit
from quartet_operator.kube.troubles import (
    Trouble,
    deployment_trouble,
    is_current,
    is_ready,
    is_rolled_out,
    pod_trouble,
    role_of,
)
from quartet_operator.notice import Notice
from quartet_operator.plan import GATEWAY
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import Condition, ModelStatus, RoleStatus, Status
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role, placement

MAX_MESSAGE_LENGTH = 4096
LISTED_MODELS = 4

_ORDER = (*Role, GATEWAY)

_Verdict = tuple[bool, str, str]
"""Whether a condition holds, its reason and its message."""


@dataclass(frozen=True)
class Observation:
    owner: Owner
    generation: int
    spec: Spec | None
    """None if the API server stored one that this operator cannot read."""
    refusal: Trouble | None
    """Why the spec was not applied. The pods are then those of an earlier one."""
    deployments: list[Object]
    pods: list[Object]
    reports: list[WorkerReport | GatewayView]
    """Of the pods that are current."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """By model."""


def next_status(seen: Observation, previous: Status, now: str) -> Status:
    deployments = {name: it for name in _ORDER for it in seen.deployments if role_of(it) == name}
    pods = sorted((it for it in seen.pods if is_current(it) and role_of(it) in deployments), key=_pod_order)
    workers = [role for role in Role if role in deployments]
    roles = [_role_status(name, it, pods, workers, seen.spec) for name, it in deployments.items()]
    names = [model.served_name for model in seen.spec.models] if seen.spec else [it.name for it in previous.models]
    models = model_statuses(
        names,
        [report for report in seen.reports if isinstance(report, WorkerReport)],
        [report for report in seen.reports if isinstance(report, GatewayView)],
    )
    models = [it.model_copy(update={"commit": seen.commits.get(it.name)}) for it in models]
    sleepers = [str(role) for role, it in seen.spec.roles.items() if it.may_sleep] if seen.spec else []
    found = [seen.refusal, *map(deployment_trouble, deployments.values()), *map(pod_trouble, pods)]
    found += [Trouble("ModelFailed", failure) for failure in load_failures(models)]
    troubles = list(dict.fromkeys(filter(None, found)))
    verdicts = {
        "Ready": _ready(roles, sleepers, models, troubles, previous.holds("Ready")),
        "Progressing": _progressing(deployments, models),
        "Degraded": (True, *_summary(troubles)) if troubles else (False, "AsExpected", ""),
    }
    return Status(
        observed_generation=seen.generation,
        url=f"http://{seen.owner.name}.{seen.owner.namespace}.svc/v1",
        ready_pods=f"{sum(role.ready_replicas for role in roles)}/{sum(role.replicas for role in roles)}",
        ready_models=f"{sum(model.state == 'Ready' for model in models)}/{len(models)}",
        resident_models=_listed([model.name for model in models if model.resident]),
        conditions=[_condition(kind, verdict, seen.generation, previous, now) for kind, verdict in verdicts.items()],
        roles=roles,
        models=models,
    )


def notices(previous: Status, status: Status) -> Iterator[Notice]:
    ready, was_ready = status.condition("Ready"), previous.holds("Ready")
    if ready and status.holds("Ready") != was_ready:
        yield Notice("NotReady" if was_ready else "Ready", ready.message, warning=was_ready)
    degraded, before = status.condition("Degraded"), previous.condition("Degraded")
    if degraded and status.holds("Degraded") and not (before and before.message == degraded.message):
        yield Notice(degraded.reason, degraded.message, warning=True)
    if previous.holds("Degraded") and not status.holds("Degraded"):
        yield Notice("Recovered", "Nothing is degraded any more.")


def _listed(names: list[str]) -> str:
    """Short enough for a column, and never empty."""
    more = f" +{len(names) - LISTED_MODELS}" if len(names) > LISTED_MODELS else ""
    return ",".join(names[:LISTED_MODELS]) + more or "none"


def _pod_order(pod: Object) -> tuple[int, str]:
    return _ORDER.index(role_of(pod)), pod["metadata"]["name"]


def _role_status(
    name: str, deployment: Object, pods: list[Object], workers: list[Role], spec: Spec | None
) -> RoleStatus:
    replicas = deployment["spec"]["replicas"]
    return RoleStatus(
        name=str(name),
        stages=[str(stage) for stage, host in placement(workers).items() if host == name],
        replicas=replicas,
        ready_replicas=min(replicas, sum(is_ready(pod) for pod in pods if role_of(pod) == name)),
        gpus_per_pod=whole(gpu_limit(deployment["spec"]["template"], spec)) if spec else 0,
    )


def _ready(
    roles: list[RoleStatus], sleepers: list[str], models: list[ModelStatus], troubles: list[Trouble], was_ready: bool
) -> _Verdict:
    """Decode stands in for a prefill that is lost, but a resource is first ready only once all of its roles are."""
    spare = Role.PREFILL if was_ready and any(role.name == Role.DECODE for role in roles) else None
    waking = [name for name in sleepers if not any(it.message.startswith(f"{name}: ") for it in troubles)]
    absent = [role.name for role in roles if not role.ready_replicas and role.name not in (spare, *waking)]
    serving = [model.name for model in models if model.state == "Ready"]
    if serving and not absent:
        return True, "Serving", f"Serving {', '.join(serving)}."
    if troubles:
        return False, *_summary(troubles)
    if absent:
        return False, "Starting", f"Waiting for a ready pod of {', '.join(absent)}."
    return False, "Loading", "No gateway reports a model as ready."


def _progressing(deployments: dict[str, Object], models: list[ModelStatus]) -> _Verdict:
    if changing := [name for name, deployment in deployments.items() if not is_rolled_out(deployment)]:
        return True, "RollingOut", f"The pods of {', '.join(changing)} are changing."
    if deployments and (loading := [model.name for model in models if model.state == "Pending"]):
        return True, "Loading", f"Waiting for {', '.join(loading)}."
    return False, "Settled", ""


def _summary(troubles: list[Trouble]) -> tuple[str, str]:
    return troubles[0].reason, "\n".join(trouble.message for trouble in troubles)[:MAX_MESSAGE_LENGTH]


def _condition(kind: str, verdict: _Verdict, generation: int, previous: Status, now: str) -> Condition:
    holds, reason, message = verdict
    before = previous.condition(kind)
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        observed_generation=generation,
        last_transition_time=before.last_transition_time if before and previous.holds(kind) == holds else now,
    )
