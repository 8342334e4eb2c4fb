from itertools import combinations

import pytest

from quartet_operator.kube.names import Owner
from quartet_operator.kube.objects import desired_objects
from quartet_operator.kube.pods import Images
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import GatewaySettings, WorkerSettings
from tests.unit.operator.specs import MODEL, resource

ALL_ROLES = {"visual": {}, "audio": {}, "prefill": {}, "decode": {}}


def render(name="demo", token="token", **spec):
    images = Images("cpu:1", "cuda:1", pull_secrets=("registry",))
    objects = desired_objects(Owner(name, "team", "uid"), validate(resource(name, **spec)).spec, images, token)
    return {f"{it['kind']}/{it['metadata']['name']}": it for it in objects}


def template(objects, role="decode"):
    return objects[f"Deployment/demo-{role}"]["spec"]["template"]


def main(objects, role="decode"):
    return template(objects, role)["spec"]["containers"][0]


def settings(objects, role):
    kind = GatewaySettings if role == "gateway" else WorkerSettings
    [item] = template(objects, role)["spec"]["volumes"][0]["configMap"]["items"]
    return kind.model_validate_json(objects[f"ConfigMap/demo-{role}"]["data"][item["key"]])


def patching_main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


@pytest.mark.parametrize(
    ("listed", "stages"),
    [
        ([], {"decode": ["visual", "audio", "prefill", "decode"]}),
        (["visual", "decode"], {"visual": ["visual"], "decode": ["audio", "prefill", "decode"]}),
        (["prefill", "decode"], {"prefill": ["visual", "audio", "prefill"], "decode": ["decode"]}),
        (["audio", "prefill"], {"audio": ["audio"], "prefill": ["visual", "prefill", "decode"]}),
    ],
)
def test_a_role_that_is_left_out_runs_in_the_next(listed, stages):
    objects = render(**{role: {} for role in listed})
    assert {key for key in objects if key.startswith("Deployment")} == {
        f"Deployment/demo-{role}" for role in (*stages, "gateway")
    }
    assert {role: list(settings(objects, role).stages) for role in stages} == stages
    assert settings(objects, "gateway").workers == {role: [f"demo-{role}-pods.team.svc:8000"] for role in stages}


def test_every_field_of_a_model_and_a_role_reaches_its_pod():
    fields = {"dtype": "float32", "maxContext": 99, "kvCache": {"size": "2Mi", "dtype": "bfloat16"}}
    fields |= {"task": "chat", "pinned": True, "priority": -2}
    fields |= {"quantization": "int8", "unquantizedLayers": ["lm_head"], "speculation": "promptLookup"}
    fields["kvCache"] |= {"prefixSize": 0, "hostSize": "1Gi"}
    fields |= {"imageDetail": "low", "maxImagePixels": 7, "transcribeWith": "ears", "chatTemplate": "{{ messages }}"}
    objects = render(
        models=[{"uri": "hf://org/chat/small/@v2", **fields}, {"name": "ears", "uri": "pvc://disk/whisper"}],
        visual={"dtype": "float16", "maxBatchSize": 3, "device": "cpu", "embeddingCacheSize": "1Ki", "maxWaiting": 4},
        decode={"maxBatchSize": 5, "segmentTokens": 16, "admission": "worstCase", "stallTimeout": "1m30s"},
    )
    visual, decode = settings(objects, "visual"), settings(objects, "decode")
    assert visual.models[0].model_dump() == {
        "name": "org/chat/small/",
        "source": {"repo": "org/chat", "revision": "v2", "path": "small"},
        "commit": None,
        "task": "chat",
        "pinned": True,
        "priority": -2,
        "quantization": "int8",
        "unquantized_layers": ["lm_head"],
        "speculation": "promptLookup",
        "dtype": "float32",
        "max_context": 99,
        "kv_cache_bytes": 2 << 20,
        "kv_cache_dtype": "bfloat16",
        "prefix_cache_bytes": 0,
        "host_cache_bytes": 1 << 30,
    }
    assert visual.models[1].source.path == "/models/disk/whisper"
    assert (visual.device, visual.stages["visual"].dtype, visual.stages["visual"].max_batch_size) == (
        "cpu",
        "float16",
        3,
    )
    assert (decode.device, decode.stages["decode"].max_batch_size) == ("cuda", 5)
    assert (visual.stages["visual"].embedding_cache_bytes, visual.stages["visual"].max_waiting) == (1024, 4)
    assert (decode.stages["decode"].segment_tokens, decode.stages["decode"].admission) == (16, "worstCase")
    assert (visual.stall_seconds, decode.stall_seconds) == (120, 90)
    assert settings(objects, "gateway").models[0].model_dump() == {
        "name": "org/chat/small/",
        "speak_with": None,
        "image_detail": "low",
        "max_image_pixels": 7,
        "transcribe_with": "ears",
        "chat_template": "{{ messages }}",
    }


def test_only_ranks_that_talk_over_nccl_get_a_large_dev_shm():
    objects = render(
        audio={"device": "cpu", "tensorParallel": 2}, prefill={"dataParallel": 2}, decode={"tensorParallel": 2}
    )
    mounts = {role: main(objects, role)["volumeMounts"] for role in ("audio", "prefill", "decode")}
    assert [role for role in mounts if any(it["mountPath"] == "/dev/shm" for it in mounts[role])] == ["decode"]


