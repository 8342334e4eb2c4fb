"""The status and the Events that follow from what the reconciler observes."""

from dataclasses import replace

import pytest

from quartet_operator.health import GatewayView, model_statuses
from quartet_operator.kube.diagnosis import PodFailure
from quartet_operator.kube.pods import Images
from quartet_operator.kube.status import status_notices
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.status import Status
from quartet_server.contract.report import ModelReport
from tests.unit.operator.kube.observations import FAILED, deployments_of, gateway, healthy, pod, report, status_of
from tests.unit.operator.specs import MODEL, resource


def verdicts(status):
    """The status and the reason of Ready, Progressing and Degraded, in that order."""
    return [(condition.status, condition.reason) for condition in status.conditions]


def test_a_healthy_deployment_says_what_runs_where():
    status = status_of(healthy())
    assert verdicts(status) == [("True", "Serving"), ("False", "Settled"), ("False", "AsExpected")]
    assert {condition.observed_generation for condition in status.conditions} == {3}
    assert status.ready_pods == "3/3"
    assert status.ready_models == "2/2"
    assert status.url == "http://demo.team.svc/v1"
    assert [(role.name, role.stages, role.gpus_per_pod) for role in status.roles] == [
        ("audio", ["audio"], 1),
        ("decode", ["visual", "prefill", "decode"], 2),
        ("gateway", [], 0),
    ]


@pytest.mark.parametrize(
    ("reports", "state", "cause"),
    [
        ([report("audio", FAILED), gateway("failed")], "Failed", "audio: No such repository."),
        ([report("audio", FAILED), gateway("loading")], "Failed", "audio: No such repository."),
        ([report("audio", FAILED), report("audio"), gateway()], "Ready", "audio: No such repository."),
        ([report("audio"), gateway("failed", error="Bad template.")], "Failed", "gateway: Bad template."),
        ([report("decode"), gateway("unavailable", error="No audio pod.")], "Pending", None),
        ([report("audio", FAILED, draining=True), report("audio"), gateway()], "Ready", None),
    ],
)
def test_one_failing_model_leaves_the_others_serving(reports, state, cause):
    status = status_of(healthy(reports=reports))
    assert [model.state for model in status.models] == ["Ready", state]
    assert status.holds("Ready")
    assert status.condition("Degraded").message == (f'Model "ears" failed on {cause}' if cause else "")


def test_ready_pods_with_no_model_are_not_ready():
    failed = [report("audio", FAILED, FAILED), gateway("failed", "failed")]
    assert verdicts(status_of(healthy(reports=failed)))[0] == ("False", "ModelFailed")
    assert verdicts(status_of(healthy(reports=[report("audio"), report("decode")])))[0] == ("False", "Loading")


def container(**fields):
    return {"containerStatuses": [{"name": "main", "image": "server:1", "ready": False, **fields}]}


def crash_looping(code, **fields):
    return container(
        state={"waiting": {"reason": "CrashLoopBackOff"}}, lastState={"terminated": {"exitCode": code, **fields}}
    )


