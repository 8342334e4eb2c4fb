"""Judges the pods of a version that is on trial: what has failed for good, what is awaited, and what has progressed."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from quartet_operator.health import GatewayView, is_passing_failure, load_failures, model_statuses
from quartet_operator.kube.diagnosis import PodFailure, deployment_failure, eviction, pod_failure
from quartet_operator.kube.names import KubeObject, role_of
from quartet_operator.kube.status import Observation
from quartet_operator.kube.workloads import (
    age_of,
    container_statuses,
    is_ready,
    is_rolled_out,
    is_scheduled,
    template_hash,
)
from quartet_server.contract.report import ANSWERABLE, WorkerReport

MAX_EVICTIONS = 3
"""Each replacement of an evicted pod makes progress of its own, so the deadline alone would never end a loop."""
_CLOCK_SKEW_SECONDS = 5

PodWithReport = tuple[KubeObject, WorkerReport | GatewayView | None]
"""An active pod, and the last report that it gave, if any."""
Progress = Mapping[Hashable, float]
"""Figures that rise as pods get further, each under a key that names the pod and the step."""


@dataclass(frozen=True)
class Trial:
    """The part of a resource that the current version has changed, and that has yet to run with the change."""

    observation: Observation
    deployments: Sequence[KubeObject]
    """The Deployments whose pods have a new template, or are given other models or another memory policy."""
    new_templates: frozenset[str]
    """The hashes of their templates that are new. The failure of any other pod is not the version's fault."""
    active_pods: Sequence[PodWithReport]
    """All of the resource's active pods."""
    models: Sequence[str]
    """The models that the good version served."""

    def lasting_failures(self, age: float) -> Iterator[str]:
        """The failures that waiting will not mend. `age` is the seconds for which the version has been applied."""
        yield from (failure.message for failure in self._failures() if failure.is_lasting)

        # A model that is new may fail alone. But one with no `name` is new whenever its `uri` changes, typo or not.
        for worker in self._workers():
            models = worker.models.values()
            if self.models and all(model.state == "failed" and not is_passing_failure(model) for model in models):
                yield from load_failures(model_statuses(worker.models, [worker], []))

        # An earlier try of the same template may have left evicted pods behind.
        observation = self.observation
        evictions = [
            failure
            for pod in observation.pods
            if template_hash(pod) in self.new_templates
            and age_of(pod, observation.time) <= age + _CLOCK_SKEW_SECONDS
            and container_statuses(pod)  # a pod that its node did not admit says nothing of the version
            and (failure := eviction(pod, observation.events))
        ]
        yield from (failure.message for failure in evictions if failure.is_lasting or len(evictions) >= MAX_EVICTIONS)

    def waits(self) -> list[str]:
        """What the version is waiting for: the failures that may pass, and then the roles that lack a ready pod."""
        late_roles = [
            f"{role_of(deployment)}: a new pod has not become ready."
            for deployment in self._replaced_deployments()
            if not is_rolled_out(deployment) and not deployment["spec"].get("paused")
        ]
        return [failure.message for failure in self._failures()] + late_roles

    def is_loading(self) -> bool:
        """Whether a pod has yet to load one of the models. It stays ready if only the model's settings have changed."""
        return any(
            worker.models[name].state == "loading"
            for worker in self._workers()
            for name in self.models
            if name in worker.models
        )

    def progress(self) -> Progress:
        figures: dict[Hashable, float] = {}
        for pod, report in self._pods():
            uid = pod["metadata"].get("uid")
            started = sum(status.get("state", {}).keys() != {"waiting"} for status in container_statuses(pod))
            figures[uid] = is_scheduled(pod) + started + is_ready(pod)
            if not isinstance(report, WorkerReport):
                continue
            for name, model in report.models.items():
                figures[uid, name, "loaded"] = model.state in ANSWERABLE
                if model.downloaded_bytes is not None:
                    figures[uid, name, "bytes"] = model.downloaded_bytes
                elif model.downloaded is not None:
                    # Older images give only a share, which falls whenever they learn of another file.
                    figures[uid, name, round(model.downloaded, 4)] = 1
        return figures

    def _replaced_deployments(self) -> list[KubeObject]:
        return [deployment for deployment in self.deployments if template_hash(deployment) in self.new_templates]

    def _pods(self) -> list[PodWithReport]:
        templates = set(map(template_hash, self.deployments))
        return [(pod, report) for pod, report in self.active_pods if template_hash(pod) in templates]

    def _workers(self) -> list[WorkerReport]:
        return [report for _, report in self._pods() if isinstance(report, WorkerReport)]

    def _failures(self) -> list[PodFailure]:
        events = self.observation.events
        now = self.observation.time
        new_pods = [pod for pod, _ in self.active_pods if template_hash(pod) in self.new_templates]
        failures = [pod_failure(pod, events, now) for pod in new_pods]
        failures += [deployment_failure(deployment, events, now) for deployment in self._replaced_deployments()]
        return [*filter(None, failures), *self._model_failures()]

    def _model_failures(self) -> Iterator[PodFailure]:
        for worker in self._workers():
            for name in self.models:
                for message in load_failures(model_statuses([name], [worker], [])):
                    yield PodFailure("ModelFailed", message, is_lasting=not is_passing_failure(worker.models[name]))

        # A gateway finds a broken chat template only once a worker runs, which may be long after its own pod began.
        if not any(deployment["spec"]["replicas"] for deployment in self.deployments):
            return
        templates = set(map(template_hash, self.observation.deployments))
        gateways = [
            report
            for pod, report in self.active_pods
            if isinstance(report, GatewayView) and template_hash(pod) in templates
        ]
        for gateway in gateways:
            own_failures = [name for name in self.models if not gateway.sees_a_worker_fail(name)]
            for message in load_failures(model_statuses(own_failures, [], [gateway])):
                yield PodFailure("ModelFailed", message, is_lasting=True)


@dataclass(frozen=True)
class TrialTimes:
    """How long a trial has taken, in seconds."""

    age: float
    """The time since the version was applied, or resumed."""
    quiet: float
    """The time since the last progress."""
    stalled: float
    """The time for which the version has waited without progress. It does not run while a role is at zero."""


class TrialClock:
    """Times one version's trial. After the operator restarts, the trial has its time anew."""

    def __init__(self, now: float) -> None:
        self._began_at = now
        self._progressed_at = now
        self._stalled_since = now
        self._best: dict[Hashable, float] = {}

    def read(self, progress: Progress, is_waiting: bool, now: float) -> TrialTimes:
        """Takes in one pass's figures. Only one that passes its own best is progress, so a retry is none."""
        risen = {key: figure for key, figure in progress.items() if figure > self._best.get(key, 0)}
        self._best |= risen
        if risen:
            self._progressed_at = now
        if risen or not is_waiting:
            self._stalled_since = now
        return TrialTimes(age=now - self._began_at, quiet=now - self._progressed_at, stalled=now - self._stalled_since)