def test_the_device_chooses_the_image_and_the_ranks_the_gpus():
    objects = render(
        gpuResourceName="example.com/gpu",
        audio={"device": "cpu", "dataParallel": 2},
        decode={"dataParallel": 2, "tensorParallel": 3, "resources": {"limits": {"memory": "1Gi"}}},
    )
    assert {role: (main(objects, role)["image"], main(objects, role)["resources"]) for role in ("audio", "decode")} == {
        "audio": ("cpu:1", {}),
        "decode": ("cuda:1", {"limits": {"memory": "1Gi", "example.com/gpu": 6}}),
    }
    assert main(objects, "gateway")["image"] == "cpu:1"


def test_two_resources_never_share_a_child():
    names = ["a", "a-decode", "a-gateway", "a-worker", "a-pods", "b" * 49 + "c", "b" * 49 + "d"]
    children = {name: render(name, **ALL_ROLES) for name in names}
    for one, other in combinations(names, 2):
        assert not children[one].keys() & children[other].keys()
    assert max(len(key.partition("/")[2]) for key in children[names[-1]]) == 63


def test_a_claim_is_one_volume_however_often_it_is_used():
    objects = render(
        models=[{"uri": "pvc://disk/a"}, {"uri": "pvc://disk/b"}, {"uri": "pvc://other.disk"}],
        hub={"cacheClaim": "disk", "tokenSecret": "hf"},
    )
    pod = template(objects)["spec"]
    claims = {it["name"]: it["persistentVolumeClaim"] for it in pod["volumes"] if "persistentVolumeClaim" in it}
    assert sorted((it["claimName"], it["readOnly"]) for it in claims.values()) == [
        ("disk", False),
        ("other.disk", True),
    ]
    mounts = [it for it in main(objects)["volumeMounts"] if it["name"] in claims]
    assert {it["mountPath"]: (claims[it["name"]]["claimName"], it["readOnly"]) for it in mounts} == {
        "/models/disk": ("disk", True),
        "/models/other.disk": ("other.disk", True),
        "/var/cache/huggingface": ("disk", False),
    }
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}} in main(objects)["env"]
    assert [it["name"] for it in template(objects, "gateway")["spec"]["volumes"]] == ["settings", "tmp"]
    assert [it["name"] for it in main(objects, "gateway")["env"]] == ["QUARTET_TOKEN", "QUARTET_LOG_FORMAT"]


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"decode": {"replicas": 3}}, set()),
        ({"decode": {"maxBatchSize": 3}}, {"decode"}),
        ({"models": [MODEL | {"imageDetail": "low", "maxContext": 9}, {"uri": "hf://org/more"}]}, set()),
        ({"memory": {"lowWatermark": 0.5}}, set()),
        ({"models": [MODEL, {"uri": "pvc://new-claim/model"}]}, set(ALL_ROLES)),
        ({"token": "new"}, {*ALL_ROLES, "gateway"}),
    ],
)
def test_a_change_replaces_only_the_pods_that_read_it(change, replaced):
    before, after = render(**ALL_ROLES), render(**ALL_ROLES | change)
    assert {role for role in (*ALL_ROLES, "gateway") if template(before, role) != template(after, role)} == replaced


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
    expected = template(render())
    expected["metadata"]["labels"]["team"] = "b"
    expected["spec"]["securityContext"]["runAsUser"] = 7
    expected["spec"]["containers"][0]["env"].append({"name": "A", "value": "1"})
    expected["spec"]["containers"][0]["readinessProbe"]["periodSeconds"] = 9
    assert template(objects)["spec"] == expected["spec"]
    assert template(objects)["metadata"]["labels"] == expected["metadata"]["labels"]
    assert template(objects, "gateway")["metadata"]["labels"]["team"] == "a"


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
    spec = template(objects)["spec"]
    assert [it["name"] for it in spec["containers"]] == ["main", "proxy"]
    assert [key for key in main(objects) if key.endswith("Probe")] == ["readinessProbe"]
    assert main(objects)["readinessProbe"] == {"tcpSocket": {"port": 8000}}
    assert {"name": "QUARTET_CPU_LIMIT", "value": "2"} in main(objects)["env"]
    assert "HF_HUB_CACHE" not in [it["name"] for it in main(objects)["env"]]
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


def test_workers_take_calls_only_from_their_own_pods_and_the_operator():
    policy = render()["NetworkPolicy/demo-workers"]["spec"]
    [rule], [chosen] = policy["ingress"], policy["podSelector"]["matchExpressions"]
    assert chosen["values"] == list(ALL_ROLES)
    assert [it["podSelector"]["matchLabels"] for it in rule["from"]] == [
        {"quartet.dev/deployment": "demo"},
        {"app.kubernetes.io/name": "quartet-operator"},
    ]
    assert ["namespaceSelector" in it for it in rule["from"]] == [False, True]


def test_a_role_at_zero_is_known_to_the_gateway_with_the_stages_that_it_runs():
    objects = render(prefill={"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}, decode={})
    assert objects["Deployment/demo-prefill"]["spec"]["replicas"] == 0
    assert settings(objects, "gateway").sleepers == ["visual", "audio", "prefill"]
