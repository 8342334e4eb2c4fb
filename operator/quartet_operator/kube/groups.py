"""Rolls a StatefulSet out a whole group at a time. Kubernetes would replace the pods one by one.

Each run of `nodes` pods, by their indexes, is a group. It serves only while all of its pods have the same version.
"""

from collections import defaultdict

from quartet_operator.kube.names import NODES_ANNOTATION, POD_INDEX_LABEL, REVISION_LABEL, KubeObject, role_of
from quartet_operator.kube.workloads import is_active, is_ready


def nodes_of(workload: KubeObject) -> int:
    return int(workload["metadata"].get("annotations", {}).get(NODES_ANNOTATION, 1))


def pods_to_replace(stateful_set: KubeObject, pods: list[KubeObject]) -> list[KubeObject]:
    """The outdated pods of the groups that serve nothing anyway, or else of the last one, once all others serve."""
    status = stateful_set.get("status", {})
    if status.get("observedGeneration") != stateful_set["metadata"]["generation"]:
        return []
    nodes = nodes_of(stateful_set)
    members = defaultdict(list)
    for pod in pods:
        index = pod["metadata"]["labels"].get(POD_INDEX_LABEL)
        if index is not None and role_of(pod) == role_of(stateful_set) and is_active(pod):
            members[int(index) // nodes].append(pod)

    def outdated(group: int) -> list[KubeObject]:
        return [pod for pod in members[group] if pod["metadata"]["labels"][REVISION_LABEL] != status["updateRevision"]]

    groups = range(stateful_set["spec"]["replicas"] // nodes)
    down = [group for group in groups if sum(map(is_ready, members[group])) < nodes]
    if down:
        return [pod for group in down for pod in outdated(group)]
    return next(filter(None, map(outdated, reversed(groups))), [])
