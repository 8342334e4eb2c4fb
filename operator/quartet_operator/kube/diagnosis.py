"""Reads the state of pods and Deployments, and says why one does not run.

The messages quote the scheduler, the kubelet or the pod's own last line of output.
"""

from dataclasses import dataclass

from quartet_operator.kube.names import KubeObject, role_of
from quartet_server.contract.settings import REFUSED_EXIT_CODE

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class PodFailure:
    """Something that is wrong, as the reason and the message of a status condition."""

    reason: str
    message: str


def is_active(pod: KubeObject) -> bool:
    """Whether the pod is neither terminating nor left behind, as an evicted pod is."""
    has_ended = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
    return not has_ended and "deletionTimestamp" not in pod["metadata"]


def is_ready(pod: KubeObject) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def is_rolled_out(deployment: KubeObject) -> bool:
    """Whether the Deployment has exactly its number of pods, all of them up to date and ready."""
    status = deployment.get("status", {})
    counts = [status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")]
    return _status_is_fresh(deployment) and all(count == deployment["spec"]["replicas"] for count in counts)


def is_past_deadline(deployment: KubeObject) -> bool:
    """Whether the Deployment's rollout has made no progress within its deadline, which is `rolloutTimeout`."""
    reason = _condition(deployment, "Progressing").get("reason")
    return _status_is_fresh(deployment) and reason == "ProgressDeadlineExceeded"


def deployment_failure(deployment: KubeObject) -> PodFailure | None:
    """The failure of a Deployment whose pods cannot be created, because of a quota or an admission policy."""
    condition = _condition(deployment, "ReplicaFailure")
    if condition.get("status") != "True":
        return None
    return PodFailure("PodsForbidden", f"{role_of(deployment)}: {condition.get('message')}")


def pod_failure(pod: KubeObject) -> PodFailure | None:
    """The reason that a pod does not run, or None if it runs or is simply starting."""
    role = role_of(pod)
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return PodFailure("Unschedulable", f"{role}: {scheduled.get('message')}")
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if container.get("ready"):
            continue
        failure = _container_failure(container, role)
        if failure:
            return PodFailure(failure.reason, f"{role}: {failure.message}")
    return None


def _container_failure(container: KubeObject, role: str) -> PodFailure | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return PodFailure(
            "ImagePullFailed", f"The image {container['image']} cannot be pulled: {waiting.get('message')}"
        )
    if waiting.get("reason") in _START_FAILURES:
        return PodFailure("CannotStart", str(waiting.get("message")))
    # The last exit counts until the container is ready again, so the cause does not flicker while it is restarted.
    terminated = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not terminated or terminated["exitCode"] == 0:
        return None
    exit_code = terminated["exitCode"]
    last_line = terminated.get("message", "").strip().rpartition("\n")[2]
    if exit_code == REFUSED_EXIT_CODE:
        return PodFailure("Refused", last_line)
    if terminated.get("reason") == "OOMKilled":
        return PodFailure("OutOfMemory", f"It was killed for its memory use. Raise {role}.resources.limits.memory.")
    return PodFailure("Crashed", f"Container {container['name']} exited with code {exit_code}. {last_line}".strip())


def _status_is_fresh(deployment: KubeObject) -> bool:
    """Whether the Deployment's controller has seen its latest spec."""
    return bool(deployment.get("status", {}).get("observedGeneration") == deployment["metadata"]["generation"])


def _condition(child: KubeObject, kind: str) -> KubeObject:
    conditions = child.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})
