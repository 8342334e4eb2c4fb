"""The operator keeps a resource's objects as its spec says."""

import pytest

from tests.cluster.kubectl import KIND, until
from tests.cluster.resources import parked


def settled(team, name):
    until(lambda: team.condition(name, "Degraded").get("reason") == "Unschedulable")
    return name


def test_deleted_children_come_back_and_the_token_is_the_same(team, create):
    name = settled(team, create(parked("deleted")))
    children = [("secret", "-worker-token"), ("configmap", "-decode"), ("service", ""), ("deployment", "-decode")]
    before = [team.get(kind, name + suffix) for kind, suffix in children]
    team.kubectl("delete", *(f"{kind}/{name}{suffix}" for kind, suffix in children))
    for (kind, suffix), old in zip(children, before, strict=True):
        new = until(lambda kind=kind, suffix=suffix: team.get(kind, name + suffix))
        assert new["metadata"]["uid"] != old["metadata"]["uid"]
        assert new.get("data") == old.get("data")
    assert new["spec"] == old["spec"]


def test_edited_children_are_restored(team, create):
    name = settled(team, create(parked("edited")))

    def state():
        deployment, service = team.get("deployment", "edited-decode"), team.get("service", name)
        settings = team.get("configmap", "edited-gateway")
        return deployment["spec"], service["spec"], settings["data"], settings["metadata"].get("labels")

    before = state()
    team.kubectl("scale", "deployment/edited-decode", "--replicas=3")
    team.kubectl("set", "image", "deployment/edited-decode", "main=other:1")
    team.patch("service", name, {"spec": {"selector": {"quartet.dev/role": "decode"}}})
    team.patch("configmap", "edited-gateway", {"data": dict.fromkeys(before[2], "{}"), "metadata": {"labels": None}})
    until(lambda: state() == before)
    assert ("Normal", "Updated") in [event[:2] for event in team.events(name)]


def test_replicas_and_roles_follow_the_spec(team, create):
    name = settled(team, create(parked("changed", visual={"replicas": 1})))
    [first] = team.find("pods", name, "decode")
    team.change(name, decode={"replicas": 3})
    pods = until(lambda: len(found := team.find("pods", name, "decode")) == 3 and found)
    assert first["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in pods]

    team.change(name, visual=None)
    until(lambda: not team.find("deployments,services,configmaps,pods", name, "visual"))
    roles = team.get(KIND, settled(team, name))["status"]["roles"]
    assert [(it["name"], it["replicas"], it["stages"]) for it in roles] == [
        ("decode", 3, ["visual", "audio", "prefill", "decode"]),
        ("gateway", 1, []),
    ]


@pytest.mark.parametrize("cascade", ["background", "foreground"])
def test_deleting_the_resource_removes_everything(team, create, cascade):
    name = settled(team, create(parked(cascade)))
    assert len({child.partition("/")[0] for child in team.everything(name)}) == 8
    team.kubectl("delete", KIND, name, f"--cascade={cascade}", "--timeout=120s")
    until(lambda: not team.everything(name))


def test_an_object_of_someone_else_is_left_alone(team, create):
    team.kubectl("create", "service", "clusterip", "taken", "--tcp=5432")
    team.kubectl(
        "label", "service", "taken", "app.kubernetes.io/managed-by=quartet-operator", "quartet.dev/deployment=taken"
    )
    theirs = team.get("service", "taken")
    name = create(parked("taken"))
    assert team.degraded_by(name, "Service/taken")["reason"] == "NameTaken"
    assert team.get("service", "taken") == theirs
    assert team.everything(name) == {"Service/taken"}
    team.kubectl("delete", "service", "taken")
    team.change(name, decode={"replicas": 2})
    assert until(lambda: team.get("service", "taken"))["spec"]["ports"][0]["port"] == 80


def test_a_role_that_is_left_to_another_scaler_keeps_its_count_and_is_not_fought_over(team, create):
    def replicas():
        return team.get("deployment", f"{settled(team, name)}-decode")["spec"]["replicas"]

    name = settled(team, create(parked("external", decode={"replicas": 2})))
    team.change(name, decode={"replicas": None, "autoscaling": {"external": True}})
    assert replicas() == 2
    team.kubectl("scale", "deployment/external-decode", "--replicas=3")
    team.change(name, decode={"maxBatchSize": 2})
    until(lambda: "max_batch_size" in str(team.get("configmap", "external-decode")["data"]))
    assert replicas() == 3
    team.change(name, decode={"replicas": 1, "autoscaling": None})
    assert replicas() == 1
