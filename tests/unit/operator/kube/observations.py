"""Builds what the reconciler would observe of a resource with two models, an audio role and a decode role."""

from dataclasses import replace
from datetime import UTC, datetime

from quartet_operator.health import GatewayView
from quartet_operator.kube.names import Owner
from quartet_operator.kube.objects import desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.kube.status import Observation, next_status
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
ROLLED_OUT = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
NOW = 1_800_000_000


def ago(seconds):
    """The timestamp of a moment before every observation's."""
    return datetime.fromtimestamp(NOW - seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def deployments_of(spec, images, status, context=None):
    """The spec's Deployments as the API server would give them, each with this status."""
    objects = desired_objects(OWNER, spec, images, "token", context)
    return [
        child | {"metadata": child["metadata"] | {"generation": 1}, "status": dict(status)}
        for child in objects
        if child["kind"] == "Deployment"
    ]


def pod(role, **status):
    """A pod with this status, or a ready one."""
    metadata = {"name": role, "labels": OWNER.labels(role)}
    return {"metadata": metadata, "status": status or {"conditions": [{"type": "Ready", "status": "True"}]}}


def pod_of(deployment, name="pod", age=5, **status):
    """A pod from the Deployment's template. It has had a node since it was made, unless `status` has conditions."""
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"name": name, "uid": name, "namespace": "team", "creationTimestamp": ago(age)}
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": ago(age)}
    return {
        "metadata": metadata,
        "spec": template["spec"] | {"nodeName": "node-1", "schedulerName": "default-scheduler"},
        "status": {"phase": "Pending", "conditions": [scheduled], **status},
    }


def event(reason, message="", first=60, last=0, count=5, kind="Warning"):
    """An Event that first happened `first` seconds ago, and last `last` seconds ago."""
    times = {"metadata": {"creationTimestamp": ago(first)}, "lastTimestamp": ago(last)}
    return times | {"type": kind, "reason": reason, "message": message, "count": count}


def report(role, ears=READY, chat=READY, **fields):
    return WorkerReport(pod=role, role=role, stages=[], devices=[], models={"chat": chat, "ears": ears}, **fields)


def gateway(ears="ready", chat="ready", error=None):
    return GatewayView(pods=[], models={"chat": {"state": chat}, "ears": {"state": ears, "error": error}})


def healthy(**changes):
    """An observation in which all is well, except for these changes."""
    observation = Observation(
        owner=OWNER,
        generation=3,
        spec=SPEC,
        spec_failure=None,
        deployments=deployments_of(SPEC, Images(), ROLLED_OUT),
        pods=[pod("audio"), pod("decode"), pod("gateway")],
        reports=[report("audio"), gateway()],
        time=NOW,
    )
    return replace(observation, **changes)


def status_of(observation, previous=None, now="noon"):
    return next_status(observation, previous or Status(), now)
