"""The reconciler, with no more rights than the chart gives its service account."""

import os
from pathlib import Path

import aiohttp
import pytest
from kubernetes.aio import client

from quartet_operator.kube.api import KubeApi
from quartet_operator.kube.pods import Images, PodRules
from quartet_operator.kube.policies import NetworkPeers
from quartet_operator.kube.reconciler import Reconciler
from tests.cluster.kubectl import OPERATOR_NAMESPACE, Namespace
from tests.unit.operator.specs import resource


@pytest.fixture
async def api(namespace):
    address = namespace.kubectl("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}").stdout
    token = OPERATOR_NAMESPACE.kubectl("create", "token", "quartet-operator").stdout.strip()
    certificate = str(Path(os.environ["KUBECONFIG"]).with_name("apiserver.crt"))
    configuration = client.Configuration(host=address, ssl_ca_cert=certificate)
    async with client.ApiClient(configuration, "Authorization", f"Bearer {token}") as api_client:
        yield KubeApi(api_client)


async def test_a_pass_makes_the_children_and_leaves_to_a_quota_what_that_covers(api):
    team = Namespace("with-quota")
    team.create_restricted()
    team.kubectl("create", "quota", "disk", "--hard=requests.ephemeral-storage=1Gi")
    team.apply(resource("demo", device="cpu"))
    async with aiohttp.ClientSession() as http:
        reconciler = Reconciler(api, http, Images(), NetworkPeers(istio_ambient=True), team.name, "demo", PodRules())
        await reconciler(changed=True)

    [worker] = team.get("deployment", "demo-decode")["spec"]["template"]["spec"]["containers"]
    assert worker["resources"] == {"requests": {"cpu": "50m", "memory": "512Mi"}}
    assert len(team.get("networkpolicy", "demo-workers")["spec"]["ingress"]) == 3
    assert team.get("modeldeployment", "demo")["status"]["observedGeneration"] == 1
    assert await api.list_objects("Event", team.name, {}, fields={"reason": "Created"})
