"""Decides which version of a resource runs, and when to roll back. The reconciler acts on the decisions.

A version is a spec together with the images that run it, so upgrading the operator's images is a rollout too.

1. `choose_version` makes the latest spec the *current* version. While that differs from the last *good* version, it is
   *on trial*. The Deployments replace their pods one by one, and a new pod is not ready unless it can load the models
   that the good version served.
2. `review` watches the trial (`trial` judges its pods). Once every Deployment has rolled out and the resource is Ready,
   the current version becomes the good one. If a new pod or a model that used to work fails for a lasting reason, or
   `rolloutTimeout` passes without progress, the version is *rejected*.
3. After a rejection, `choose_version` makes the good version current again, until the spec or the images change. The
   resource's spec itself is never edited.

A resource's first version has nothing to go back to, and so is never on trial. A role at zero has no pod to try a
version on, so the trial stays open for that role, with no deadline, until it wakes. `suspend` is no part of a version.

The state is kept in the resource's Secret, where it outlives the operator's pod. It can hold a `podTemplate`, and so
must be no easier to write than the resource is. The next release of the operator reads it, so its fields keep their
names.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from quartet_operator.health import GatewayView
from quartet_operator.kube.names import KubeObject, role_of
from quartet_operator.kube.pods import Images
from quartet_operator.kube.status import Observation
from quartet_operator.kube.trial import PodWithReport, Trial, TrialTimes
from quartet_operator.kube.workloads import is_rolled_out, template_hash
from quartet_operator.plan import GATEWAY
from quartet_operator.sources import origins_of
from quartet_operator.spec.duration import seconds
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import Status
from quartet_server.contract.report import AdapterReport, ModelReport, WorkerReport

MIN_TRIAL_SECONDS = 6
"""A trial lasts at least this long, so that pods can read a change that does not replace them, and report on it."""

_FIELDS_THAT_PODS_FOLLOW = ("models", "memory")
_NO_OPEN_TRIAL: dict[str, Any] = {"proven_pods": {}, "is_dormant": False}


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
    spec_digest: str = ""
    """The hash of the rejected spec, by which it is known again when `suspend` has raised the generation."""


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
    proven_pods: dict[str, str] = {}
    """In a trial that stays open for a role at zero, the template hashes of the roles that have passed it."""
    is_dormant: bool = False
    """Workers run, but every role that has yet to be tried is at zero. Those workers must not act as if on trial."""
    suspended: bool = False

    @property
    def on_trial(self) -> bool:
        """Whether the current version has yet to prove itself, with a good one to go back to."""
        return self.good is not None and self.current != self.good

    @property
    def required_models(self) -> list[str]:
        """The models without which a new pod is not ready, so that it cannot replace a pod that serves them."""
        return self.good_models if self.on_trial and not self.is_dormant else []


def choose_version(state: RolloutState, spec: Spec, images: Images, generation: int) -> RolloutState:
    """Sets the version to run: this spec with these images, or the good version if they have been rejected."""
    stored_spec = spec.model_dump(by_alias=True, exclude_defaults=True, exclude={"suspend"})
    digest = hashlib.sha256(json.dumps(stored_spec, sort_keys=True).encode()).hexdigest()[:16]
    is_toggled = spec.suspend != state.suspended
    state = state.model_copy(update={"suspended": spec.suspend})

    rejection = state.rejection
    if rejection and state.good and rejection.images == images:
        is_same_spec = rejection.generation == generation or (is_toggled and rejection.spec_digest == digest)
        if is_same_spec:
            rejection = rejection.model_copy(update={"generation": generation, "spec_digest": digest})
            return state.model_copy(update={"current": state.good, "rejection": rejection} | _NO_OPEN_TRIAL)

    current = Version(spec=stored_spec, images=images, epoch=_next_epoch(state.current, spec))
    if current != state.current:
        # A version that has served is a better one to go back to than its forerunner, even if some role never woke.
        if _has_proven_worker(state.proven_pods) and not rejection:
            good_pods = sorted({*state.good_pods, *state.proven_pods.values()})
            state = state.model_copy(update={"good": state.current, "good_pods": good_pods})
        state = state.model_copy(update=_NO_OPEN_TRIAL)

    # The good version's pins stay too, so that a rollback brings back the same weights.
    origins = origins_of(spec)
    if state.good:
        origins |= origins_of(state.good.parsed_spec())
    commits = {origin: commit for origin, commit in state.commits.items() if origin in origins}
    return state.model_copy(update={"current": current, "rejection": None, "commits": commits})


def keep_version(state: RolloutState, suspended: bool) -> RolloutState:
    """Sets the version to run while the latest spec cannot be applied: the current one, unless it has been rejected."""
    if state.rejection and state.good:
        state = state.model_copy(update={"current": state.good} | _NO_OPEN_TRIAL)
    return state.model_copy(update={"suspended": suspended})


def pin_commits(state: RolloutState, spec: Spec, reports: Iterable[WorkerReport]) -> RolloutState:
    """Pins each origin to the first commit that a pod reports, so that later pods load the same weights."""
    origins = origins_of(spec)
    models = [model for report in reports for model in report.models.values()]
    downloads: list[ModelReport | AdapterReport] = [
        *models,
        *(each for model in models for each in model.adapters.values()),
    ]
    reported = {each.origin: each.commit for each in downloads if each.commit and each.origin in origins}
    return state.model_copy(update={"commits": reported | state.commits})


def trial_of(state: RolloutState, observation: Observation, active_pods: Sequence[PodWithReport]) -> Trial:
    """What remains to be tried of the current version. It is empty if that version is not on trial."""
    untried = []
    if state.current and state.good and state.on_trial:
        pods_follow_a_change = any(
            state.current.spec.get(name) != state.good.spec.get(name) for name in _FIELDS_THAT_PODS_FOLLOW
        )
        for deployment in observation.deployments:
            is_changed = pods_follow_a_change or template_hash(deployment) not in state.good_pods
            if is_changed and template_hash(deployment) not in state.proven_pods.values():
                untried.append(deployment)
    new_templates = frozenset(map(template_hash, untried)).difference(state.good_pods)
    return Trial(observation, untried, new_templates, active_pods, state.good_models)


def review(state: RolloutState, trial: Trial, status: Status, times: TrialTimes) -> RolloutState:
    """Rejects the current version, accepts it as good, or leaves it on trial if it is too early to say."""
    observation = trial.observation
    current = state.current
    if current is None or state.suspended:
        return state
    awake = [deployment for deployment in trial.deployments if deployment["spec"]["replicas"]]
    if state.on_trial:
        if awake:
            state = state.model_copy(update={"is_dormant": False})
        if times.age < MIN_TRIAL_SECONDS:
            return state
        rejection = _rejection(current, trial, times)
        if rejection:
            return state.model_copy(update={"rejection": rejection})
        # A gateway calls a model asleep until it has read the card of a worker that has just woken.
        awaits_a_card = times.quiet < MIN_TRIAL_SECONDS and _has_model_asleep(observation)
        if trial.waits() or trial.is_loading() or awaits_a_card:
            return state

    deployments = observation.deployments
    is_settled = status.holds("Ready") and not status.holds("Progressing") and all(map(is_rolled_out, deployments))
    if not is_settled:
        return state
    models = _served_models(state, status, deployments)
    if len(awake) == len(trial.deployments):
        accepted = {"good": current, "good_pods": sorted(map(template_hash, deployments)), "good_models": models}
        return state.model_copy(update=accepted | _NO_OPEN_TRIAL)

    proven_pods = state.proven_pods | {role_of(deployment): template_hash(deployment) for deployment in awake}
    has_workers = any(deployment["spec"]["replicas"] and role_of(deployment) != GATEWAY for deployment in deployments)
    good_models = models if _has_proven_worker(proven_pods) else state.good_models
    return state.model_copy(update={"proven_pods": proven_pods, "is_dormant": has_workers, "good_models": good_models})


def _rejection(version: Version, trial: Trial, times: TrialTimes) -> Rejection | None:
    """Rejects a version that has a lasting failure, or that has waited for `rolloutTimeout` without progress."""
    cause = next(trial.lasting_failures(times.age), None)
    waits = trial.waits()
    if cause is None and waits and times.stalled >= seconds(version.parsed_spec().rollout_timeout):
        cause = f"It made no progress within rolloutTimeout. {waits[0]}"
    if cause is None:
        return None
    return Rejection(generation=trial.observation.generation, images=version.images, cause=cause)


def _has_proven_worker(proven_pods: dict[str, str]) -> bool:
    return any(role != GATEWAY for role in proven_pods)


def _has_model_asleep(observation: Observation) -> bool:
    gateways = [report for report in observation.reports if isinstance(report, GatewayView)]
    return any(model.state == "asleep" for gateway in gateways for model in gateway.models.values())


def _served_models(state: RolloutState, status: Status, deployments: Sequence[KubeObject]) -> list[str]:
    """The models that are served with no failure. One that failed is not mended by its role's going to sleep."""
    failed_before: set[str] = set()
    if state.good and not all(deployment["spec"]["replicas"] for deployment in deployments):
        failed_before = {model.served_name for model in state.good.parsed_spec().models} - set(state.good_models)
    served = [model for model in status.models if model.state == "Ready" and not model.message]
    return [model.name for model in served if model.resident or model.name not in failed_before]


def _next_epoch(previous: Version | None, spec: Spec) -> int:
    if previous is None:
        return 0
    previous_uris = {model.served_name: model.uri for model in previous.parsed_spec().models}
    kept_models = [model for model in spec.models if model.served_name in previous_uris]
    if any(model.uri != previous_uris[model.served_name] for model in kept_models):
        return previous.epoch + 1
    return previous.epoch
