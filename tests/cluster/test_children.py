"""The operator keeps a resource's objects as its spec says."""

import pytest

from tests.cluster.kubectl import KIND, until
from tests.cluster.resources import unschedulable


def wait_reconciled(namespace, name):
    """Waits until the operator has applied the current spec, and has seen that its pods cannot be scheduled."""
    until(lambda: namespace.condition(name, "Degraded").get("reason") == "Unschedulable")


@pytest.fixture
def create_reconciled(namespace, create):
    """Gives a function that creates an unschedulable resource, waits for its children, and returns its name."""

    def create_reconciled(name, **spec):
        create(unschedulable(name, **spec))
        wait_reconciled(namespace, name)
        return name

    return create_reconciled


def test_deleted_children_come_back_and_the_token_is_the_same(namespace, create_reconciled):
    name = create_reconciled("deleted")
    children = [("secret", "-worker-token"), ("configmap", "-decode"), ("service", ""), ("deployment", "-decode")]
    before = [namespace.get(kind, name + suffix) for kind, suffix in children]
    namespace.kubectl("delete", *(f"{kind}/{name}{suffix}" for kind, suffix in children))
    for (kind, suffix), old in zip(children, before, strict=True):
        new = until(lambda kind=kind, suffix=suffix: namespace.get(kind, name + suffix))
        assert new["metadata"]["uid"] != old["metadata"]["uid"]
        assert new.get("data") == old.get("data")
    assert new["spec"] == old["spec"]


def test_edited_children_are_restored(namespace, create_reconciled):
    name = create_reconciled("edited")

    def state():
        settings = namespace.get("configmap", "edited-gateway")
        return {
            "deployment": namespace.get("deployment", "edited-decode")["spec"],
            "service": namespace.get("service", name)["spec"],
            "settings": settings["data"],
            "labels": settings["metadata"].get("labels"),
        }

    before = state()
    namespace.kubectl("scale", "deployment/edited-decode", "--replicas=3")
    namespace.kubectl("set", "image", "deployment/edited-decode", "main=other:1")
    namespace.patch("service", name, {"spec": {"selector": {"quartet.dev/role": "decode"}}})
    emptied = dict.fromkeys(before["settings"], "{}")
    namespace.patch("configmap", "edited-gateway", {"data": emptied, "metadata": {"labels": None}})
    until(lambda: state() == before)
    assert ("Normal", "Updated") in [(event.type, event.reason) for event in namespace.events(name)]


def test_replicas_and_roles_follow_the_spec(namespace, create_reconciled):
    name = create_reconciled("changed", visual={"replicas": 1})
    [first_pod] = namespace.find("pods", name, "decode")
    namespace.change(name, decode={"replicas": 3})
    until(lambda: len(namespace.find("pods", name, "decode")) == 3)
    pods = namespace.find("pods", name, "decode")
    assert first_pod["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in pods]

    namespace.change(name, visual=None)
    until(lambda: not namespace.find("deployments,services,configmaps,pods", name, "visual"))
    wait_reconciled(namespace, name)
    roles = namespace.get(KIND, name)["status"]["roles"]
    assert [(role["name"], role["replicas"], role["stages"]) for role in roles] == [
        ("decode", 3, ["visual", "audio", "prefill", "decode"]),
        ("gateway", 1, []),
    ]


@pytest.mark.parametrize("cascade", ["background", "foreground"])
def test_deleting_the_resource_removes_everything(namespace, create_reconciled, cascade):
    name = create_reconciled(cascade)
    assert len({child.partition("/")[0] for child in namespace.descendants(name)}) == 8
    namespace.kubectl("delete", KIND, name, f"--cascade={cascade}", "--timeout=120s")
    until(lambda: not namespace.descendants(name))


def test_an_object_of_someone_else_is_left_alone(namespace, create):
    namespace.kubectl("create", "service", "clusterip", "taken", "--tcp=5432")
    namespace.kubectl(
        "label", "service", "taken", "app.kubernetes.io/managed-by=quartet-operator", "quartet.dev/deployment=taken"
    )
    foreign_service = namespace.get("service", "taken")
    name = create(unschedulable("taken"))
    assert namespace.wait_degraded(name, "Service/taken")["reason"] == "NameTaken"
    assert namespace.get("service", "taken") == foreign_service
    assert namespace.descendants(name) == {"Service/taken"}
    namespace.kubectl("delete", "service", "taken")
    namespace.change(name, decode={"replicas": 2})
    assert until(lambda: namespace.get("service", "taken"))["spec"]["ports"][0]["port"] == 80


def test_a_role_that_is_left_to_another_scaler_keeps_its_count_and_is_not_fought_over(namespace, create_reconciled):
    def replicas():
        wait_reconciled(namespace, name)
        return namespace.get("deployment", f"{name}-decode")["spec"]["replicas"]

    name = create_reconciled("external", decode={"replicas": 2})
    namespace.change(name, decode={"replicas": None, "autoscaling": {"external": True}})
    assert replicas() == 2
    namespace.kubectl("scale", "deployment/external-decode", "--replicas=3")
    namespace.change(name, decode={"maxBatchSize": 2})
    until(lambda: "max_batch_size" in str(namespace.get("configmap", "external-decode")["data"]))
    assert replicas() == 3
    namespace.change(name, decode={"replicas": 1, "autoscaling": None})
    assert replicas() == 1
