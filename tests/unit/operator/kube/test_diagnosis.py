"""The reasons that keep a pod from running and that its containers' states do not give. The words are Kubernetes'."""

import pytest

from quartet_operator.kube.api import ApiError
from quartet_operator.kube.pod_events import PodEvents
from tests.unit.operator.kube.observations import NOW, ago, event, healthy, pod_of, status_of

DECODE = healthy().deployments[1]
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
NO_SECRET = 'MountVolume.SetUp failed for volume "api-keys" : secret "api-kyes" not found'
LOW_ON_DISK = "The node was low on resource: ephemeral-storage."
EVICTED = {"phase": "Failed", "reason": "Evicted", "message": LOW_ON_DISK + " "}


def degraded(*pods, events=()):
    """The reason and the message of Degraded, or None. The Events are those of the pod that is named `pod`."""
    condition = status_of(healthy(pods=list(pods), events={"pod": events})).condition("Degraded")
    return (condition.reason, condition.message) if condition.status == "True" else None


def unscheduled(age, *conditions):
    pod = pod_of(DECODE, age=age, conditions=list(conditions))
    del pod["spec"]["nodeName"]
    return pod


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([event("FailedMount", NO_SECRET, first=10)], "VolumeFailed"),
        ([event("FailedMount", NO_SECRET), event("FailedMount", "failed to sync cache", count=1)], "VolumeFailed"),
        ([event("FailedAttachVolume", "Multi-Attach error", last=60, count=1)], "VolumeFailed"),
        ([event("FailedCreatePodSandBox", "failed to assign an IP address")], "CannotStart"),
        ([event("SomethingNew", "Words."), event("Pulled", last=30, kind="Normal")], "CannotStart"),
    ],
)
def test_a_warning_that_stands_is_quoted(events, reason):
    assert degraded(pod_of(DECODE, age=60), events=events) == (reason, f"decode: {events[0]['message']}")


@pytest.mark.parametrize(
    "events",
    [
        [event("FailedMount", "failed to sync cache", first=30, last=28, count=2)],
        [event("FailedMount", NO_SECRET, first=5)],
        [event("FailedMount", NO_SECRET, last=30), event("Pulling", first=30, last=30, kind="Normal")],
        [event("FailedScheduling", "0/1 nodes are available"), event("DNSConfigForming", "Nameserver limits")],
    ],
)
def test_a_warning_that_is_brief_overcome_or_harmless_is_not(events):
    assert degraded(pod_of(DECODE, age=60), events=events) is None


def test_a_pod_that_no_scheduler_places_shows_after_a_while():
    gated = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated", "message": "It has gates."}
    assert degraded(unscheduled(5), unscheduled(5, gated)) is None
    assert degraded(unscheduled(60, gated)) == ("Unschedulable", "decode: It has gates.")
    assert "default-scheduler has not placed" in degraded(unscheduled(60))[1]
    no_disk = [event("ProvisioningFailed", "No capacity.")]
    assert degraded(unscheduled(60), events=no_disk) == ("VolumeFailed", "decode: No capacity.")


@pytest.mark.parametrize(
    ("condition", "words"),
    [({"message": "containers with unready status: [proxy]"}, "[proxy]"), ({}, "node-1 has stopped reporting")],
)
def test_a_pod_that_is_not_ready_although_its_container_is_shows(condition, words):
    def pod(seconds):
        not_ready = {"type": "Ready", "status": "False", "lastTransitionTime": ago(seconds), **condition}
        return pod_of(DECODE, age=999, conditions=[not_ready], containerStatuses=[{"name": "main", "ready": True}])

    assert degraded(pod(5)) is None
    reason, message = degraded(pod(60))
    assert reason == "PodNotReady"
    assert words in message


def test_a_wait_of_an_unknown_kind_is_passed_on():
    waiting = {"name": "main", "state": {"waiting": {"reason": "PostStartHookError", "message": "It failed."}}}
    assert degraded(pod_of(DECODE, containerStatuses=[waiting])) == ("CannotStart", "decode: It failed.")


def test_an_eviction_shows_until_it_is_made_up_for_and_a_repeated_one_for_longer():
    shown = ("Evicted", f"decode: {LOW_ON_DISK}")
    evicted = pod_of(DECODE, **EVICTED)
    assert degraded(evicted, pod_of(DECODE, "next")) == shown
    assert degraded(evicted, pod_of(DECODE, "next", **READY)) is None
    assert degraded(evicted, pod_of(DECODE, "earlier", **EVICTED), pod_of(DECODE, "next", **READY)) == shown
    assert degraded(pod_of(DECODE, age=3600, **EVICTED), pod_of(DECODE, "next")) is None


def test_an_evicted_pod_that_exited_cleanly_shows_and_a_deleted_one_does_not():
    pod = pod_of(DECODE, phase="Succeeded")
    assert degraded(pod, events=[event("Evicted", LOW_ON_DISK, count=1)]) == ("Evicted", f"decode: {LOW_ON_DISK}")
    pod["metadata"]["deletionTimestamp"] = ago(0)
    assert degraded(pod) is None


def test_a_quota_on_replica_sets_shows():
    observation = healthy()
    refusal = {"type": "Progressing", "reason": "ReplicaSetCreateError", "message": "exceeded quota"}
    observation.deployments[0]["status"]["conditions"] = [refusal]
    assert status_of(observation).condition("Degraded").message == "audio: exceeded quota"


class EventLister:
    def __init__(self, is_allowed=True):
        self.asked_for = []
        self._is_allowed = is_allowed

    async def list_objects(self, kind, namespace, labels, fields):
        if not self._is_allowed:
            raise ApiError(403, "events is forbidden")
        self.asked_for.append(fields["involvedObject.uid"])
        return [event("FailedMount")]


async def test_events_are_read_only_for_a_few_stuck_pods_and_not_in_every_pass():
    api = EventLister()
    reader = PodEvents(api)
    stuck = [pod_of(DECODE, f"stuck-{age}", age=age) for age in range(20, 70, 10)]
    pods = [*stuck, pod_of(DECODE, "new", age=1), pod_of(DECODE, "ready", age=999, **READY)]
    for now in (NOW, NOW + 1):
        assert (await reader.read(pods, now)).keys() == {"stuck-60", "stuck-50"}
    assert len(api.asked_for) == 2
    await reader.read(pods, NOW + 5)
    assert len(api.asked_for) == 4
    assert await PodEvents(EventLister(is_allowed=False)).read(stuck[:1], NOW) == {"stuck-20": []}
