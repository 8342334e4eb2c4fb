"""Whatever keeps a model from serving shows in the resource's status."""

from pathlib import Path

import openai
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.cluster.kubectl import KIND, run, until
from tests.cluster.resources import NOWHERE, parked
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource


@pytest.fixture
def gpus(team):
    """Eight for the scheduler to count, with no device behind them."""
    [node] = run("kubectl", "get", "nodes", "-o", "jsonpath={.items[*].metadata.name}").stdout.split()
    eight = {"nvidia.com/gpu": "8"}
    team.patch("node", node, {"status": {"capacity": eight, "allocatable": eight}}, "--subresource=status")


def test_gpus_follow_from_the_ranks_and_too_many_show(team, create, gpus):
    decode = {"tensorParallel": 2, "dataParallel": 2}
    name = create(resource("ranks", decode=decode, gateway={"podTemplate": NOWHERE}))
    [pod] = until(lambda: [it for it in team.find("pods", name, "decode") if it["spec"].get("nodeName")])
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    refused = until(lambda: (it := team.condition(name, "Degraded")).get("reason") == "Refused" and it)
    assert refused["message"].splitlines()[0].startswith("decode: ")
    assert "CUDA" in refused["message"]
    assert team.get(KIND, name)["status"]["roles"][0]["gpusPerPod"] == 4

    team.change(name, decode={"tensorParallel": 8})
    assert team.degraded_by(name, "Insufficient nvidia.com/gpu")["reason"] == "Unschedulable"
    assert team.condition(name, "Ready")["status"] == "False"
    until(lambda: any("Insufficient" in text for kind, _, text in team.events(name) if kind == "Warning"))


def test_a_misspelt_override_is_reported_and_changes_nothing(team, create):
    name = create(parked("misspelt"))
    team.degraded_by(name, "decode: ")
    before = team.get("configmap", "misspelt-decode")
    team.change(name, decode={"maxBatchSize": 2, "podTemplate": {"spec": {"nodeSelecter": {"a": "b"}}}})
    assert team.degraded_by(name, "nodeSelecter")["reason"] == "InvalidSpec"
    assert team.get("configmap", "misspelt-decode") == before

    team.change(name, decode={"podTemplate": None})
    until(lambda: team.condition(name, "Degraded").get("reason") == "Unschedulable")
    assert team.get("configmap", "misspelt-decode")["data"] != before["data"]


def test_pods_that_the_namespace_forbids_show(team, create):
    name = create(parked("forbidden", decode={"podTemplate": {"spec": {"hostPID": True}}}))
    assert team.degraded_by(name, "violates PodSecurity")["reason"] == "PodsForbidden"


def test_a_model_on_a_claim_serves_beside_those_that_cannot_load(team, create):
    """Also under a user id that no image knows, and behind a Service that has the name of our variables' prefix."""
    folder = f"models--{SMOLLM.replace('/', '--')}"
    snapshot = f"pvc://models/{folder}/snapshots/{Path(HF_HUB_CACHE, folder, 'refs/main').read_text()}"
    models = [
        {"name": "chat", "uri": snapshot},
        {"name": "absent", "uri": "pvc://models/nothing-here"},
        {"name": "garbled", "uri": snapshot, "chatTemplate": "{% for"},
    ]
    user = {"spec": {"securityContext": {"runAsUser": 1000870000, "runAsGroup": 0}}}
    name = create(resource("quartet", device="cpu", models=models, podTemplate=user))
    team.wait_ready(name)
    team.degraded_by(name, 'Model "garbled" failed on gateway')
    degraded = team.degraded_by(name, 'Model "absent" failed on decode: There is no folder /models/models/nothing-here')
    assert degraded["reason"] == "ModelFailed"
    assert [it["state"] for it in team.get(KIND, name)["status"]["models"]] == ["Ready", "Failed", "Failed"]

    script = "import os; print(os.getuid(), [name for name in os.environ if name.startswith('QUARTET_PORT')])"
    assert team.python("quartet-decode", script) == "1000870000 []"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with team.client(name) as client:
        reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        with pytest.raises(openai.InternalServerError, match="nothing-here"):
            client.chat.completions.create(model="absent", messages=messages)
