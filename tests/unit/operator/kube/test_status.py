from dataclasses import replace

import pytest

from quartet_operator.health import GatewayView
from quartet_operator.kube.names import Owner
from quartet_operator.kube.objects import desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.kube.status import Observation, next_status, notices
from quartet_operator.kube.troubles import Trouble
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.status import Status
from quartet_server.contract.report import ModelReport, WorkerReport
from tests.unit.operator.specs import MODEL, resource

OWNER = Owner("demo", "team", "uid")
SPEC = validate(
    resource(models=[MODEL, {"name": "ears", "uri": "hf://org/ears"}], audio={}, decode={"tensorParallel": 2})
).spec

READY = ModelReport(state="ready")
FAILED = ModelReport(state="failed", error="No such repository.")


def pod(role, **status):
    metadata = {"name": role, "labels": OWNER.labels(role)}
    return {"metadata": metadata, "status": status or {"conditions": [{"type": "Ready", "status": "True"}]}}


def report(role, ears=READY, chat=READY, **fields):
    return WorkerReport(pod=role, role=role, stages=[], devices=[], models={"chat": chat, "ears": ears}, **fields)


def gateway(ears="ready", chat="ready", error=None):
    return GatewayView(pods=[], models={"chat": {"state": chat}, "ears": {"state": ears, "error": error}})


def healthy(**changes):
    deployments = [it for it in desired_objects(OWNER, SPEC, Images(), "token") if it["kind"] == "Deployment"]
    for deployment in deployments:
        deployment["metadata"]["generation"] = 1
        deployment["status"] = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
    pods = [pod("audio"), pod("decode"), pod("gateway")]
    return replace(Observation(OWNER, 3, SPEC, None, deployments, pods, [report("audio"), gateway()]), **changes)


def judge(seen, previous=None, now="noon"):
    return next_status(seen, previous or Status(), now)


def verdicts(status):
    return [(it.status, it.reason) for it in status.conditions]


def test_a_healthy_deployment_says_what_runs_where():
    status = judge(healthy())
    assert verdicts(status) == [("True", "Serving"), ("False", "Settled"), ("False", "AsExpected")]
    assert {it.observed_generation for it in status.conditions} == {3}
    assert (status.ready_pods, status.ready_models, status.url) == ("3/3", "2/2", "http://demo.team.svc/v1")
    assert [(it.name, it.stages, it.gpus_per_pod) for it in status.roles] == [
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
def test_one_model_in_trouble_leaves_the_others_serving(reports, state, cause):
    status = judge(healthy(reports=reports))
    assert [it.state for it in status.models] == ["Ready", state]
    assert status.holds("Ready")
    assert status.condition("Degraded").message == (f'Model "ears" failed on {cause}' if cause else "")


def test_ready_pods_with_no_model_are_not_ready():
    failed = [report("audio", FAILED, FAILED), gateway("failed", "failed")]
    assert verdicts(judge(healthy(reports=failed)))[0] == ("False", "ModelFailed")
    assert verdicts(judge(healthy(reports=[report("audio"), report("decode")])))[0] == ("False", "Loading")


def container(**fields):
    return {"containerStatuses": [{"name": "main", "image": "server:1", "ready": False, **fields}]}


def ended(code, **fields):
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
        (ended(78, message="a warning\nNo GPU is visible.\n"), "Refused", "decode: No GPU is visible."),
        (ended(137, reason="OOMKilled"), "OutOfMemory", "Raise decode.resources.limits.memory."),
        (ended(1, message="Traceback\nKeyError: 1"), "Crashed", "exited with code 1. KeyError: 1"),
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
    alone = judge(healthy(pods=[pod("audio"), stuck, stuck, pod("gateway")]))
    assert verdicts(alone)[::2] == [("False", reason), ("True", reason)]
    assert alone.condition("Degraded").message.endswith(message)
    assert "\n" not in alone.condition("Degraded").message
    beside_a_good_one = judge(healthy(pods=[*healthy().pods, stuck]))
    assert verdicts(beside_a_good_one)[::2] == [("True", "Serving"), ("True", reason)]


def test_a_crash_is_forgotten_once_the_pod_is_ready_or_on_its_way_out():
    recovered = pod("decode", **container(ready=True, lastState={"terminated": {"exitCode": 1}}))
    leaving = pod("decode", **ended(1))
    leaving["metadata"]["deletionTimestamp"] = "noon"
    assert not judge(healthy(pods=[recovered, leaving])).holds("Degraded")


def test_a_quota_and_a_rollout_show():
    seen = healthy()
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    seen.deployments[0]["status"] |= {"updatedReplicas": 0, "conditions": [failure]}
    assert verdicts(judge(seen)) == [("True", "Serving"), ("True", "RollingOut"), ("True", "PodsForbidden")]


def test_a_spec_that_was_not_applied_degrades_and_the_old_pods_serve():
    seen = healthy(spec=None, refusal=Trouble("InvalidSpec", "spec.x: unknown field"))
    assert verdicts(judge(seen, judge(healthy())))[::2] == [("True", "Serving"), ("True", "InvalidSpec")]


def test_only_a_change_moves_a_time_or_makes_an_event():
    first = judge(healthy())
    assert [it.reason for it in notices(Status(), first)] == ["Ready"]
    busy = ModelReport(state="ready", running=9, weight_bytes=5)
    assert judge(healthy(reports=[report("audio", busy), gateway()]), first, "later") == first
    degraded = judge(healthy(reports=[report("audio", FAILED), gateway("failed")]), first, "later")
    assert [it.last_transition_time for it in degraded.conditions] == ["noon", "noon", "later"]
    assert [(it.reason, it.warning) for it in notices(first, degraded)] == [("ModelFailed", True)]
    assert list(notices(degraded, degraded)) == []
    assert [it.reason for it in notices(degraded, first)] == ["Recovered"]


def test_a_workers_note_shows_without_degrading_anything():
    noted = ModelReport(state="ready", notes=["These sizes work: 1, 3."])
    status = judge(healthy(reports=[report("decode", chat=noted), report("decode", chat=noted), gateway()]))
    assert [model.notes for model in status.models] == [["decode: These sizes work: 1, 3."], None]
    assert not status.holds("Degraded")


@pytest.mark.parametrize(("lost", "ready"), [("prefill", True), ("decode", False)])
def test_a_ready_resource_stays_so_without_prefill_but_does_not_begin_so(lost, ready):
    spec = validate(resource(models=[MODEL], prefill={}, decode={})).spec
    deployments = [it for it in desired_objects(OWNER, spec, Images(), "token") if it["kind"] == "Deployment"]
    for deployment in deployments:
        deployment["metadata"]["generation"] = 1
    whole = healthy(spec=spec, deployments=deployments, pods=[pod(role) for role in ("prefill", "decode", "gateway")])
    without = replace(whole, pods=[it for it in whole.pods if it["metadata"]["name"] != lost])
    assert (judge(without).holds("Ready"), judge(without, judge(whole)).holds("Ready")) == (False, ready)


def test_a_download_shows_in_tenths():
    fetching = report("audio", ModelReport(state="loading", downloaded=0.47))
    assert judge(healthy(reports=[fetching, gateway("loading")])).models[1].message == "audio: Downloading, 40% done."
