"""Decides which version of a resource runs, and when to roll back. The reconciler acts on the decisions.

A version is a spec together with the images that run it, so upgrading the operator's images is a rollout too.

1. `choose_version` makes the latest spec the *current* version. While that differs from the last *good* version, it is
   *on trial*. The Deployments replace their pods one by one, and a new pod is not ready unless it can load the models
   that the good version served.
2. `review` watches the trial. Once every Deployment has rolled out and the resource is Ready, the current version
   becomes the good one. If a new pod crashes, a model that used to work fails, or `rolloutTimeout` passes, the version
   is *rejected*.
3. After a rejection, `choose_version` makes the good version current again, until the spec or the images change. The
   resource's spec itself is never edited.

A resource's first version has nothing to go back to, and so is never on trial.

The state is kept in the resource's Secret, where it outlives the operator's pod. It can hold a `podTemplate`, and so
must be no easier to write than the resource is. The next release of the operator reads it, so its fields keep their
names.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from quartet_operator.health import GatewayView, load_failures, model_statuses
from quartet_operator.kube.diagnosis import deployment_failure, is_past_deadline, is_rolled_out, pod_failure
from quartet_operator.kube.names import VERSION_ANNOTATION, KubeObject, role_of
from quartet_operator.kube.pods import Images
from quartet_operator.plan import hub_origins
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import Status
from quartet_server.contract.report import WorkerReport

MIN_TRIAL_SECONDS = 6
"""A trial lasts at least this long, so that pods can read a change that does not replace them, and report on it."""

PodWithReport = tuple[KubeObject, WorkerReport | GatewayView | None]
"""An active pod, and the last report that it gave, if any."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Version(_Frozen):
    """Everything that decides what a resource's pods run."""

    spec: dict[str, Any]
    """The resource's spec, without its defaults."""
    images: Images
    epoch: int = 0
    """This rises when a listed model's `uri` changes. It goes into the workers' pod templates, so that they are
    replaced one by one and do not all reload the model at once."""

    def parsed_spec(self) -> Spec:
        return Spec.model_validate(self.spec)


class Rejection(_Frozen):
    """The version that failed its trial, known by the resource's generation and the images, and why it failed."""

    generation: int
    images: Images
    cause: str


class RolloutState(_Frozen):
    """What the operator remembers of one resource's versions."""

    current: Version | None = None
    """The version that is applied."""
    good: Version | None = None
    """The last version that rolled out fully and served."""
    good_pods: list[str] = []
    """The hashes of the good version's pod templates."""
    good_models: list[str] = []
    """The models that the good version served with no failure."""
    rejection: Rejection | None = None
    commits: dict[str, str] = {}
    """The commit that each hub origin (`repo@revision`) is pinned to."""

    @property
    def on_trial(self) -> bool:
        """Whether the current version has yet to prove itself, with a good one to go back to."""
        return self.good is not None and self.current != self.good

    @property
    def required_models(self) -> list[str]:
        """The models without which a new pod is not ready, so that it cannot replace a pod that serves them."""
        return self.good_models if self.on_trial else []


def choose_version(state: RolloutState, spec: Spec, images: Images, generation: int) -> RolloutState:
    """Sets the version to run: this spec with these images, or the good version if they have been rejected."""
    rejection = state.rejection
    was_rejected = rejection is not None and rejection.generation == generation and rejection.images == images
    if was_rejected and state.good:
        return state.model_copy(update={"current": state.good})

    current = Version(
        spec=spec.model_dump(by_alias=True, exclude_defaults=True),
        images=images,
        epoch=_next_epoch(state.current, spec),
    )
    # The good version's pins stay too, so that a rollback brings back the same weights.
    origins = hub_origins(spec)
    if state.good:
        origins |= hub_origins(state.good.parsed_spec())
    commits = {origin: commit for origin, commit in state.commits.items() if origin in origins}
    return state.model_copy(update={"current": current, "rejection": None, "commits": commits})


def pin_commits(state: RolloutState, spec: Spec, reports: Iterable[WorkerReport]) -> RolloutState:
    """Pins each hub origin to the first commit that a pod reports, so that later pods load the same weights."""
    origins = hub_origins(spec)
    reported = {
        model.origin: model.commit
        for report in reports
        for model in report.models.values()
        if model.commit and model.origin in origins
    }
    return state.model_copy(update={"commits": reported | state.commits})


def review(
    state: RolloutState,
    generation: int,
    deployments: Sequence[KubeObject],
    pods: Sequence[PodWithReport],
    status: Status,
    age: float,
) -> RolloutState:
    """Rejects the current version, accepts it as good, or leaves the state as it is if it is too early to say.

    `age` is the seconds since the current version was first applied.
    """
    if state.current is None:
        return state
    if state.on_trial:
        if age < MIN_TRIAL_SECONDS:
            return state
        cause = next(_causes_for_rollback(state, deployments, pods), None)
        if cause:
            rejection = Rejection(generation=generation, images=state.current.images, cause=cause)
            return state.model_copy(update={"rejection": rejection})

    is_settled = status.holds("Ready") and not status.holds("Progressing") and all(map(is_rolled_out, deployments))
    if not is_settled:
        return state
    templates = sorted(_template_hash(deployment["spec"]["template"]) for deployment in deployments)
    models = [model.name for model in status.models if model.state == "Ready" and not model.message]
    return state.model_copy(update={"good": state.current, "good_pods": templates, "good_models": models})


def _next_epoch(previous: Version | None, spec: Spec) -> int:
    if previous is None:
        return 0
    previous_uris = {model.served_name: model.uri for model in previous.parsed_spec().models}
    kept_models = [model for model in spec.models if model.served_name in previous_uris]
    if any(model.uri != previous_uris[model.served_name] for model in kept_models):
        return previous.epoch + 1
    return previous.epoch


def _causes_for_rollback(
    state: RolloutState, deployments: Sequence[KubeObject], pods: Sequence[PodWithReport]
) -> Iterator[str]:
    """The failures that are the current version's fault.

    A pod whose template the good version had too would fail under that version as well, so its failure is not one.
    """
    current_templates = {_template_hash(deployment["spec"]["template"]) for deployment in deployments}
    up_to_date = [(pod, report) for pod, report in pods if _template_hash(pod) in current_templates]

    for pod, _ in up_to_date:
        if _template_hash(pod) in state.good_pods:
            continue
        failure = pod_failure(pod)
        # A pod that cannot be scheduled is given until the deadline, since a node may be on its way.
        if failure and failure.reason != "Unschedulable":
            yield failure.message

    # Pods follow a change of `spec.models` without being replaced, so here an unchanged template counts too.
    workers = [report for _, report in up_to_date if isinstance(report, WorkerReport)]
    gateways = [report for _, report in up_to_date if isinstance(report, GatewayView)]
    yield from load_failures(model_statuses(state.good_models, workers, gateways))

    for deployment in deployments:
        if _template_hash(deployment["spec"]["template"]) in state.good_pods:
            continue
        failure = deployment_failure(deployment)
        if failure:
            yield failure.message
        if is_past_deadline(deployment):
            yield f"{role_of(deployment)}: no new pod became ready within rolloutTimeout."


def _template_hash(pod_or_template: KubeObject) -> str:
    return str(pod_or_template["metadata"].get("annotations", {}).get(VERSION_ANNOTATION))
