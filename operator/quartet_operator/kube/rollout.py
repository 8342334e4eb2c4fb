"""Which version of a resource runs: a new one is on trial until it serves, and may give way to the last good one.

Decisions only. The record is kept in the resource's Secret, since it can hold a `podTemplate`, and so must be no easier
to write than the resource is.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from quartet_operator.health import GatewayView, load_failures, model_statuses
from quartet_operator.kube.names import VERSION_ANNOTATION, Object
from quartet_operator.kube.pods import Images
from quartet_operator.kube.troubles import deployment_trouble, is_overdue, is_rolled_out, pod_trouble, role_of
from quartet_operator.plan import hub_origins
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import Status
from quartet_server.contract.report import WorkerReport

GRACE_SECONDS = 6  # for pods to read a change that does not replace them, and to report on it

Reading = tuple[Object, WorkerReport | GatewayView | None]
"""A current pod, and what it last said."""


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Version(_Value):
    spec: dict[str, Any]
    images: Images
    epoch: int = 0
    """It rises when a model's `uri` changes, and so has the workers replaced one by one."""


class Rejection(_Value):
    generation: int
    images: Images
    cause: str


class Record(_Value):
    current: Version | None = None
    good: Version | None = None
    good_pods: list[str] = []
    """The versions of the good one's pod templates."""
    good_models: list[str] = []
    rejection: Rejection | None = None
    commits: dict[str, str] = {}
    """What each repository and branch was found to be, by the first pod that fetched it."""

    @property
    def on_trial(self) -> bool:
        return self.good is not None and self.current != self.good

    @property
    def required(self) -> list[str]:
        """The models without which a new pod is not ready."""
        return self.good_models if self.on_trial else []


def choose(record: Record, spec: Spec, images: Images, generation: int) -> Record:
    """A version that was rejected is tried again only after a change to the spec or to the images."""
    if (
        record.good
        and record.rejection
        and (record.rejection.generation, record.rejection.images) == (generation, images)
    ):
        return record.model_copy(update={"current": record.good})
    epoch = 0
    if record.current:
        before = {it.served_name: it.uri for it in spec_of(record.current).models}
        epoch = record.current.epoch + any(before.get(it.served_name, it.uri) != it.uri for it in spec.models)
    current = Version(spec=spec.model_dump(by_alias=True, exclude_defaults=True), images=images, epoch=epoch)
    origins = hub_origins(spec) | (hub_origins(spec_of(record.good)) if record.good else set())
    commits = {origin: commit for origin, commit in record.commits.items() if origin in origins}
    return record.model_copy(update={"current": current, "rejection": None, "commits": commits})


def spec_of(version: Version) -> Spec:
    return Spec.model_validate(version.spec)


def pin(record: Record, spec: Spec, reports: Iterable[WorkerReport]) -> Record:
    origins = hub_origins(spec)
    found = {
        it.origin: it.commit
        for report in reports
        for it in report.models.values()
        if it.commit and it.origin in origins
    }
    return record.model_copy(update={"commits": found | record.commits})


def judge(
    record: Record,
    generation: int,
    deployments: Sequence[Object],
    readings: Sequence[Reading],
    status: Status,
    age: float,
) -> Record:
    """`age` is the seconds since the current version was first applied."""
    if record.current is None or (record.on_trial and age < GRACE_SECONDS):
        return record
    if record.on_trial and (cause := next(_failures(record, deployments, readings), None)):
        rejection = Rejection(generation=generation, images=record.current.images, cause=cause)
        return record.model_copy(update={"rejection": rejection})
    if not status.holds("Ready") or status.holds("Progressing") or not all(map(is_rolled_out, deployments)):
        return record
    pods = sorted(_version(it["spec"]["template"]) for it in deployments)
    models = [it.name for it in status.models if it.state == "Ready" and not it.message]
    return record.model_copy(update={"good": record.current, "good_pods": pods, "good_models": models})


def _failures(record: Record, deployments: Sequence[Object], readings: Sequence[Reading]) -> Iterator[str]:
    """A pod that cannot be scheduled is given until the deadline, since a node may be on its way."""
    versions = {_version(it["spec"]["template"]) for it in deployments}
    current = [(pod, report) for pod, report in readings if _version(pod) in versions]
    for pod, _ in current:
        if (
            _version(pod) not in record.good_pods
            and (trouble := pod_trouble(pod))
            and trouble.reason != "Unschedulable"
        ):
            yield trouble.message
    workers = [report for _, report in current if isinstance(report, WorkerReport)]
    gateways = [report for _, report in current if isinstance(report, GatewayView)]
    yield from load_failures(model_statuses(record.good_models, workers, gateways))
    for deployment in deployments:
        if _version(deployment["spec"]["template"]) not in record.good_pods:
            if trouble := deployment_trouble(deployment):
                yield trouble.message
            if is_overdue(deployment):
                yield f"{role_of(deployment)}: no new pod became ready within rolloutTimeout."


def _version(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(VERSION_ANNOTATION))
