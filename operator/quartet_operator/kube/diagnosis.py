"""Says why a pod does not run, and whether waiting could mend that.

The messages quote the scheduler, a controller, the kubelet or the pod's own last line of output. Kubernetes leaves
those words in four places: a Deployment's conditions, a pod's status, the status of a pod that has ended, and Events.
A reason that is not known here is passed on all the same.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from quartet_operator.kube.names import KubeObject, role_of
from quartet_operator.kube.pods import CONTAINER
from quartet_operator.kube.workloads import (
    age_of,
    condition_of,
    container_statuses,
    has_ended,
    is_active,
    is_ready,
    is_scheduled,
    seconds_since,
    seconds_since_last_change,
    template_hash,
)
from quartet_server.contract.settings import REFUSED_EXIT_CODE

EventsByPod = Mapping[str, Sequence[KubeObject]]
"""The Events of some pods, and of the claims that they wait for, by the pod's name."""

GRACE_SECONDS = 90
"""An image, a Secret or a right that is missing may be on its way from the same pipeline, and is given this long."""
REPEATED_WARNING_SECONDS = 10
"""Healthy pods get a warning or two as they start. One that has come three times counts once it is this old."""
SILENT_WAIT_SECONDS = 45
"""Any other wait that Kubernetes does not call an error is reported after this long."""
EVICTION_MEMORY_SECONDS = 900
"""An evicted pod is left behind for days, and is reported only for this long."""

_ORDINARY_WAITS = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_STEPS_OF_A_START = ("ProvisioningSucceeded", "SuccessfulAttachVolume", "Pulling", "Pulled", "Created", "Started")
_WARNINGS_THAT_STOP_NOTHING = (
    "DNSConfigForming",
    "FailedScheduling",  # the pod's condition says this for as long as it holds
    "FailedToRetrieveImagePullSecret",
    "MissingClusterDNS",
    "PolicyViolation",
    "Unhealthy",
)
_MISSING_OR_DENIED = re.compile(
    r"not found|not present|no such file|does not exist|non-existent|couldn't find|manifest unknown|type check failed"
    r"|denied|unauthorized|forbidden|runAsNonRoot",
    re.IGNORECASE,
)
"""Kubernetes has one reason for a registry that is down and for a misspelt tag. Only the words tell them apart."""
_REFUSED_BY_POLICY = re.compile(r"violates PodSecurity|denied (the )?request|is invalid|must specify|usage per")
_OVER_OWN_LIMIT = re.compile(r"exceed\w* .*limit")


@dataclass(frozen=True)
class PodFailure:
    """Something that is wrong, as the reason and the message of a status condition."""

    reason: str
    message: str
    is_lasting: bool = field(default=False, compare=False)
    """Waiting will not mend it. Any other failure may pass, as when a node is added or a registry comes back."""


def deployment_failure(deployment: KubeObject, events: EventsByPod, now: float) -> PodFailure | None:
    """The failure of a workload whose pods cannot be created, because of a quota or an admission policy."""
    if lacks_pods(deployment):
        latest = min(_events_of(deployment, events), key=lambda event: _seconds_since_seen(event, now), default={})
        if latest.get("reason") != "FailedCreate":
            return None
        return _refused_pods(deployment, str(latest.get("message")), age_of(latest, now))
    condition = condition_of(deployment, "ReplicaFailure")
    if condition.get("status") != "True":
        condition = condition_of(deployment, "Progressing")
        if condition.get("reason") != "ReplicaSetCreateError":
            return None
    waited = seconds_since(condition.get("lastTransitionTime"), now)
    return _refused_pods(deployment, str(condition.get("message")), waited)


def lacks_pods(workload: KubeObject) -> bool:
    """Whether this is a StatefulSet that has yet to create a pod. It has no conditions, so only its Events say why."""
    created = workload.get("status", {}).get("replicas", 0)
    return workload.get("kind") == "StatefulSet" and bool(created < workload["spec"]["replicas"])


def _refused_pods(deployment: KubeObject, words: str, waited: float) -> PodFailure:
    # Every such message says "forbidden", even that of a quota which an old pod is about to leave.
    is_lasting = bool(_REFUSED_BY_POLICY.search(words)) or _stays_missing(words.replace("forbidden", ""), waited)
    return _of_role(deployment, PodFailure("PodsForbidden", words, is_lasting))


