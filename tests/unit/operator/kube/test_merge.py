"""A user's `podTemplate`, merged over the operator's pods."""

import pytest

from quartet_operator.spec.rules import SpecError
from tests.unit.operator.kube.rendering import main_container, names, pod_template, render


def patching_main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def test_an_override_keeps_every_other_default():
    objects = render(
        podTemplate={"metadata": {"labels": {"team": "a"}}, "spec": {"securityContext": {"runAsUser": 7}}},
        decode={
            "podTemplate": {
                "metadata": {"labels": {"team": "b"}},
                **patching_main(env=[{"name": "A", "value": "1"}], readinessProbe={"periodSeconds": 9}),
            }
        },
    )
    expected = pod_template(render())
    expected["metadata"]["labels"]["team"] = "b"
    expected["spec"]["securityContext"]["runAsUser"] = 7
    expected["spec"]["containers"][0]["env"].append({"name": "A", "value": "1"})
    expected["spec"]["containers"][0]["readinessProbe"]["periodSeconds"] = 9
    assert pod_template(objects)["spec"] == expected["spec"]
    assert pod_template(objects)["metadata"]["labels"] == expected["metadata"]["labels"]
    assert pod_template(objects, "gateway")["metadata"]["labels"]["team"] == "a"


def test_an_override_can_add_replace_and_remove():
    container = {
        "name": "main",
        "livenessProbe": {"$patch": "delete"},
        "startupProbe": None,
        "readinessProbe": {"$patch": "replace", "tcpSocket": {"port": 8000}},
        "env": [{"name": "QUARTET_CPU_LIMIT", "value": "2"}, {"name": "HF_HUB_CACHE", "$patch": "delete"}],
    }
    pod = {
        "containers": [{"name": "proxy", "image": "proxy:1"}, container],
        "volumes": [{"name": "hub-cache", "nfs": {"server": "files", "path": "/"}}],
        "imagePullSecrets": [{"name": "mine"}, {"$patch": "replace"}],
    }
    objects = render(podTemplate={"spec": pod})
    spec = pod_template(objects)["spec"]
    assert names(spec["containers"]) == ["main", "proxy"]
    assert [key for key in main_container(objects) if key.endswith("Probe")] == ["readinessProbe"]
    assert main_container(objects)["readinessProbe"] == {"tcpSocket": {"port": 8000}}
    assert {"name": "QUARTET_CPU_LIMIT", "value": "2"} in main_container(objects)["env"]
    assert "HF_HUB_CACHE" not in names(main_container(objects)["env"])
    assert spec["volumes"][-1] == pod["volumes"][0]
    assert spec["imagePullSecrets"] == [{"name": "mine"}]


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ({"spec": {"containers": {"name": "main"}}}, ".spec.containers: must be a list"),
        ({"spec": {"containers": [{"image": "a"}]}}, ".spec.containers[0].name: required"),
        (patching_main(env=["A=1"]), ".spec.containers[0].env[0].name: required"),
        (patching_main(**{"$patch": "delete"}), ".spec.containers: the container `main` cannot be removed"),
        (patching_main(resources={"limits": {"nvidia.com/gpu": 2}}), ": the GPU limit follows from"),
        ({"metadata": {"labels": {"quartet.dev/role": "x"}}}, ".metadata.labels: quartet.dev/role is how"),
    ],
)
def test_an_override_that_cannot_work_is_refused(override, problem):
    with pytest.raises(SpecError) as refusal:
        render(decode={"podTemplate": override})
    assert str(refusal.value).startswith(f"spec.decode.podTemplate{problem}")
