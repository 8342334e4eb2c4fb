"""Resources whose workers have no pod: those that are suspended, and those that have scaled to zero."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.kubectl import KIND, until
from tests.cluster.resources import OFFLINE_HUB, UNSCHEDULABLE_TEMPLATE, unschedulable
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

CHAT = {"name": "chat", "uri": f"hf://{SMOLLM}"}
AT_ZERO = {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}


@pytest.fixture
def create_asleep(namespace, create):
    """Gives a function that creates a resource with decode at zero, and returns its name once its version is good."""

    def create_asleep(name, **spec):
        create(resource(name, **{"device": "cpu", "models": [CHAT], "hub": OFFLINE_HUB, "decode": AT_ZERO} | spec))
        namespace.wait_ready(name)
        until(lambda: "good" in stored_rollout(namespace, name))
        return name

    return create_asleep


def stored_rollout(namespace, name):
    return json.loads(base64.b64decode(namespace.get("secret", f"{name}-worker-token")["data"]["rollout"]))


def replicas(namespace, name, role):
    return namespace.get("deployment", f"{name}-{role}")["spec"]["replicas"]


def ask(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
    return reply.choices[0].message.content


def test_a_suspended_resource_has_no_pod_and_comes_back_as_it_was(namespace, create):
    name = create(unschedulable("paused", decode={"replicas": 2}, visual={"autoscaling": {"external": True}}))
    until(lambda: len(namespace.pod_names(name)) == 4)
    rollout = stored_rollout(namespace, name)

    namespace.change(name, suspend=True)
    until(lambda: namespace.condition(name, "Progressing").get("reason") == "Suspended")
    assert namespace.pod_names(name) == set()
    assert namespace.condition(name, "Ready")["reason"] == "Suspended"
    assert namespace.condition(name, "Degraded")["status"] == "False"

    namespace.change(name, suspend=False)
    until(lambda: [replicas(namespace, name, role) for role in ("visual", "decode", "gateway")] == [1, 2, 1])
    assert stored_rollout(namespace, name) == rollout


def test_a_stopping_gateways_request_wakes_decode_and_is_answered_once_a_bad_uri_is_rolled_back(
    namespace, create_asleep
):
    name = create_asleep("sleeper")
    good = stored_rollout(namespace, name)["good"]
    namespace.change(name, models=[CHAT | {"uri": f"hf://{SMOLLM}@no-such-branch"}])
    until(lambda: "proven_pods" in stored_rollout(namespace, name))  # all that can be tried at zero has been
    assert stored_rollout(namespace, name)["good"] == good
    assert replicas(namespace, name, "decode") == 0

    [gateway] = namespace.find("pods", name, "gateway")
    with namespace.client(name) as client:  # the forwarded port stays with this pod
        client.models.list()
        namespace.kubectl("delete", "pod", gateway["metadata"]["name"], "--wait=false")
        assert "Paris" in ask(client)
    assert namespace.wait_degraded(name, "no-such-branch")["reason"] == "RolledBack"


def test_the_gateway_scales_with_its_open_requests(namespace, create_asleep):
    autoscaling = {"maxReplicas": 2, "targetRequests": 1, "scaleDownDelay": "3s"}
    never_wakes = AT_ZERO | {"podTemplate": UNSCHEDULABLE_TEMPLATE}
    name = create_asleep("crowded", decode=never_wakes, gateway={"autoscaling": autoscaling})
    assert replicas(namespace, name, "gateway") == 1
    with ThreadPoolExecutor(3) as threads, namespace.client(name) as client:
        for _ in range(3):
            threads.submit(ask, client)  # held until the forwarded port is closed
        until(lambda: replicas(namespace, name, "gateway") == 2)
    until(lambda: replicas(namespace, name, "gateway") == 1)


@pytest.mark.long
def test_an_image_that_is_missing_is_given_time_and_a_suspension_keeps_the_rollback(namespace, create_asleep):
    name = create_asleep("patient", rolloutTimeout="15s")
    good = stored_rollout(namespace, name)["good"]
    missing = {"name": "main", "image": "localhost/no-such-image:1", "imagePullPolicy": "Never"}
    namespace.change(name, gateway={"podTemplate": {"spec": {"containers": [missing]}}})
    cause = namespace.wait_degraded(name, "last good version")["message"]
    assert "rolloutTimeout" in cause  # so the first error did not end the trial
    assert "no-such-image" in cause

    namespace.change(name, suspend=True)
    until(lambda: not namespace.pod_names(name))
    namespace.change(name, suspend=False)
    until(lambda: namespace.condition(name, "Ready").get("status") == "True")
    assert stored_rollout(namespace, name)["current"] == good
    assert namespace.get(KIND, name)["spec"]["gateway"]["podTemplate"]["spec"]["containers"] == [missing]
