"""Reads the state of pods and Deployments from their JSON. Times are seconds since the epoch."""

from datetime import datetime

from quartet_operator.kube.names import VERSION_ANNOTATION, KubeObject


def has_ended(pod: KubeObject) -> bool:
    """Whether the pod's containers have stopped for good. An evicted pod stays in this state until it is deleted."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_terminating(pod: KubeObject) -> bool:
    """Whether the pod has been told to stop, and may still be finishing its requests."""
    return "deletionTimestamp" in pod["metadata"] and not has_ended(pod)


def is_active(pod: KubeObject) -> bool:
    """Whether the pod is neither terminating nor left behind, as an evicted pod is."""
    return not has_ended(pod) and "deletionTimestamp" not in pod["metadata"]


def is_scheduled(pod: KubeObject) -> bool:
    return bool(pod.get("spec", {}).get("nodeName"))


def is_ready(pod: KubeObject) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"


def is_rolled_out(deployment: KubeObject) -> bool:
    """Whether the Deployment has exactly its number of pods, all of them up to date and ready."""
    status = deployment.get("status", {})
    is_fresh = status.get("observedGeneration") == deployment["metadata"]["generation"]
    counts = [status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")]
    return is_fresh and all(count == deployment["spec"]["replicas"] for count in counts)


def template_hash(pod_or_deployment: KubeObject) -> str:
    """The hash of the template that a pod was made from, or that a Deployment makes its pods from."""
    template = pod_or_deployment.get("spec", {}).get("template", pod_or_deployment)
    return str(template["metadata"].get("annotations", {}).get(VERSION_ANNOTATION))


def container_statuses(pod: KubeObject) -> list[KubeObject]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def condition_of(child: KubeObject, kind: str) -> KubeObject:
    """The condition of this type, which is empty if there is none."""
    conditions = child.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})


def seconds_since(timestamp: str | None, now: float) -> float:
    """The age of one of Kubernetes' timestamps. What has no timestamp has only just happened."""
    return now - datetime.fromisoformat(timestamp).timestamp() if timestamp else 0


def age_of(child: KubeObject, now: float) -> float:
    return seconds_since(child["metadata"].get("creationTimestamp"), now)


def seconds_since_last_change(pod: KubeObject, now: float) -> float:
    """The time since anything was last recorded of the pod. For one that has ended, that is its end."""
    timestamps = [pod["metadata"].get("creationTimestamp")]
    timestamps += [condition.get("lastTransitionTime") for condition in pod.get("status", {}).get("conditions", [])]
    for status in container_statuses(pod):
        timestamps.append(status.get("state", {}).get("terminated", {}).get("finishedAt"))
    return min((seconds_since(timestamp, now) for timestamp in timestamps if timestamp), default=0)
