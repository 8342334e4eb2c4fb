"""The requests that a pod gets where its author gave none."""

import pytest

from quartet_operator.kube.default_requests import governed_resources
from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.pods import PodRules
from quartet_operator.spec.rules import SpecError
from tests.unit.operator.kube.rendering import ALL_ROLES, main_container, render

CPU = {"cpu": "50m"}
MEMORY = {"memory": "512Mi"}
DISK = {"ephemeral-storage": "2Gi"}


def requests(objects, role="decode"):
    return main_container(objects, role)["resources"].get("requests", {})


def patch(**pod_spec):
    return {"podTemplate": {"spec": pod_spec}}


def patch_resources(resources):
    return patch(containers=[{"name": "main", "resources": resources}])


def test_no_pod_is_best_effort_and_none_is_given_a_limit():
    objects = render(device="cpu", **ALL_ROLES)
    for role in ALL_ROLES:
        assert main_container(objects, role)["resources"] == {"requests": CPU | MEMORY | DISK}
    assert main_container(objects, "gateway")["resources"] == {"requests": CPU | {"memory": "128Mi"}}


@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        ({"resources": {"limits": {"memory": "8Gi"}}}, CPU | DISK),
        ({"resources": {"limits": {"cpu": "10m", "memory": "100Mi", "ephemeral-storage": "1Gi"}}}, {}),
        ({"resources": {"requests": {"cpu": 2, "ephemeral-storage": 0}}}, MEMORY | {"cpu": 2, "ephemeral-storage": 0}),
        (patch_resources({"limits": {"memory": "8Gi"}}), CPU | DISK),
        (patch_resources({"requests": {"cpu": 0.5}}), MEMORY | DISK | {"cpu": 0.5}),
        (patch(resources={"limits": {"memory": "8Gi"}}), CPU | DISK),
        (patch(containers=[{"name": "sidecar", "resources": {"limits": {"cpu": 1}}}]), CPU | MEMORY | DISK),
    ],
)
def test_only_a_resource_with_neither_a_request_nor_a_limit_gets_a_default(decode, expected):
    assert requests(render(decode=decode)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"hub": {"cacheClaim": "cache"}},
        {"hub": {"offline": True}},
        patch(volumes=[{"name": "hub-cache", "nfs": {"server": "files", "path": "/cache"}}]),
        patch(volumes=[{"name": "hub-cache", "emptyDir": {"medium": "Memory"}}]),
    ],
)
def test_a_pod_that_downloads_nothing_to_its_node_asks_for_no_disk(fields):
    assert requests(render(**fields)) == CPU | MEMORY


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"type": "Container", "default": {"memory": "256Mi"}, "defaultRequest": {"cpu": "1"}}, DISK),
        ({"type": "Container", "min": {"cpu": "100m"}}, MEMORY | DISK),
        ({"type": "Container", "maxLimitRequestRatio": {"memory": "2"}}, CPU | DISK),
        ({"type": "Pod", "max": {"ephemeral-storage": "1Gi"}}, CPU | MEMORY),
        ({"type": "PersistentVolumeClaim", "max": {"storage": "1Gi"}}, CPU | MEMORY | DISK),
    ],
)
def test_a_resource_that_a_limit_range_covers_is_left_to_it(item, expected):
    governed = governed_resources([{"spec": {"limits": None}}, {"spec": {"limits": [item]}}], [])
    assert requests(render(context=RenderContext(pod_rules=PodRules(governed_resources=governed)))) == expected


@pytest.mark.parametrize(
    ("quota", "expected"),
    [
        ({}, CPU | MEMORY | DISK),
        ({"hard": {"pods": "9", "requests.nvidia.com/gpu": "2", "limits.ephemeral-storage": "1"}}, CPU | MEMORY | DISK),
        ({"hard": {"requests.ephemeral-storage": "1Gi"}}, CPU | MEMORY),
        ({"hard": {"cpu": "1", "requests.memory": "1Gi"}}, DISK),
        ({"hard": {"limits.memory": "1Gi"}, "scopes": ["NotBestEffort"]}, DISK),
        ({"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [{"scopeName": "NotBestEffort"}]}}, DISK),
    ],
)
def test_no_default_is_charged_to_a_quota(quota, expected):
    rules = PodRules(governed_resources=governed_resources([], [{"spec": quota}]))
    assert requests(render(context=RenderContext(pod_rules=rules))) == expected


def test_a_default_does_not_hide_a_mistyped_patch():
    with pytest.raises(SpecError, match=r"resources\.requests: must be a mapping"):
        render(decode=patch_resources({"requests": "1Gi"}))