def pod_failure(pod: KubeObject, events: EventsByPod, now: float) -> PodFailure | None:
    """The reason that an active pod does not run, or None if it runs or is simply starting."""
    failure = _stated_failure(pod, now) or _warned_failure(_events_of(pod, events), now) or _silent_wait(pod, now)
    return _of_role(pod, failure) if failure else None


def eviction(pod: KubeObject, events: EventsByPod) -> PodFailure | None:
    """The reason that the pod's node ended it or did not admit it. None if it has not ended, or was deleted."""
    if not _was_ended_by_its_node(pod):
        return None
    # A pod that exits cleanly when it is evicted has "succeeded", and then its status loses the kubelet's message.
    words = pod["status"].get("message") or condition_of(pod, "DisruptionTarget").get("message")
    for event in _events_of(pod, events):
        if not words and event.get("reason") == "Evicted":
            words = event.get("message")
    words = (words or pod["status"].get("reason") or "A pod was stopped by its node.").strip()
    return _of_role(pod, PodFailure("Evicted", words, is_lasting=bool(_OVER_OWN_LIMIT.search(words))))


def recent_eviction(
    deployment: KubeObject, pods: Sequence[KubeObject], events: EventsByPod, now: float
) -> PodFailure | None:
    """The latest eviction of the Deployment's present pods, unless it was the only one and has been made up for."""
    own_pods = [pod for pod in pods if template_hash(pod) == template_hash(deployment)]
    evicted = [pod for pod in own_pods if _was_evicted_lately(pod, now)]
    ready_count = sum(is_active(pod) and is_ready(pod) for pod in own_pods)
    if not evicted or (len(evicted) == 1 and ready_count >= deployment["spec"]["replicas"]):
        return None
    return eviction(min(evicted, key=lambda pod: seconds_since_last_change(pod, now)), events)


def needs_events(pod: KubeObject, now: float) -> bool:
    """Whether something may be wrong with the pod that only its Events would tell."""
    status = pod.get("status", {})
    if not is_active(pod):
        return _was_evicted_lately(pod, now) and not status.get("message")
    is_late = status.get("phase") == "Pending" and age_of(pod, now) >= REPEATED_WARNING_SECONDS
    return is_late and _stated_failure(pod, now) is None


def _stated_failure(pod: KubeObject, now: float) -> PodFailure | None:
    """The failure that the pod's own status gives."""
    scheduled = condition_of(pod, "PodScheduled")
    # A scheduling gate is a queue that someone has set up, so at first it is no failure.
    if scheduled.get("status") != "True" and scheduled.get("reason") not in (None, "SchedulingGated"):
        return PodFailure("Unschedulable", str(scheduled.get("message")))
    seconds_on_node = seconds_since(scheduled.get("lastTransitionTime"), now)
    for container in container_statuses(pod):
        if not container.get("ready"):
            failure = _start_failure(container, seconds_on_node) or _exit_failure(container, role_of(pod))
            if failure:
                return failure
    return None


def _start_failure(container: KubeObject, seconds_on_node: float) -> PodFailure | None:
    waiting = container.get("state", {}).get("waiting", {})
    reason = waiting.get("reason")
    if reason in _ORDINARY_WAITS:
        return None
    words = waiting.get("message") or reason
    is_lasting = reason == "InvalidImageName" or _stays_missing(words, seconds_on_node)
    if re.search("Image|Registry|Signature", reason):
        return PodFailure("ImagePullFailed", f"The image {container['image']} cannot be pulled: {words}", is_lasting)
    return PodFailure("CannotStart", words, is_lasting)


