"""Why a pod does not run, in the words of the scheduler, the kubelet or the pod itself."""

from dataclasses import dataclass

from quartet_operator.kube.names import ROLE_LABEL, Object
from quartet_server.contract.settings import REFUSED_EXIT_CODE

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class Trouble:
    reason: str
    message: str


def role_of(child: Object) -> str:
    return str(child["metadata"]["labels"].get(ROLE_LABEL))


def is_current(pod: Object) -> bool:
    """Neither on its way out, nor left behind by an eviction."""
    ended = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
    return not ended and "deletionTimestamp" not in pod["metadata"]


def is_ready(pod: Object) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def is_rolled_out(deployment: Object) -> bool:
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = (status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas"))
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and set(counts) == {wanted}


def is_overdue(deployment: Object) -> bool:
    current = deployment.get("status", {}).get("observedGeneration") == deployment["metadata"]["generation"]
    return current and _condition(deployment, "Progressing").get("reason") == "ProgressDeadlineExceeded"


def deployment_trouble(deployment: Object) -> Trouble | None:
    """A quota or an admission policy keeps its pods from being created."""
    failure = _condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    return Trouble("PodsForbidden", f"{role_of(deployment)}: {failure.get('message')}")


def pod_trouble(pod: Object) -> Trouble | None:
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return Trouble("Unschedulable", f"{role_of(pod)}: {scheduled.get('message')}")
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if not container.get("ready") and (trouble := _container_trouble(container, role_of(pod))):
            return Trouble(trouble.reason, f"{role_of(pod)}: {trouble.message}")
    return None


def _container_trouble(container: Object, role: str) -> Trouble | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return Trouble("ImagePullFailed", f"The image {container['image']} cannot be pulled: {waiting.get('message')}")
    if waiting.get("reason") in _START_FAILURES:
        return Trouble("CannotStart", str(waiting.get("message")))
    # The last end counts until the container is ready again, so the cause stays put while it is restarted.
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or ended["exitCode"] == 0:
        return None
    last_line = ended.get("message", "").strip().rpartition("\n")[2]
    if ended["exitCode"] == REFUSED_EXIT_CODE:
        return Trouble("Refused", last_line)
    if ended.get("reason") == "OOMKilled":
        return Trouble("OutOfMemory", f"It was killed for its memory use. Raise {role}.resources.limits.memory.")
    return Trouble(
        "Crashed", f"Container {container['name']} exited with code {ended['exitCode']}. {last_line}".strip()
    )


def _condition(child: Object, kind: str) -> Object:
    return next((it for it in child.get("status", {}).get("conditions", []) if it["type"] == kind), {})
