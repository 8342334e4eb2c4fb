"""The pod templates: their images, GPUs and volumes."""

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
    assert main_container(objects, "audio")["resources"] == {}
    assert main_container(objects, "decode")["image"] == "cuda:1"
    assert main_container(objects, "decode")["resources"] == {"limits": {"memory": "1Gi", "example.com/gpu": 6}}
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
    assert names(pod_template(objects, "gateway")["spec"]["volumes"]) == ["settings", "tmp"]
    assert names(main_container(objects, "gateway")["env"]) == ["QUARTET_TOKEN", "QUARTET_LOG_FORMAT"]
