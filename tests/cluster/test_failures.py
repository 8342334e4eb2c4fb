"""Whatever keeps a model from serving shows in the resource's status."""

from pathlib import Path

import openai
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.cluster.kubectl import KIND, advertise_on_node, until
from tests.cluster.resources import UNSCHEDULABLE_TEMPLATE, unschedulable
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource


def test_gpus_follow_from_the_ranks_and_too_many_show(namespace, create):
    advertise_on_node("nvidia.com/gpu", 8)
    decode = {"tensorParallel": 2, "dataParallel": 2}
    name = create(resource("ranks", decode=decode, gateway={"podTemplate": UNSCHEDULABLE_TEMPLATE}))
    [pod] = until(lambda: [pod for pod in namespace.find("pods", name, "decode") if pod["spec"].get("nodeName")])
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}

    def refusal():
        condition = namespace.condition(name, "Degraded")
        return condition if condition.get("reason") == "Refused" else None

    refused = until(refusal)
    assert refused["message"].splitlines()[0].startswith("decode: ")
    assert "CUDA" in refused["message"]
    assert namespace.get(KIND, name)["status"]["roles"][0]["gpusPerPod"] == 4

    namespace.change(name, decode={"tensorParallel": 8})
    assert namespace.wait_degraded(name, "Insufficient nvidia.com/gpu")["reason"] == "Unschedulable"
    assert namespace.condition(name, "Ready")["status"] == "False"
    until(lambda: any("Insufficient" in event.message for event in namespace.events(name) if event.type == "Warning"))


def test_a_misspelt_override_is_reported_and_changes_nothing(namespace, create):
    name = create(unschedulable("misspelt"))
    namespace.wait_degraded(name, "decode: ")
    before = namespace.get("configmap", "misspelt-decode")
    namespace.change(name, decode={"maxBatchSize": 2, "podTemplate": {"spec": {"nodeSelecter": {"a": "b"}}}})
    assert namespace.wait_degraded(name, "nodeSelecter")["reason"] == "InvalidSpec"
    assert namespace.get("configmap", "misspelt-decode") == before

    namespace.change(name, decode={"podTemplate": None})
    until(lambda: namespace.condition(name, "Degraded").get("reason") == "Unschedulable")
    assert namespace.get("configmap", "misspelt-decode")["data"] != before["data"]


def test_pods_that_the_namespace_forbids_show(namespace, create):
    name = create(unschedulable("forbidden", decode={"podTemplate": {"spec": {"hostPID": True}}}))
    assert namespace.wait_degraded(name, "violates PodSecurity")["reason"] == "PodsForbidden"


def test_a_misspelt_secret_and_a_claim_that_cannot_be_mounted_show(namespace, create):
    storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    missing_folder = {"path": "/no-such-folder", "type": "Directory"}
    volume = {"kind": "PersistentVolume", "spec": storage | {"capacity": size, "hostPath": missing_folder}}
    claim = {"kind": "PersistentVolumeClaim", "spec": storage | {"volumeName": "lost", "resources": {"requests": size}}}
    namespace.apply(*(part | {"apiVersion": "v1", "metadata": {"name": "lost"}} for part in (volume, claim)))
    try:
        models = [{"name": "chat", "uri": "pvc://lost/chat"}]
        name = create(resource("unmounted", device="cpu", models=models, gateway={"apiKeySecret": "api-kyes"}))
        namespace.wait_degraded(name, 'secret "api-kyes" not found')
        assert namespace.wait_degraded(name, "/no-such-folder is not a directory")["reason"] == "VolumeFailed"
    finally:
        namespace.kubectl("delete", "pvc/lost", "pv/lost", "--wait=false")


def test_an_evicted_pod_shows(namespace, create):
    """The test writes the status that a kubelet would, since it cannot fill the node's disk."""
    name = create(unschedulable("evicted"))
    [pod] = until(lambda: namespace.find("pods", name, "decode"))
    words = "The node was low on resource: ephemeral-storage."
    status = {"phase": "Failed", "reason": "Evicted", "message": words}
    namespace.patch("pod", pod["metadata"]["name"], {"status": status}, "--subresource=status")
    assert namespace.wait_degraded(name, f"decode: {words}")["reason"] == "Evicted"


def test_a_model_on_a_claim_serves_beside_those_that_cannot_load(namespace, create):
    """The pods run under a user id that no image knows, behind a Service that is named as our variables' prefix."""
    folder = f"models--{SMOLLM.replace('/', '--')}"
    snapshot = f"pvc://models/{folder}/snapshots/{Path(HF_HUB_CACHE, folder, 'refs/main').read_text()}"
    models = [
        {"name": "chat", "uri": snapshot},
        {"name": "absent", "uri": "pvc://models/nothing-here"},
        {"name": "garbled", "uri": snapshot, "chatTemplate": "{% for"},
    ]
    unknown_user = {"spec": {"securityContext": {"runAsUser": 1000870000, "runAsGroup": 0}}}
    name = create(resource("quartet", device="cpu", models=models, podTemplate=unknown_user))
    namespace.wait_ready(name)
    namespace.wait_degraded(name, 'Model "garbled" failed on gateway')
    degraded = namespace.wait_degraded(
        name, 'Model "absent" failed on decode: There is no folder /models/models/nothing-here'
    )
    assert degraded["reason"] == "ModelFailed"
    assert [model["state"] for model in namespace.get(KIND, name)["status"]["models"]] == ["Ready", "Failed", "Failed"]

    script = "import os; print(os.getuid(), [name for name in os.environ if name.startswith('QUARTET_PORT')])"
    assert namespace.python("quartet-decode", script) == "1000870000 []"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with namespace.client(name) as client:
        reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        with pytest.raises(openai.InternalServerError, match="nothing-here"):
            client.chat.completions.create(model="absent", messages=messages)
