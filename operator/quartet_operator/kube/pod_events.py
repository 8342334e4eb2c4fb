"""Reads the Events of the pods that are stuck. Only Events say that a volume cannot be mounted, for example."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

from quartet_operator.kube.api import ApiError, KubeApi
from quartet_operator.kube.diagnosis import EventsByPod, lacks_pods, needs_events
from quartet_operator.kube.names import KubeObject, role_of
from quartet_operator.kube.workloads import age_of, is_active, is_scheduled, seconds_since_last_change

REREAD_SECONDS = 5
MAX_PODS_OF_A_ROLE = 2
"""A role's pods are alike, so a few speak for all of them. Pods that have ended are counted apart."""

logger = logging.getLogger(__name__)


class PodEvents:
    """Events are listed for one object at a time, since a watch would bring the operator every Event of the cluster."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._by_pod: dict[str, list[KubeObject]] = {}
        self._read_at = -math.inf

    async def read(self, pods: list[KubeObject], now: float, workloads: Sequence[KubeObject] = ()) -> EventsByPod:
        """The Events of those pods and StatefulSets that need them. While all pods run, this makes no call."""
        stuck = {each["metadata"]["name"]: each for each in (*_stuck_pods(pods, now), *filter(lacks_pods, workloads))}
        if now - self._read_at >= REREAD_SECONDS:
            self._by_pod = {}
            self._read_at = now
        for name in stuck.keys() - self._by_pod.keys():
            self._by_pod[name] = await self._list(stuck[name])
        return {name: self._by_pod[name] for name in stuck}

    async def _list(self, pod: KubeObject) -> list[KubeObject]:
        metadata = pod["metadata"]
        subjects = [{"involvedObject.uid": metadata["uid"]}]
        if not is_scheduled(pod):  # the scheduler waits in silence while a claim's volume is made
            subjects += [
                {"involvedObject.kind": "PersistentVolumeClaim", "involvedObject.name": claim} for claim in _claims(pod)
            ]
        events = []
        try:
            for subject in subjects:
                events += await self._api.list_objects("Event", metadata["namespace"], {}, fields=subject)
        except ApiError as error:  # the rest of the status, and the waking of roles, must not wait for this
            logger.warning("%s/%s: its Events cannot be read: %s", metadata["namespace"], metadata["name"], error)
        return events


def _stuck_pods(pods: list[KubeObject], now: float) -> list[KubeObject]:
    """Of each role, the pods that have waited longest, and those that have ended last."""

    def order(pod: KubeObject) -> float:
        return -age_of(pod, now) if is_active(pod) else seconds_since_last_change(pod, now)

    counts: Counter[tuple[str, bool]] = Counter()
    chosen = []
    for pod in sorted((pod for pod in pods if needs_events(pod, now)), key=order):
        group = (role_of(pod), is_active(pod))
        counts[group] += 1
        if counts[group] <= MAX_PODS_OF_A_ROLE:
            chosen.append(pod)
    return chosen


def _claims(pod: KubeObject) -> list[str]:
    volumes = pod["spec"].get("volumes", [])
    return [volume["persistentVolumeClaim"]["claimName"] for volume in volumes if "persistentVolumeClaim" in volume]
