"""The pod templates: their images, GPUs, volumes and placement."""

import pytest

from quartet_operator.kube.objects import RenderContext
from quartet_operator.kube.pods import PodRules
from tests.unit.operator.kube.rendering import main_container, names, pod_template, render


def test_only_ranks_that_talk_over_nccl_get_a_large_dev_shm():
    objects = render(
        audio={"device": "cpu", "tensorParallel": 2}, prefill={"dataParallel": 2}, decode={"tensorParallel": 2}
    )
    mounts = {role: main_container(objects, role)["volumeMounts"] for role in ("audio", "prefill", "decode")}
    assert [role for role in mounts if any(mount["mountPath"] == "/dev/shm" for mount in mounts[role])] == ["decode"]


def test_the_device_chooses_the_image_and_the_ranks_the_gpus():
    objects = render(
        gpuResourceName="example.com/gpu",
        audio={"device": "cpu", "dataParallel": 2},
        decode={"dataParallel": 2, "tensorParallel": 3, "resources": {"limits": {"memory": "1Gi"}}},
    )
    assert main_container(objects, "audio")["image"] == "cpu:1"
    assert main_container(objects, "audio")["resources"].keys() == {"requests"}
    assert main_container(objects, "decode")["image"] == "cuda:1"
    assert main_container(objects, "decode")["resources"]["limits"] == {"memory": "1Gi", "example.com/gpu": 6}
    assert main_container(objects, "gateway")["image"] == "cpu:1"


def test_a_claim_is_one_volume_however_often_it_is_used():
    objects = render(
        models=[{"uri": "pvc://disk/a"}, {"uri": "pvc://disk/b"}, {"uri": "pvc://other.disk"}],
        hub={"cacheClaim": "disk", "tokenSecret": "hf"},
    )
    pod = pod_template(objects)["spec"]
    volumes = [volume for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
    claims = {volume["name"]: volume["persistentVolumeClaim"] for volume in volumes}
    assert sorted((claim["claimName"], claim["readOnly"]) for claim in claims.values()) == [
        ("disk", False),
        ("other.disk", True),
    ]
    mounts = [mount for mount in main_container(objects)["volumeMounts"] if mount["name"] in claims]
    assert {mount["mountPath"]: (claims[mount["name"]]["claimName"], mount["readOnly"]) for mount in mounts} == {
        "/models/disk": ("disk", True),
        "/models/other.disk": ("other.disk", True),
        "/var/cache/huggingface": ("disk", False),
    }
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}}
    assert token in main_container(objects)["env"]
    assert names(pod_template(objects, "gateway")["spec"]["volumes"]) == ["settings", "tmp", "target-keys"]
    assert names(main_container(objects, "gateway")["env"]) == ["QUARTET_TOKEN", "QUARTET_LOG_FORMAT"]


@pytest.mark.parametrize(
    ("fields", "fs_group"),
    [
        ({}, 65532),
        ({"context": RenderContext(pod_rules=PodRules(sets_fs_group=False))}, None),
        ({"podTemplate": {"spec": {"securityContext": {"fsGroup": {"$patch": "delete"}}}}}, None),
        ({"podTemplate": {"spec": {"securityContext": {"fsGroup": 1000}}}}, 1000),
    ],
)
def test_the_group_of_a_writable_cache_can_be_left_to_the_cluster(fields, fs_group):
    objects = render(hub={"cacheClaim": "cache"}, **fields)
    assert pod_template(objects)["spec"]["securityContext"].get("fsGroup") == fs_group
    assert "runAsUser" not in str(objects)
    assert "runAsGroup" not in str(objects)


def test_no_pod_keeps_its_node_from_the_cluster_autoscaler_unless_asked_to():
    annotation = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    objects = render(prefill={}, decode={"podTemplate": {"metadata": {"annotations": {annotation: "false"}}}})
    roles = ("gateway", "prefill", "decode")
    assert [pod_template(objects, role)["metadata"]["annotations"][annotation] for role in roles] == [
        "true",
        "true",
        "false",
    ]


def test_gateways_prefer_different_nodes_and_a_second_gateway_replaces_no_pod():
    template = pod_template(render(), "gateway")
    [spread] = template["spec"]["topologySpreadConstraints"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"
    assert spread["whenUnsatisfiable"] == "ScheduleAnyway"
    assert spread["labelSelector"]["matchLabels"] == {"quartet.dev/deployment": "demo", "quartet.dev/role": "gateway"}
    assert pod_template(render(gateway={"replicas": 2}), "gateway") == template


@pytest.mark.parametrize("own", [[], [{"topologyKey": "kubernetes.io/hostname", "maxSkew": 2}]])
def test_the_users_own_spreading_is_kept_as_it_is(own):
    objects = render(podTemplate={"spec": {"topologySpreadConstraints": own}})
    assert pod_template(objects, "gateway")["spec"]["topologySpreadConstraints"] == own


LIMITED = {"resources": {"limits": {"memory": "1Gi"}}}


@pytest.mark.parametrize(
    ("gateway", "is_told"),
    [
        ({"resources": {"requests": {"memory": "1Gi"}, "limits": {"cpu": 1}}}, False),
        (LIMITED, True),
        ({"podTemplate": {"spec": {"containers": [{"name": "main", **LIMITED}]}}}, True),
    ],
)
def test_a_gateway_is_told_its_memory_limit_only_if_it_has_one(gateway, is_told):
    variables = names(main_container(render(gateway=gateway), "gateway")["env"])
    assert ("QUARTET_MEMORY_LIMIT" in variables) == is_told