def _exit_failure(container: KubeObject, role: str) -> PodFailure | None:
    # The last exit counts until the container is ready again, so the cause does not flicker while it is restarted.
    state = container.get("state", {})
    terminated = state.get("terminated") or container.get("lastState", {}).get("terminated")
    is_looping = state.get("waiting", {}).get("reason") == "CrashLoopBackOff"
    if not terminated or (terminated["exitCode"] == 0 and not is_looping):
        return None
    exit_code = terminated["exitCode"]
    last_line = terminated.get("message", "").strip().rpartition("\n")[2]
    if exit_code == REFUSED_EXIT_CODE:
        return PodFailure("Refused", last_line, is_lasting=True)
    if terminated.get("reason") == "OOMKilled":
        message = f"It was killed for its memory use. Raise {role}.resources.limits.memory."
        return PodFailure("OutOfMemory", message, is_lasting=True)
    exits = container.get("restartCount", 0) + ("running" not in state)
    message = f"Container {container['name']} exited with code {exit_code}. {last_line}".strip()
    return PodFailure("Crashed", message, is_lasting=exits > 1)  # one exit may be the node's doing


def _warned_failure(events: Sequence[KubeObject], now: float) -> PodFailure | None:
    """The most repeated of the warnings that have come since the pod last got any further."""
    steps = [event for event in events if event.get("reason") in _STEPS_OF_A_START]
    since_last_step = min((_seconds_since_seen(event, now) for event in steps), default=float("inf"))
    warnings = [
        event
        for event in events
        if event.get("type") == "Warning"
        and event.get("reason") not in _WARNINGS_THAT_STOP_NOTHING
        and _seconds_since_seen(event, now) < since_last_step
        and age_of(event, now) >= (REPEATED_WARNING_SECONDS if _count(event) >= 3 else SILENT_WAIT_SECONDS)
    ]
    if not warnings:
        return None
    warning = max(warnings, key=lambda event: (_count(event), age_of(event, now)))
    words = str(warning.get("message"))
    is_about_a_volume = re.search("Mount|Volume|Provisioning|Binding", warning.get("reason", ""))
    reason = "VolumeFailed" if is_about_a_volume else "CannotStart"
    return PodFailure(reason, words, _stays_missing(words, age_of(warning, now)))


def _silent_wait(pod: KubeObject, now: float) -> PodFailure | None:
    """A long wait that nothing calls an error: for a scheduler, a gate, a sidecar, or a node that has gone quiet."""
    if not is_scheduled(pod) and age_of(pod, now) >= SILENT_WAIT_SECONDS:
        silence = f"The scheduler {pod['spec'].get('schedulerName')} has not placed the pod, and gives no reason."
        return PodFailure("Unschedulable", condition_of(pod, "PodScheduled").get("message") or silence)

    ready = condition_of(pod, "Ready")
    main_is_ready = any(status["name"] == CONTAINER and status.get("ready") for status in container_statuses(pod))
    if main_is_ready and not is_ready(pod) and seconds_since_last_change(pod, now) >= SILENT_WAIT_SECONDS:
        silence = f"The node {pod['spec'].get('nodeName')} has stopped reporting."
        return PodFailure("PodNotReady", ready.get("message") or silence)
    return None


def _stays_missing(words: str, waited: float) -> bool:
    return waited >= GRACE_SECONDS and bool(_MISSING_OR_DENIED.search(words))


def _was_ended_by_its_node(pod: KubeObject) -> bool:
    """A Deployment's containers are always restarted, so nothing else ends a pod that has not been deleted."""
    return has_ended(pod) and "deletionTimestamp" not in pod["metadata"]


def _was_evicted_lately(pod: KubeObject, now: float) -> bool:
    return _was_ended_by_its_node(pod) and seconds_since_last_change(pod, now) < EVICTION_MEMORY_SECONDS


def _events_of(pod: KubeObject, events: EventsByPod) -> Sequence[KubeObject]:
    return events.get(pod["metadata"].get("name"), ())


def _count(event: KubeObject) -> int:
    """How often the Event has happened. The kubelet and the newer controllers count in different fields."""
    return int((event.get("series") or event).get("count") or 1)


def _seconds_since_seen(event: KubeObject, now: float) -> float:
    timestamp = (event.get("series") or {}).get("lastObservedTime") or event.get("lastTimestamp")
    return seconds_since(timestamp, now) if timestamp else age_of(event, now)


def _of_role(child: KubeObject, failure: PodFailure) -> PodFailure:
    return replace(failure, message=f"{role_of(child)}: {failure.message}")