@pytest.mark.parametrize(
    ("pod_status", "reason", "message"),
    [
        (
            {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient cpu."}]},
            "Unschedulable",
            "decode: Insufficient cpu.",
        ),
        (crash_looping(78, message="a warning\nNo GPU is visible.\n"), "Refused", "decode: No GPU is visible."),
        (crash_looping(137, reason="OOMKilled"), "OutOfMemory", "Raise decode.resources.limits.memory."),
        (crash_looping(1, message="Traceback\nKeyError: 1"), "Crashed", "exited with code 1. KeyError: 1"),
        (
            container(state={"waiting": {"reason": "ImagePullBackOff", "message": "denied"}}),
            "ImagePullFailed",
            "server:1 cannot be pulled: denied",
        ),
        (
            container(state={"waiting": {"reason": "CreateContainerConfigError", "message": 'secret "hf" not found'}}),
            "CannotStart",
            'decode: secret "hf" not found',
        ),
    ],
)
def test_a_pod_that_does_not_run_shows_its_cause(pod_status, reason, message):
    stuck = pod("decode", **pod_status)
    alone = status_of(healthy(pods=[pod("audio"), stuck, stuck, pod("gateway")]))
    assert verdicts(alone)[::2] == [("False", reason), ("True", reason)]
    assert alone.condition("Degraded").message.endswith(message)
    assert "\n" not in alone.condition("Degraded").message
    beside_a_good_one = status_of(healthy(pods=[*healthy().pods, stuck]))
    assert verdicts(beside_a_good_one)[::2] == [("True", "Serving"), ("True", reason)]


def test_a_crash_is_forgotten_once_the_pod_is_ready_or_on_its_way_out():
    recovered = pod("decode", **container(ready=True, lastState={"terminated": {"exitCode": 1}}))
    leaving = pod("decode", **crash_looping(1))
    leaving["metadata"]["deletionTimestamp"] = "noon"
    assert not status_of(healthy(pods=[recovered, leaving])).holds("Degraded")


def test_a_quota_and_a_rollout_show():
    observation = healthy()
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    observation.deployments[0]["status"] |= {"updatedReplicas": 0, "conditions": [failure]}
    assert verdicts(status_of(observation)) == [("True", "Serving"), ("True", "RollingOut"), ("True", "PodsForbidden")]


def test_a_spec_that_was_not_applied_degrades_and_the_old_pods_serve():
    observation = healthy(spec=None, spec_failure=PodFailure("InvalidSpec", "spec.x: unknown field"))
    assert verdicts(status_of(observation, status_of(healthy())))[::2] == [("True", "Serving"), ("True", "InvalidSpec")]


def test_only_a_change_moves_a_time_or_makes_an_event():
    first = status_of(healthy())
    assert [notice.reason for notice in status_notices(Status(), first)] == ["Ready"]
    busy = ModelReport(state="ready", running=9, weight_bytes=5)
    assert status_of(healthy(reports=[report("audio", busy), gateway()]), first, "later") == first
    degraded = status_of(healthy(reports=[report("audio", FAILED), gateway("failed")]), first, "later")
    assert [condition.last_transition_time for condition in degraded.conditions] == ["noon", "noon", "later"]
    assert [(notice.reason, notice.warning) for notice in status_notices(first, degraded)] == [("ModelFailed", True)]
    assert list(status_notices(degraded, degraded)) == []
    assert [notice.reason for notice in status_notices(degraded, first)] == ["Recovered"]


def test_a_workers_note_shows_without_degrading_anything():
    noted = ModelReport(state="ready", notes=["These sizes work: 1, 3."])
    status = status_of(healthy(reports=[report("decode", chat=noted), report("decode", chat=noted), gateway()]))
    assert [model.notes for model in status.models] == [["decode: These sizes work: 1, 3."], None]
    assert not status.holds("Degraded")


def test_a_gateways_note_shows_too():
    view = GatewayView(pods=[], models={"chat": {"state": "ready", "notes": ["Its checkpoint recommends top_k 20."]}})
    (model,) = model_statuses(["chat"], [], [view, view])
    assert model.notes == ["gateway: Its checkpoint recommends top_k 20."]


@pytest.mark.parametrize(("lost", "ready"), [("prefill", True), ("decode", False)])
def test_a_ready_resource_stays_so_without_prefill_but_does_not_begin_so(lost, ready):
    spec = validate(resource(models=[MODEL], prefill={}, decode={})).spec
    deployments = deployments_of(spec, Images(), status={})
    roles = ("prefill", "decode", "gateway")
    whole = healthy(spec=spec, deployments=deployments, pods=[pod(role) for role in roles])
    without = replace(whole, pods=[pod(role) for role in roles if role != lost])
    assert not status_of(without).holds("Ready")
    assert status_of(without, previous=status_of(whole)).holds("Ready") == ready


def test_a_download_shows_in_tenths():
    fetching = report("audio", ModelReport(state="loading", downloaded=0.47))
    status = status_of(healthy(reports=[fetching, gateway("loading")]))
    assert status.models[1].message == "audio: Downloading, 40% done."


def test_a_suspended_resource_says_so_and_is_not_degraded():
    serving = status_of(healthy())
    spec = healthy().spec.model_copy(update={"suspend": True})
    deployments = deployments_of(spec, Images(), {"observedGeneration": 1})
    last_pods = healthy(spec=spec, deployments=deployments, pods=[pod("decode", **crash_looping(1))])
    stopping = status_of(last_pods, serving)
    stopped = status_of(replace(last_pods, pods=[], reports=[]), stopping)
    assert verdicts(stopping) == [("False", "Suspended"), ("True", "Suspending"), ("False", "AsExpected")]
    assert verdicts(stopped) == [("False", "Suspended"), ("False", "Suspended"), ("False", "AsExpected")]
    assert stopped.ready_pods == "0/0"
    assert stopping.ready_models == "0/2"
    assert [(notice.reason, notice.warning) for notice in status_notices(serving, stopping)] == [("Suspended", False)]
    assert list(status_notices(stopping, stopped)) == []
    assert [notice.reason for notice in status_notices(stopped, serving)] == ["Resumed", "Ready"]
