"""Under steady streams, nothing that replaces a pod fails a request or changes an answer."""

import pytest

from scripts.demo import drawing
from tests.cluster.kubectl import KIND, run, until
from tests.cluster.test_answers import image
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

# The pods hold a GPU as far as the scheduler knows, and compute on the CPU.
ON_THE_CPU = (
    "sed s/cuda/cpu/ /etc/quartet/settings.json >/tmp/s && exec python -m quartet_server.worker --settings /tmp/s"
)


def pods(team, name):
    return {it["metadata"]["name"] for it in team.find("pods", name)}


def settled(team, name):
    until(lambda: team.condition(name, "Progressing").get("status") == "False", seconds=300)


@pytest.mark.long
def test_every_role_the_gateway_and_the_operator_are_replaced(release, team, assistant, toolbox):
    settled(team, assistant)
    before = pods(team, assistant)
    with toolbox.streams(assistant, [image(drawing()), {"type": "text", "text": "Describe this."}]):
        release.namespace.kubectl("delete", "pods", "-l", "app.kubernetes.io/name=quartet-operator")
        team.change(assistant, decode={"dataParallel": 2})
        until(lambda: pods(team, assistant) - before)
        release.install(values="images.pullPolicy=Never")  # in the middle of that rollout, and for every pod
        until(lambda: not pods(team, assistant) & before, seconds=300)
        settled(team, assistant)
        until(lambda: len(pods(team, assistant)) == len(before))
    assert team.condition(assistant, "Degraded")["status"] == "False"
    assert {it["spec"]["containers"][0]["imagePullPolicy"] for it in team.find("pods", assistant)} == {"Never"}
    assert {it.labels["group"] for it in team.samples(assistant, "decode") if it.name == "quartet_weight_bytes"} == {
        "0",
        "1",
    }


def test_with_no_spare_gpu_a_bad_version_gives_way_and_a_good_one_finishes(team, create, toolbox):
    [node] = run("kubectl", "get", "nodes", "-o", "jsonpath={.items[*].metadata.name}").stdout.split()
    one = {"example.com/gpu": "1"}
    team.patch("node", node, {"status": {"capacity": one, "allocatable": one}}, "--subresource=status")
    decode = {"podTemplate": {"spec": {"containers": [{"name": "main", "command": ["sh", "-c", ON_THE_CPU]}]}}}
    hub, chat = {"cacheClaim": "models", "offline": True}, {"name": "chat", "uri": f"hf://{SMOLLM}"}
    team.wait_ready(
        name := create(resource("tight", models=[chat], hub=hub, gpuResourceName="example.com/gpu", decode=decode))
    )
    commit = until(lambda: team.get(KIND, name)["status"]["models"][0].get("commit"))
    settled(team, name)

    with toolbox.streams(name, "Tell a story."):
        team.change(name, models=[chat | {"uri": f"hf://{SMOLLM}@no-such-branch"}])
        assert "no-such-branch" in team.degraded_by(name, "last good version")["message"]
        settled(team, name)
        assert [team.condition(name, it)["reason"] for it in ("Ready", "Degraded")] == ["Serving", "RolledBack"]

        [old] = team.find("pods", name, "decode")
        team.change(name, models=[chat | {"uri": f"hf://{SMOLLM}@{commit}"}])
        until(lambda: old["metadata"]["name"] not in pods(team, name))
        settled(team, name)
    assert team.condition(name, "Degraded")["status"] == "False"
