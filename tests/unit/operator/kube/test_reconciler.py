"""Whole passes of the reconciler, over an API server in memory and pods that answer on a real socket."""

import base64
import copy
import json
import socket

import aiohttp
import pytest
from aiohttp import web

from quartet_operator.kube import pod_reports
from quartet_operator.kube.api import ApiError
from quartet_operator.kube.pods import Images, PodRules
from quartet_operator.kube.reconciler import Reconciler
from quartet_server.contract.report import ModelReport
from tests.unit.operator.kube.observations import ago, pod_of, report
from tests.unit.operator.specs import resource

READY = [{"type": "Ready", "status": "True"}]
AT_ZERO = {"autoscaling": {"minReplicas": 0, "maxReplicas": 2}}


class Cluster:
    """Stores what the reconciler applies. Pods are added by the test, and all answer from one server."""

    def __init__(self):
        self.resource = resource("demo", device="cpu")
        self.resource["metadata"] |= {"uid": "uid", "generation": 1}
        self.objects = {}
        self.pods = []
        self.forbidden_kinds = set()
        self.answers = {"/status": {"pods": [], "models": {}}}
        self.reconciler = None

    async def change(self, **spec):
        self.resource["spec"] |= spec
        self.resource["metadata"]["generation"] += 1
        await self.settle()

    async def settle(self):
        while await self.reconciler(changed=True) == 0:
            pass

    def add_pod(self, role, address="127.0.0.1", **status):
        pod = pod_of(self.objects["Deployment", f"demo-{role}"], role, podIP=address, phase="Running", **status)
        self.pods.append(pod)
        return pod

    def replicas(self, role):
        return self.objects["Deployment", f"demo-{role}"]["spec"].get("replicas")

    def stored_rollout(self):
        return json.loads(base64.b64decode(self.objects["Secret", "demo-worker-token"]["data"]["rollout"]))

    async def get(self, kind, namespace, name):
        return copy.deepcopy(self.resource if kind == "ModelDeployment" else self.objects.get((kind, name)))

    async def list_objects(self, kind, namespace, labels):
        if kind in self.forbidden_kinds:
            raise ApiError(403, "forbidden")
        return self.pods if kind == "Pod" else [child for child in self.objects.values() if child["kind"] == kind]

    async def apply(self, body, subresource="", dry_run=False):
        if subresource:
            self.resource["status"] = body["status"]
            return self.resource
        stored = body | {"metadata": body["metadata"] | {"generation": 1, "resourceVersion": "1"}}
        if not dry_run:
            self.objects[body["kind"], body["metadata"]["name"]] = stored
        return stored

    async def create(self, body):
        assert body["kind"] == "Event"


@pytest.fixture
async def cluster(monkeypatch):
    cluster = Cluster()

    async def answer(request):
        return web.json_response(cluster.answers[request.path])

    app = web.Application()
    app.router.add_get("/{path}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    if socket.has_dualstack_ipv6():
        await web.TCPSite(runner, "::1", port).start()
    monkeypatch.setattr(pod_reports, "PORT", port)
    async with aiohttp.ClientSession() as http:
        cluster.reconciler = Reconciler(cluster, http, Images(), None, "team", "demo", PodRules())
        yield cluster
    await runner.cleanup()


IPV6 = pytest.param("::1", marks=pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="There is no IPv6."))


@pytest.mark.parametrize("address", ["127.0.0.1", IPV6])
async def test_a_request_that_a_stopping_gateway_holds_wakes_its_role(cluster, address):
    await cluster.change(decode=AT_ZERO)
    cluster.add_pod("gateway", address)["metadata"]["deletionTimestamp"] = ago(0)
    await cluster.settle()
    assert cluster.replicas("decode") == 0
    cluster.answers["/status"]["wanted"] = ["decode"]
    await cluster.settle()
    assert cluster.replicas("decode") == 1


async def test_a_pod_that_is_downloading_is_kept_although_no_request_wants_it(cluster):
    await cluster.change(decode=AT_ZERO)
    cluster.add_pod("decode")
    cluster.answers["/report"] = report("decode", ModelReport(state="loading", downloaded_bytes=5)).model_dump()
    await cluster.settle()
    assert cluster.replicas("decode") == 1


async def test_the_gateway_is_scaled_by_its_open_requests(cluster):
    await cluster.change(gateway={"autoscaling": {"maxReplicas": 4, "targetRequests": 10}})
    cluster.add_pod("gateway", conditions=READY)
    cluster.answers["/status"]["open_requests"] = 25
    await cluster.settle()
    assert cluster.replicas("gateway") == 1
    await cluster.settle()
    assert cluster.replicas("gateway") == 3


async def test_a_suspension_stops_every_pod_whatever_is_wanted_and_whatever_the_spec(cluster):
    await cluster.change(decode=AT_ZERO, visual={"replicas": 2})
    version = cluster.stored_rollout()["current"]
    cluster.add_pod("gateway", conditions=READY)
    cluster.answers["/status"]["wanted"] = ["decode"]
    roles = ("visual", "decode", "gateway")

    await cluster.change(suspend=True)
    assert [cluster.replicas(role) for role in roles] == [0, 0, 0]
    assert cluster.stored_rollout()["current"] == version
    await cluster.change(suspend=False)
    assert [cluster.replicas(role) for role in roles] == [2, 1, 1]

    await cluster.change(suspend=True, podTemplate={"spec": {"containers": "none"}})
    assert [cluster.replicas(role) for role in roles] == [0, 0, 0]
    reasons = [condition["reason"] for condition in cluster.resource["status"]["conditions"]]
    assert reasons == ["Suspended", "Suspending", "InvalidSpec"]


async def test_default_requests_follow_the_namespaces_rules_and_are_left_out_if_those_cannot_be_read(cluster):
    async def requested():
        await cluster.settle()
        [container] = cluster.objects["Deployment", "demo-decode"]["spec"]["template"]["spec"]["containers"]
        return set(container["resources"].get("requests", {}))

    assert await requested() == {"cpu", "memory", "ephemeral-storage"}
    cluster.objects["ResourceQuota", "disk"] = {"kind": "ResourceQuota", "spec": {"hard": {"ephemeral-storage": "1Gi"}}}
    cluster.objects["LimitRange", "cpu"] = {"kind": "LimitRange", "spec": {"limits": [{"min": {"cpu": "1"}}]}}
    assert await requested() == {"memory"}
    cluster.forbidden_kinds = {"LimitRange"}
    assert await requested() == set()
