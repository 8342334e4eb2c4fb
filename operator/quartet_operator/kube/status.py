"""Works out a resource's status from what the reconciler observed, and the Events that a change of status calls for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quartet_operator.health import GatewayView, adapter_failures, alias_statuses, load_failures, model_statuses
from quartet_operator.kube.diagnosis import EventsByPod, PodFailure, deployment_failure, pod_failure, recent_eviction
from quartet_operator.kube.names import KubeObject, Owner, role_of
from quartet_operator.kube.pods import gpu_limit
from quartet_operator.kube.workloads import has_ended, is_active, is_ready, is_rolled_out
from quartet_operator.notice import Notice
from quartet_operator.plan import GATEWAY
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import AliasStatus, Condition, ModelStatus, RoleStatus, Status
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role, placement

MAX_MESSAGE_LENGTH = 4096
MAX_MODELS_IN_COLUMN = 4
SUSPENDED = "Suspended"

_ROLE_ORDER = (*Role, GATEWAY)


@dataclass(frozen=True)
class Observation:
    """Everything that one pass of the reconciler has seen of a resource."""

    owner: Owner
    generation: int
    spec: Spec | None
    """None if the API server stored a spec that this operator cannot read, and no earlier one runs in its place."""
    spec_failure: PodFailure | None
    """The reason that the resource's spec does not run. The pods are then those of an earlier spec."""
    deployments: list[KubeObject]
    pods: list[KubeObject]
    reports: list[WorkerReport | GatewayView]
    """The last known report of each active pod."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """The commit that each downloaded model or adapter is pinned to, by its name."""
    key_faults: Mapping[str, str] = field(default_factory=dict)
    """Why each `keySecret` that gives no key does not."""
    events: EventsByPod = field(default_factory=dict)
    time: float = 0
    """When the pass was made, in seconds since the epoch."""

    @property
    def is_suspended(self) -> bool:
        return self.spec is not None and self.spec.suspend


class _Verdict(NamedTuple):
    """A condition without its type and its times."""

    holds: bool
    reason: str
    message: str = ""


def next_status(observation: Observation, previous: Status, now: str) -> Status:
    """The status for this observation. It equals `previous` unless something has changed, whatever `now` is."""
    by_role = {role_of(deployment): deployment for deployment in observation.deployments}
    deployments = {role: by_role[role] for role in _ROLE_ORDER if role in by_role}
    pods = [pod for pod in observation.pods if is_active(pod) and role_of(pod) in deployments]
    pods.sort(key=_pod_order)

    roles = _role_statuses(deployments, pods, observation.spec)
    models = _model_statuses(observation, previous)
    aliases = _alias_statuses(observation)
    if observation.is_suspended:
        # What the stopping pods do is no failure any more.
        failures = [observation.spec_failure] if observation.spec_failure else []
        ready = _Verdict(False, SUSPENDED, "spec.suspend is true, so no request is answered.")
        progressing = _suspending(observation)
    else:
        failures = _failures(observation, deployments.values(), pods, models)
        ready = _ready(roles, models, failures, observation.spec, was_ready=previous.holds("Ready"))
        progressing = _progressing(deployments, models)
        failures += [
            PodFailure("AliasFailed", f'Alias "{each.name}": {each.message}') for each in aliases if each.message
        ]
    verdicts = {
        "Ready": ready,
        "Progressing": progressing,
        "Degraded": _citing(failures, holds=True) if failures else _Verdict(False, "AsExpected"),
    }
    generation = observation.generation
    return Status(
        observed_generation=generation,
        url=f"http://{observation.owner.name}.{observation.owner.namespace}.svc/v1",
        ready_pods=f"{sum(role.ready_replicas for role in roles)}/{sum(role.replicas for role in roles)}",
        ready_models=f"{sum(model.state == 'Ready' for model in models)}/{len(models)}",
        resident_models=_column_text([model.name for model in models if model.resident]),
        conditions=[_condition(kind, verdict, generation, previous, now) for kind, verdict in verdicts.items()],
        roles=roles,
        models=models,
        aliases=aliases or None,
    )


def status_notices(previous: Status, status: Status) -> Iterator[Notice]:
    """The notices for a change of status: of suspension, of readiness, of each new failure, and of recovery."""
    ready = status.condition("Ready")
    was_ready = previous.holds("Ready")
    if _says_suspended(previous) and not _says_suspended(status):
        yield Notice("Resumed", "The pods are being started again.")
    if _says_suspended(status) and not _says_suspended(previous):
        yield Notice(SUSPENDED, "Every pod is being stopped.")
    elif ready and status.holds("Ready") != was_ready:
        yield Notice("NotReady" if was_ready else "Ready", ready.message, warning=was_ready)

    degraded = status.condition("Degraded")
    degraded_before = previous.condition("Degraded")
    if degraded and status.holds("Degraded"):
        if degraded_before is None or degraded_before.message != degraded.message:
            yield Notice(degraded.reason, degraded.message, warning=True)
    elif previous.holds("Degraded"):
        yield Notice("Recovered", "Nothing is degraded any more.")


def _says_suspended(status: Status) -> bool:
    ready = status.condition("Ready")
    return ready is not None and ready.reason == SUSPENDED


def _pod_order(pod: KubeObject) -> tuple[int, str]:
    return _ROLE_ORDER.index(role_of(pod)), pod["metadata"]["name"]


def _role_statuses(
    deployments: Mapping[str, KubeObject], pods: list[KubeObject], spec: Spec | None
) -> list[RoleStatus]:
    host_of_stage = placement([role for role in Role if role in deployments])
    statuses = []
    for role, deployment in deployments.items():
        replicas = deployment["spec"]["replicas"]
        ready_pods = sum(is_ready(pod) for pod in pods if role_of(pod) == role)
        statuses.append(
            RoleStatus(
                name=str(role),
                stages=[str(stage) for stage, host in host_of_stage.items() if host == role],
                replicas=replicas,
                ready_replicas=min(replicas, ready_pods),  # a rolling update may surge past the count
                gpus_per_pod=whole(gpu_limit(deployment["spec"]["template"], spec)) if spec else 0,
            )
        )
    return statuses


def _model_statuses(observation: Observation, previous: Status) -> list[ModelStatus]:
    if observation.spec:
        names = [model.served_name for model in observation.spec.models]
    else:
        names = [model.name for model in previous.models]
    reports = [] if observation.is_suspended else observation.reports
    workers = [report for report in reports if isinstance(report, WorkerReport)]
    gateways = [report for report in reports if isinstance(report, GatewayView)]
    commits = observation.commits
    statuses = []
    for model in model_statuses(names, workers, gateways):
        adapters = [each.model_copy(update={"commit": commits.get(each.name)}) for each in model.adapters or ()]
        statuses.append(model.model_copy(update={"commit": commits.get(model.name), "adapters": adapters or None}))
    return statuses


def _alias_statuses(observation: Observation) -> list[AliasStatus]:
    reports = [] if observation.is_suspended else observation.reports
    gateways = [report for report in reports if isinstance(report, GatewayView)]
    return alias_statuses(observation.spec, gateways, observation.key_faults) if observation.spec else []


def _failures(
    observation: Observation, deployments: Collection[KubeObject], pods: list[KubeObject], models: list[ModelStatus]
) -> list[PodFailure]:
    """Everything that is wrong, from the spec down to the models. Replicas that fail alike are listed once."""
    events = observation.events
    now = observation.time
    failures = [observation.spec_failure]
    failures += [deployment_failure(deployment, events, now) for deployment in deployments]
    failures += [recent_eviction(deployment, observation.pods, events, now) for deployment in deployments]
    failures += [pod_failure(pod, events, now) for pod in pods]
    failures += [PodFailure("ModelFailed", message) for message in load_failures(models)]
    failures += [PodFailure("AdapterFailed", message) for message in adapter_failures(models)]
    return list(dict.fromkeys(failure for failure in failures if failure))


def _ready(
    roles: list[RoleStatus], models: list[ModelStatus], failures: list[PodFailure], spec: Spec | None, was_ready: bool
) -> _Verdict:
    """A resource is ready when some model can be served, and every role that is needed has a ready pod."""
    dispensable: set[str] = set()
    # Decode stands in for a prefill that is lost, but a resource is first ready only once all of its roles are.
    if was_ready and any(role.name == Role.DECODE for role in roles):
        dispensable.add(Role.PREFILL)
    # A role that may scale to zero needs no pod, unless a failure shows that it could not get one.
    listed_roles = spec.roles if spec else {}
    for name, workers in listed_roles.items():
        if workers.may_scale_to_zero and not any(failure.message.startswith(f"{name}: ") for failure in failures):
            dispensable.add(name)

    missing = [role.name for role in roles if not role.ready_replicas and role.name not in dispensable]
    serving = [model.name for model in models if model.state == "Ready"]
    if serving and not missing:
        return _Verdict(True, "Serving", f"Serving {', '.join(serving)}.")
    if failures:
        return _citing(failures, holds=False)
    if missing:
        return _Verdict(False, "Starting", f"Waiting for a ready pod of {', '.join(missing)}.")
    return _Verdict(False, "Loading", "No gateway reports a model as ready.")


def _progressing(deployments: Mapping[str, KubeObject], models: list[ModelStatus]) -> _Verdict:
    changing = [role for role, deployment in deployments.items() if not is_rolled_out(deployment)]
    if changing:
        return _Verdict(True, "RollingOut", f"The pods of {', '.join(changing)} are changing.")
    loading = [model.name for model in models if model.state == "Pending"]
    if deployments and loading:
        return _Verdict(True, "Loading", f"Waiting for {', '.join(loading)}.")
    return _Verdict(False, "Settled")


def _suspending(observation: Observation) -> _Verdict:
    if all(map(has_ended, observation.pods)) and all(map(is_rolled_out, observation.deployments)):
        return _Verdict(False, SUSPENDED)
    return _Verdict(True, "Suspending", "The pods are finishing their requests.")


def _citing(failures: list[PodFailure], holds: bool) -> _Verdict:
    """A verdict with the reason of the first failure, and the messages of all."""
    message = "\n".join(failure.message for failure in failures)
    return _Verdict(holds, failures[0].reason, message[:MAX_MESSAGE_LENGTH])


def _condition(kind: str, verdict: _Verdict, generation: int, previous: Status, now: str) -> Condition:
    before = previous.condition(kind)
    transition_time = now
    if before and previous.holds(kind) == verdict.holds:
        transition_time = before.last_transition_time
    return Condition(
        type=kind,
        status="True" if verdict.holds else "False",
        reason=verdict.reason,
        message=verdict.message,
        observed_generation=generation,
        last_transition_time=transition_time,
    )


def _column_text(names: list[str]) -> str:
    """The names as a text that is short enough for a column of `kubectl get`, and never empty."""
    text = ",".join(names[:MAX_MODELS_IN_COLUMN])
    if len(names) > MAX_MODELS_IN_COLUMN:
        text += f" +{len(names) - MAX_MODELS_IN_COLUMN}"
    return text or "none"
